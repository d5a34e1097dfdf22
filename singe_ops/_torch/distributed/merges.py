"""Finishes a reduction of which each rank has done a share, without gathering its input."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence, Set

import torch
from torch import Tensor

from singe_ops._ops.overloads import ops
from singe_ops._program.graph import Node, Program
from singe_ops._torch.distributed.call import Call
from singe_ops._torch.distributed.cuts import Label
from singe_ops._torch.distributed.ranks import Ranks
from singe_ops._torch.distributed.sharding_rule import Condition, Merge, none_empty

SEARCHES = {"argmax": "amax", "argmin": "amin"}
_WITH_IDENTITY = ("sum", "prod", "all", "any", "logsumexp")


def final_reductions(program: Program) -> dict[int, Set[Node]]:
    """By index, the outputs whose shares can be merged, with the reductions that they end in."""
    endings = [_ending(output.node) for output in program.outputs]
    reads = [program.read_by([output.node]) for output in program.outputs]

    def is_read_elsewhere(own: Set[Node]) -> bool:
        others = [read for read, ending in zip(reads, endings, strict=True) if ending != own]
        others.append(program.read_by(node.arguments[0] for node in own))
        return not all(map(own.isdisjoint, others))

    return {index: own for index, own in enumerate(endings) if own and not is_read_elsewhere(own)}


def _ending(root: Node) -> Set[Node]:
    """One reduction behind casts, or the float sums that a gradient adds up. Otherwise nothing."""
    steps, pending = set(), [root]
    while pending:
        if (node := pending.pop()) not in steps:
            steps.add(node)
            pending += node.arguments if node.operation in ("cast", "add") else ()
    ends = {node for node in steps if node.operation not in ("cast", "add")}
    are_floats = all(node.dtype.is_floating_point for node in steps)
    if any(node.operation == "add" for node in steps):
        return ends if are_floats and all(node.operation == "sum" for node in ends) else set()
    (end,) = ends
    if not end.reduces:
        return set()
    # A share may be rounded, or wrap around as its elements do. Truncating one loses too much.
    dtypes, argument = {end.dtype}, end.arguments[0]
    if argument.operation == "cast" and not (
        end.dtype.is_floating_point or end.operation in SEARCHES
    ):
        dtypes.add(argument.arguments[0].dtype)
    return ends if are_floats or all(node.dtype in dtypes for node in steps) else set()


@dataclasses.dataclass(frozen=True)
class Reduction:
    name: str
    dims: Sequence[int]
    # The size of each reduced label, in order. A dim of size 1 has none: every rank holds all of
    # it, however other operands are sharded.
    labels: Mapping[Label, int]
    order: float | None  # of a norm

    @classmethod
    def of(
        cls, node: Node, shapes: Mapping[Node, Sequence[int]], numbers: Mapping[Node, float]
    ) -> "Reduction":
        shape, last = shapes[node.arguments[0]], node.arguments[-1]
        sizes = enumerate(shape, -len(shape))
        labels = {dim: size for dim, size in sizes if dim in node.dims and size != 1}
        order = numbers.get(last, last.constant) if node.operation == "norm" else None
        return cls(node.operation, node.dims, labels, order)

    def conditions(self) -> dict[Label, Condition]:
        return {} if self.name in _WITH_IDENTITY else dict.fromkeys(self.labels, none_empty)

    def merge(self, labels: Set[Label], dtype: torch.dtype) -> Merge:
        """Along `labels`, of shares that have been cast to `dtype`."""
        if self.name == "mean":
            return Merge(labels, self._weigh, leaves_terms=True)
        if self.name in SEARCHES:
            return Merge(labels, self._pick, leaves_terms=False)
        # Not every backend adds the other dtypes.
        if self.name == "sum" and (dtype.is_floating_point or dtype in (torch.int32, torch.int64)):
            return Merge(labels, lambda call, share, ranks: share, leaves_terms=True)
        # Nor is `Partial("max")` of use: the backends may drop a NaN.
        return Merge(labels, functools.partial(self._reduce_again, labels), leaves_terms=False)

    def _weigh(self, _: Call, share: Tensor, ranks: Ranks) -> Tensor:
        fractions = (
            ranks.cuts[label].own(size).length / size
            for label, size in self.labels.items()
            if label in ranks.cuts
        )
        term: Tensor = ops.mul.Tensor_Scalar(share, math.prod(fractions))
        return term

    def _reduce_again(self, labels: Set[Label], _: Call, share: Tensor, ranks: Ranks) -> Tensor:
        shares = ranks.stacked(share, labels)
        merged: Tensor = (
            getattr(ops, self.name).default(shares, [0])
            if self.order is None
            else ops.vector_norm.default(shares, self.order, [0])
        )
        return merged.to(share.dtype)

    def _pick(self, call: Call, share: Tensor, ranks: Ranks) -> Tensor:
        """The first position among the ranks that hold the extreme value, or a NaN."""
        extreme, labels = getattr(ops, SEARCHES[self.name]).default, self.labels.keys()
        values = ranks.stacked(extreme(call["x"], self.dims, call["keepdim"]), labels)
        wins = ops.eq.default(values, extreme(values, [0])) | values.isnan()
        positions = ranks.stacked(self._positions_in_whole(share, ranks), labels)
        return positions.masked_fill(~wins, torch.iinfo(torch.int64).max).amin(0)

    def _positions_in_whole(self, share: Tensor, ranks: Ranks) -> Tensor:
        rest, positions, stride = share, torch.zeros_like(share), 1
        for label, size in reversed(list(self.labels.items())):
            start, length = ranks.cuts[label].own(size) if label in ranks.cuts else (0, size)
            positions = positions + (rest % length + start) * stride
            rest, stride = rest // length, stride * size
        return positions
