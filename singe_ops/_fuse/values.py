"""The stand-in for a tensor while a function is traced."""

import sys
from typing import Any

import torch
from torch import Tensor

from singe_ops._fuse.errors import is_library, refuse
from singe_ops._fuse.host import Host, is_same, unary
from singe_ops._fuse.nodes import Node, View
from singe_ops._unobserved import unobserved


class Value(Tensor):
    """An in-place operation gives it another node."""

    node: Node
    viewed: "Value | None" = None  # the tensor whose memory it shares, if it is a view
    views: tuple[View, ...] = ()  # that lead to it from there
    maybe_copy: "Value | None" = None  # the last on that way that may not share it after all
    # For `x[i]` with a 0-d `i`, which is a view in torch: the whole of `x`, and its node then.
    picked_from: "tuple[Value, Node] | None" = None
    is_stale = False  # whether it may or may not have seen an update
    _input: tuple[Host, int] | None = None  # where the real tensor is, if there is one

    @staticmethod
    def of(node: Node) -> "Value":
        shape = (1,) * (node.rank or 0)
        value: Value = unobserved(
            Value._make_wrapper_subclass,
            Value,
            shape,
            dtype=node.dtype,
            device=torch.device("meta"),
        )
        value.node = node
        return value

    @staticmethod
    def of_input(node: Node, host: Host, slot: int) -> "Value":
        value = Value.of(node)
        value._input = host, slot
        return value

    @property
    def whole(self) -> "Value":
        return self if self.viewed is None else self.viewed

    def stands_for(self, tensor: object) -> bool:
        return self._input is not None and self._input[0].values[self._input[1]] is tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that the function's own `isinstance(x, Parameter)` answers for the real tensor."""
        caller = sys._getframe(1)
        asks = {"isinstance", "__class__"}.intersection(caller.f_code.co_names)
        if not asks or is_library(caller.f_globals):
            return Value
        if not self._input:
            return Tensor
        host, slot = self._input
        kind: type = host.pin(host.apply(unary, slot, type), is_same)
        return kind

    def __hash__(self) -> int:
        if not is_library(sys._getframe(1).f_globals):
            refuse("cannot look a tensor up in a dict or a set; pass what it leads to")
        return id(self)

    def __getattr__(self, name: str) -> Any:
        """Or `getattr(x, "lr_scale", 1)` would give its default, whatever the real tensor has."""
        if self._input and name == "_is_param":  # which `isinstance(x, Parameter)` asks for
            host, slot = self._input
            return host.pin(host.apply(isinstance, slot, torch.nn.Parameter), is_same)
        asked_by_user = not is_library(sys._getframe(1).f_globals)
        if self._input and not name.startswith("__") and asked_by_user:
            host, slot = self._input
            if host.pin(host.apply(hasattr, slot, name), is_same):
                refuse(f"cannot read a tensor's own attribute `{name}`; pass it as an argument")
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        if not hasattr(Tensor, name) and not is_library(sys._getframe(1).f_globals):
            refuse(f"cannot set a tensor's own attribute `{name}`")
        super().__setattr__(name, value)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        refuse(f"`{func}` got a tensor that was kept from inside a fused function", RuntimeError)
