"""One call of an op under the innermost `vmap`.

A *batched* tensor is what the mapped function sees, and has the shape of one sample. A *stacked*
tensor is the plain one beneath it, with the batch as its first dim.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import VmapInterpreter
from torch.utils import _pytree as pytree

from singe_ops._unobserved import unobserved


class Call:
    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op = op
        self._parameters = {parameter.name: parameter for parameter in op._schema.arguments}
        # The dispatcher leaves out the arguments that are at their defaults.
        self.arguments: dict[str, Any] = dict(zip(self._parameters, args, strict=False)) | kwargs
        vmap = VmapInterpreter(_functorch.peek_interpreter_stack())
        self._level: int = vmap.level()
        self.size: int = vmap.batch_size()
        self.shapes: list[torch.Size] = []  # of one sample's results

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name, self._parameters[name].default_value)

    @property
    def inputs(self) -> dict[str, Tensor]:
        """The arguments that are single tensors, and are only read."""
        return {
            name: value
            for name, value in self.arguments.items()
            if isinstance(value, Tensor) and not self._parameters[name].is_write
        }

    @property
    def destinations(self) -> list[Tensor]:
        return _tensors_in([self[name] for name, p in self._parameters.items() if p.is_write])

    def check_one_sample(self) -> None:
        """Raises what the op would for one sample, so that a rule may trust the arguments."""

        def shapes() -> list[torch.Size]:
            meta_copies = pytree.tree_map_only(
                Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), self.arguments
            )
            return [result.shape for result in _tensors_in(self.op(**meta_copies))]

        self.shapes = unobserved(shapes)
        if "out" in self.arguments and self.shapes[0] != self["out"].shape:
            self._refuse(
                f"expected out to have shape {list(self.shapes[0])}, since vmap cannot resize it, "
                f"but got {list(self['out'].shape)}"
            )

    def is_batched(self, *values: Any) -> bool:
        """Whether any tensor among `values` is."""
        return any(_functorch.maybe_get_level(x) == self._level for x in _tensors_in(values))

    def stacked(self, x: Tensor, rank: int = 0) -> Tensor:
        """The samples of `x`, each with at least `rank` dims. One not batched is repeated."""
        beneath, dim = _functorch._unwrap_batched(x, self._level)
        stack = x.expand(self.size, *x.shape) if dim is None else beneath.movedim(dim, 0)
        for _ in range(rank - x.dim()):
            stack = stack.unsqueeze(1)
        return stack

    def operand(self, x: Tensor, rank: int) -> Tensor:
        """`stacked`, for an input that broadcasts and may be a number on the host."""
        stack = self.stacked(x, rank)
        if x.is_cpu and x.dim() == 0:
            devices = (other.device for other in _tensors_in(self.arguments) if not other.is_cpu)
            return stack.to(next(devices, x.device))
        return stack

    def destination(self, x: Tensor, rank: int = 0) -> Tensor:
        """`stacked`, for a tensor that is written."""
        if not self.is_batched(x):
            self._refuse(
                "expected vmap to map over the destination too, since each sample writes its own "
                "values to it"
            )
        return self.stacked(x, rank)

    def batched(self, stack: Tensor, shape: Iterable[int]) -> Tensor:
        """The inverse of `stacked`, for samples of this shape."""
        return _functorch._add_batch_dim(stack.view(self.size, *shape), 0, self._level)

    def run(self, **stacks: Any) -> Any:
        """Calls the op on `stacks` in the place of its inputs."""
        for name, parameter in self._parameters.items():
            if parameter.is_write:
                self.op(**self.arguments | stacks | {name: self.destination(self[name])})
                return self[name]
        return self.batched(self.op(**self.arguments | stacks), self.shapes[0])

    def _refuse(self, reason: str) -> None:
        raise RuntimeError(f"{self.op._schema.name}: {reason}")


def stacked_dim(dim: int, rank: int) -> int:
    """Where a sample's dim lies in the stack. A 0-d sample counts as one of a single element."""
    return range(1, max(rank, 1) + 1)[dim]


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]
