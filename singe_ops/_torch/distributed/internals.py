"""All that is used of DTensor's private interface, which may differ between torch versions."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch._logging._internal import LazyString
from torch._ops import OpOverload
from torch.distributed._functional_collectives import _are_we_tracing
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._redistribute import redistribute_local_tensor
from torch.distributed.tensor._utils import (
    ExplicitRedistributionContext,
    compute_local_shape_and_global_offset,
)
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import _disable_current_modes

# A mesh, placements, and the shape, strides and dtype of the whole tensor.
Spec: TypeAlias = DTensorSpec
StridedShard: TypeAlias = _StridedShard


def is_tracing() -> bool:
    return _are_we_tracing()


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Hides ops, and arithmetic on symbolic sizes, from tracers and other dispatch modes."""
    with _disable_current_modes():
        yield


def spec_of(tensor: Tensor, op: OpOverload, mesh: DeviceMesh) -> Spec:
    """A plain tensor counts as replicated where it does for torch's ops, and is refused if not."""
    if isinstance(tensor, DTensor):
        return tensor._spec
    return DTensor._op_dispatcher._try_replicate_spec_for_scalar_tensor(op, tensor, mesh)


def spec_like(whole: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> Spec:
    meta = TensorMeta(whole.shape, whole.stride(), whole.dtype)
    return DTensorSpec(mesh, tuple(placements), meta)


def placed(spec: Spec, placements: Sequence[Placement]) -> Spec:
    return DTensorSpec(spec.mesh, tuple(placements), spec.tensor_meta)


def dtype_of(spec: Spec) -> torch.dtype:
    assert spec.tensor_meta
    return spec.tensor_meta.dtype


def local_shape(spec: Spec) -> Sequence[int]:
    return compute_local_shape_and_global_offset(spec.shape, spec.mesh, spec.placements, True)[0]


def local_of(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def wrap(local: Tensor, spec: Spec) -> Tensor:
    return DTensor(local, spec, requires_grad=False)


def lie_alike(a: Spec, b: Spec) -> bool:
    return a.placements == b.placements and a.shard_order == b.shard_order


def redistribute(local: Tensor, source: Spec, target: Spec) -> Tensor:
    if lie_alike(source, target):
        return local
    reason = LazyString("a singe op has to redistribute from {} to {}".format, source, target)
    ExplicitRedistributionContext.observe_redistribution(source, target, reason)
    return redistribute_local_tensor(local, source, target)
