"""Tells torch that `sample` is random. 2.11 ignores the op's tag, and would merge equal calls."""

from singe_ops._ops.overloads import ops
from singe_ops._torch.imports import when_imported


def _register() -> None:
    from torch._functorch.compile_utils import rand_ops

    rand_ops.append(ops.sample)


when_imported(
    "torch._functorch.compile_utils", _register, otherwise="equal calls of sample may be merged"
)
