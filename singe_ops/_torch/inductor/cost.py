"""Whether a call is faster as singe's kernel, or dissolved and fused with its neighbours.

All costs are in bytes of memory traffic. Sizes are those of the example inputs: a choice that is
wrong for later ones costs only time.
"""

import math
from typing import Any

import torch
from torch import Tensor, fx

from singe_ops._torch.inductor.nodes import is_singe, readers_of, source_of, tensors_of

aten: Any = torch.ops.aten

# What a GPU moves in the 20 µs more that compiled code takes to call an op than its own kernel.
_CALL_BYTES = 60 << 20

# Inductor's extra time as a share of singe's, from docs/benchmarks.md.
_USUAL_LOSS = 0.05
_TRANSPOSE_LOSS = 0.25
_MANY_PIECES_LOSS = 0.3
_POSITION_LOSS = 0.7
_SECOND_PASS_LOSS = 1.0

_MOST_FUSED_PIECES = 8  # of a concat, in one Inductor kernel
_LONGEST_HELD_ROW = 1024  # that Inductor keeps in registers from one reduction to the next
_MULTIPROCESSORS = 128  # roughly, of a large GPU

_FUSIBLE_TAGS = {torch.Tag.pointwise, torch.Tag.reduction}
_FUSIBLE_OPS = {aten.cat, aten.constant_pad_nd, aten.copy, aten.copy_, aten.index, aten.gather}
_FUSIBLE_OPS |= {aten.embedding, aten.index_put, aten.slice_scatter, aten.select_scatter}


def kernel_is_faster(call: fx.Node, decomposition: fx.Graph) -> bool:
    if not any(result.is_cuda for result in tensors_of(call)):
        return False
    traffic = sum(map(_bytes, [call, *call.all_input_nodes]))
    # The kernel hides the host's time, unless other launches may be waiting for the host.
    waiting = _CALL_BYTES if _has_company(call) else max(_CALL_BYTES - traffic, 0)
    return traffic * _loss(decomposition) > _saved_by_fusing(call) + waiting


def _has_company(call: fx.Node) -> bool:
    return any(
        node.op == "call_function" and _phase(node) == _phase(call) and tensors_of(node)
        for node in call.graph.nodes
        if node is not call and source_of(node) is node
    )


def _loss(decomposition: fx.Graph) -> float:
    losses = [_USUAL_LOSS]
    long_reductions: set[fx.Node] = set()
    after_long_reduction: set[fx.Node] = set()
    for node in decomposition.nodes:
        if (long_reductions | after_long_reduction).intersection(node.all_input_nodes):
            after_long_reduction.add(node)
        if node.target is aten.cat.default and len(node.all_input_nodes) > _MOST_FUSED_PIECES:
            losses.append(_MANY_PIECES_LOSS)
        if node.target is aten.clone.default and _is_transposed(
            *tensors_of(node.all_input_nodes[0])
        ):
            losses.append(_TRANSPOSE_LOSS)
        if torch.Tag.reduction not in getattr(node.target, "tags", ()):
            continue
        outputs = _elements(node)
        if _elements(node.all_input_nodes[0]) <= _LONGEST_HELD_ROW * outputs:
            continue
        long_reductions.add(node)
        if node in after_long_reduction:
            losses.append(_SECOND_PASS_LOSS)
        if node.target in (aten.argmax.default, aten.argmin.default):
            # Inductor gives each of these outputs a single block.
            losses.append((1 + _POSITION_LOSS) * max(_MULTIPROCESSORS / outputs, 1) - 1)
    return max(losses)


def _is_transposed(tensor: Tensor) -> bool:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    strides = [_example(stride) for size, stride in steps if _example(size) > 1]
    return 1 in strides[:-1]


def _saved_by_fusing(call: fx.Node) -> int:
    """A tensor between fused nodes is not read, nor written if nothing else wants it."""
    saved = 0
    for operand in call.all_input_nodes:
        source = source_of(operand)
        others = [reader for reader in readers_of(source) if reader is not call]
        if _fuses(source, call) and not is_singe(source):  # an earlier op that is left has stayed
            saved += _bytes(operand) * (1 if others else 2)
        elif any(_fuses(reader, call) for reader in others):
            saved += _bytes(operand)
    for result in [call] if isinstance(call.meta["val"], Tensor) else call.users:
        fusing = [_fuses(reader, call) for reader in readers_of(result)]
        saved += _bytes(result) * (any(fusing) + all(fusing))
    return saved


def _fuses(node: fx.Node, call: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or _phase(node) != _phase(call):
        return False
    is_primitive = op.namespace in ("prims", "singe")
    return (
        is_primitive or op.overloadpacket in _FUSIBLE_OPS or not _FUSIBLE_TAGS.isdisjoint(op.tags)
    )


def _phase(node: fx.Node) -> bool:
    """Forward and backward are still one graph, but nothing fuses across them."""
    return "backward" in node.meta.get("partitioner_tag", "")


def _elements(node: fx.Node) -> int:
    return sum(math.prod(map(_example, tensor.shape)) for tensor in tensors_of(node))


def _bytes(node: fx.Node) -> int:
    return sum(
        tensor.element_size()
        * math.prod(
            _example(size)
            for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
            if _example(stride)
        )
        for tensor in tensors_of(node)
    )


def _example(size: int | torch.SymInt) -> int:
    """A size that depends on data has no example, and counts as small."""
    if isinstance(size, int):
        return size
    hint = size.node.hint
    return hint if isinstance(hint, int) else 1
