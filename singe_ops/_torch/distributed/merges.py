"""Finishes a reduction of which each rank has done a share, without gathering its input."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence, Set

import torch
from torch import Tensor

from singe_ops._ops.overloads import ops
from singe_ops._torch.distributed.signature import (
    Condition,
    Label,
    Labels,
    Merge,
    Share,
    label_of,
    labels_of,
    none_empty,
)

SEARCHES = {"argmax": "amax", "argmin": "amin"}
_SUMS = ("sum", "nansum", "sum_square")
_WITH_IDENTITY = (*_SUMS, "prod", "nanprod", "all", "any", "logsumexp")


@dataclasses.dataclass(frozen=True)
class Reduction:
    name: str
    shape: Sequence[int]  # of all that is reduced
    dims: Sequence[int] | None
    keepdim: bool
    dtype: torch.dtype  # of the result
    order: float | None = None  # of a norm

    @property
    def is_linear(self) -> bool:
        return self.name in ("sum", "mean")

    @functools.cached_property
    def reduced(self) -> Mapping[Label, int]:
        """The size of each reduced label, in order.

        A dim of size 1 has none: every rank holds all of it, however other operands are sharded.
        """
        sizes = zip(labels_of(self.shape), self.shape, strict=True)
        return {label: size for label, size in sizes if label is not None and label in self._named}

    @functools.cached_property
    def _named(self) -> Set[int]:
        """`dims`, counted from the end."""
        rank = len(self.shape)
        return {label_of(dim, rank) for dim in (range(rank) if self.dims is None else self.dims)}

    def result_labels(self) -> Labels:
        return [
            None if dim in self._named else label
            for dim, label in enumerate(labels_of(self.shape), -len(self.shape))
            if self.keepdim or dim not in self._named
        ]

    def conditions(self) -> dict[Label, Condition]:
        return {} if self.name in _WITH_IDENTITY else dict.fromkeys(self.reduced, none_empty)

    def merge(self) -> Merge:
        labels = self.reduced.keys()
        if self.name == "mean":
            return Merge(labels, self._weigh, leaves_terms=True)
        if self.name in SEARCHES:
            return Merge(labels, self._pick, leaves_terms=False)
        is_sum = self.name in _SUMS or self.order in (0, 1)
        # Not every backend adds the other dtypes.
        if is_sum and (self.dtype.is_floating_point or self.dtype in (torch.int32, torch.int64)):
            return Merge(labels, lambda share: share.result, leaves_terms=True)
        # Nor is `Partial("max")` of use: the backends may drop a NaN.
        again = "sum" if is_sum else self.name.removeprefix("nan")
        return Merge(labels, functools.partial(self._reduce_again, again), leaves_terms=False)

    def _weigh(self, share: Share) -> Tensor:
        fractions = (
            share.cuts[label].own(size).length / size
            for label, size in self.reduced.items()
            if label in share.cuts
        )
        term: Tensor = ops.mul.Tensor_Scalar(share.result, math.prod(fractions))
        return term

    def _reduce_again(self, name: str, share: Share) -> Tensor:
        order = () if self.order is None else (self.order,)
        merged: Tensor = getattr(ops, name).default(share.gather(share.result), *order, [0])
        return merged.to(self.dtype)

    def _pick(self, share: Share) -> Tensor:
        """The first position among the ranks that hold the extreme value, or a NaN."""
        extreme = getattr(ops, SEARCHES[self.name]).default
        values = share.gather(extreme(share.call["x"], self.dims, self.keepdim))
        wins = ops.eq.default(values, extreme(values, [0])) | values.isnan()
        positions = share.gather(self._positions_in_whole(share))
        return positions.masked_fill(~wins, torch.iinfo(torch.int64).max).amin(0)

    def _positions_in_whole(self, share: Share) -> Tensor:
        rest, positions, stride = share.result, torch.zeros_like(share.result), 1
        for label, size in reversed(list(self.reduced.items())):
            start, length = share.cuts[label].own(size) if label in share.cuts else (0, size)
            positions = positions + (rest % length + start) * stride
            rest, stride = rest // length, stride * size
        return positions
