"""The ranks that share a call, and the collectives among those that share a reduction."""

import dataclasses
import math
from collections.abc import Mapping, Sequence, Set

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from singe_ops._torch.distributed import internals
from singe_ops._torch.distributed.cuts import Cuts, Label


@dataclasses.dataclass(frozen=True)
class Ranks:
    mesh: DeviceMesh
    sharded: Sequence[Label | None]  # for each mesh dim
    cuts: Mapping[Label, Cuts]

    def split(self, labels: Set[Label]) -> bool:
        return not labels.isdisjoint(self.cuts)

    def stacked(self, local: Tensor, labels: Set[Label]) -> Tensor:
        """The tensors of the ranks that split `labels`, in a new first dim."""
        count = math.prod(n for label in labels & self.cuts.keys() for n in self.cuts[label].counts)
        return self._replicated(local[None], local.expand(count, *local.shape), Shard(0), labels)

    def summed(self, local: Tensor, labels: Set[Label]) -> Tensor:
        """The sum of the tensors of the ranks that split `labels`."""
        return self._replicated(local, local, Partial(), labels)

    def _replicated(
        self, local: Tensor, whole: Tensor, placement: Placement, labels: Set[Label]
    ) -> Tensor:
        placements = [placement if label in labels else Replicate() for label in self.sharded]
        source = internals.spec_like(whole, self.mesh, placements)
        target = internals.placed(source, [Replicate()] * self.mesh.ndim)
        return internals.redistribute(local, source, target)
