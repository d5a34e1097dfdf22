"""The rule of every op that is a program, and so of every derivative. It follows from the graph.

A reduction over a sharded dim is merged among the ranks: after the call if it ends an output, and
otherwise before it, as a call of its own whose result the rest reads. Only `singe::fused` and
`singe::fused_` can run such a rest, so another op needs the whole of that dim.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence, Set

from torch import Tensor

from singe_ops._ops.overloads import ops
from singe_ops._program.graph import Node, Output, Program
from singe_ops._program.lowering import Lowered, lower
from singe_ops._program.text import write
from singe_ops._torch.distributed.call import Call
from singe_ops._torch.distributed.cuts import Label
from singe_ops._torch.distributed.linearity import is_linear_in
from singe_ops._torch.distributed.merges import SEARCHES, Reduction, final_reductions
from singe_ops._torch.distributed.ranks import Ranks
from singe_ops._torch.distributed.sharding_rule import (
    Condition,
    Labels,
    Merge,
    ShardingRule,
    always,
    labels_of,
    never,
)


def program_rule(call: Call, results: Sequence[Tensor]) -> ShardingRule:
    lowered = lower(call.op, **call.arguments)
    program, takes_program = lowered.program, "program" in call.arguments
    numbers = dict(zip(program.numbers, lowered.numbers, strict=True))
    shapes = _shapes(lowered)
    reductions = {node: Reduction.of(node, shapes, numbers) for node in shapes if node.reduces}
    read = program.read_by(output.node for output in program.outputs)
    # The labels of each reduction that the rest of the program needs it to have finished.
    inner = {node: set(reductions[node].labels) for node in reductions if node in read}

    merges: dict[int, Merge] = {}
    for index, nodes in final_reductions(program).items():
        first = reductions[next(iter(nodes))]
        if not (takes_program and first.name in SEARCHES):
            labels = set(first.labels).intersection(*(reductions[node].labels for node in nodes))
            merges[index] = first.merge(labels, results[index].dtype)
            inner |= {node: inner[node] - labels for node in nodes}

    conditions: dict[Label, Condition] = {}
    whole: set[Label] = {node.dims[0] for node in shapes if node.gathers}
    for node in program.numbers:
        if node.operation == "iota" and numbers[node] != 1:
            conditions.setdefault(node.dims[0], always)  # its length follows the cuts
            whole.update(node.dims if node in read else ())
    for reduction in reductions.values():
        conditions |= reduction.conditions()
    hoisted: dict[Node, Merge] = {}
    merged_inside: collections.Counter[Label] = collections.Counter()
    for node, labels in inner.items():
        if not takes_program or node.operation in SEARCHES:  # its values are no output
            whole |= labels
        elif labels:
            hoisted[node] = reductions[node].merge(labels, node.dtype)
            merged_inside.update(dict.fromkeys(labels, math.prod(shapes[node])))

    def is_linear(operands: Set[int]) -> bool:
        terms = {id(call.operands[index]) for index in operands}
        inputs = zip(program.tensors, lowered.tensors, strict=True)
        return is_linear_in(program, {node for node, x in inputs if id(x) in terms})

    rule = ShardingRule(
        operands=[labels_of(operand.shape) for operand in call.operands],
        results=[_output_labels(output, shapes[output.node]) for output in program.outputs],
        conditions=conditions | dict.fromkeys(whole, never),
        is_linear=is_linear,
        merges=merges,
        merged_inside=merged_inside,
    )
    localize = functools.partial(_localize, lowered, hoisted)
    return dataclasses.replace(rule, localize=localize) if takes_program else rule


def _shapes(lowered: Lowered) -> dict[Node, Sequence[int]]:
    """Of each node, in order. The op has checked that they broadcast."""
    tensors, numbers = iter(lowered.tensors), iter(lowered.numbers)
    shapes: dict[Node, Sequence[int]] = {}
    for node in lowered.program.nodes:
        if node.takes_tensor:
            shapes[node] = next(tensors).shape
        elif node.takes_number:
            length = next(numbers)
            shapes[node] = [length, *[1] * (-node.dims[0] - 1)] if node.dims else []
        elif node.gathers:
            table, index = map(shapes.__getitem__, node.arguments)
            shapes[node] = _broadcast([_broadcast([table], node.dims), index])
        else:
            shapes[node] = _broadcast([shapes[x] for x in node.arguments], node.dims)
    return shapes


def _broadcast(shapes: Sequence[Sequence[int]], reduced: Sequence[int] = ()) -> list[int]:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return [
        1 if -place in reduced else next((size for size in sizes if size != 1), 1)
        for place, sizes in enumerate(columns, 1)
    ][::-1]


def _output_labels(output: Output, shape: Sequence[int]) -> Labels:
    labels = enumerate(labels_of(shape), -len(shape))
    return [label for dim, label in labels if dim not in output.squeezed]


def _localize(lowered: Lowered, hoisted: Mapping[Node, Merge], call: Call, ranks: Ranks) -> Call:
    program, tensors = lowered.program, list(call["tensors"])
    numbers = [
        ranks.cuts[node.dims[0]].own(number).length
        if ranks.split(set(node.dims)) and number != 1
        else number
        for node, number in zip(program.numbers, lowered.numbers, strict=True)
    ]
    known: tuple[Node, ...] = ()
    for node, merge in hoisted.items():
        if ranks.split(merge.labels):
            (share,) = ops.fused.default(_rest(program, known, (Output(node),)), tensors, numbers)
            merged = merge.finish(call, share, ranks)
            tensors.append(ranks.summed(merged, merge.labels) if merge.leaves_terms else merged)
            known += (node,)
    text = _rest(program, known, program.outputs) if known else lowered.text
    return call.replace(program=text, tensors=tensors, numbers=numbers, dim=None, keepdim=False)


@functools.lru_cache(maxsize=1024)
def _rest(program: Program, known: tuple[Node, ...], outputs: tuple[Output, ...]) -> str:
    """Computes `outputs`, and takes the nodes that are `known` as further tensors."""
    inputs = {node: Node("tensor", (), node.dtype) for node in known}
    return write(dataclasses.replace(program, outputs=outputs).replacing(inputs))
