"""Logits that are never built: a model's own `forward` runs, with a stand-in for its head.

The stand-in's result only notes how `forward` scales and caps it, and the loss then works from the
hidden states. `head_of` reads the code first, to see that nothing else is done with the logits.
"""

import ast
import functools
import inspect
import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from singe_ops._transformers.fingerprint import undecorated
from singe_ops._transformers.known_code import UnrecognisedError

_TANH = ("torch.tanh", "nn.functional.tanh", "F.tanh")
_METHODS = ("contiguous", "float", "tanh")


@dataclass
class DeferredLogits:
    """`scale * linear(hidden)`, or, with `inner`, `scale * tanh(inner * linear(hidden))`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    inner: float | None = None

    def __mul__(self, factor: Any) -> Any:
        if not isinstance(factor, (int, float)) or factor <= 0:
            return self.materialize() * factor
        return DeferredLogits(self.hidden, self.weight, self.bias, self.scale * factor, self.inner)

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor)

    def tanh(self) -> Any:
        if self.inner is not None:
            return self.materialize().tanh()
        return DeferredLogits(self.hidden, self.weight, self.bias, 1.0, self.scale)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].tanh() if func is torch.tanh else NotImplemented

    def contiguous(self) -> "DeferredLogits":
        return self

    def materialize(self) -> Tensor:
        logits = functional.linear(self.hidden, self.weight, self.bias)
        return self.scale * (logits if self.inner is None else torch.tanh(self.inner * logits))

    def as_capped_linear(self) -> tuple[Tensor, Tensor | None, Any]:
        """The input, bias and `softcap` with which a linear layer gives these logits."""
        factor = self.scale if self.inner is None else self.scale * self.inner
        cap = None if self.inner is None else self.scale
        if math.isclose(factor, 1):
            return self.hidden, self.bias, cap
        return self.hidden * factor, None if self.bias is None else self.bias * factor, cap

    float = contiguous  # The loss is computed in float32 anyway.


@dataclass
class _DeferringHead:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, hidden: Tensor) -> DeferredLogits:
        return DeferredLogits(hidden, self.weight, self.bias)


class WithDeferringHead:
    """The `self` of one call of `forward`. It is the model in all but its head."""

    def __init__(self, model: Any, head_name: str) -> None:
        object.__setattr__(self, "_deferring", (model, head_name))

    def __getattr__(self, name: str) -> Any:
        model, head_name = self._deferring
        value = getattr(model, name)
        return _DeferringHead(value.weight, value.bias) if name == head_name else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._deferring[0], name, value)


def without_logits(output: Any) -> Any:
    """What `forward` returned, as if its logits had been None."""
    if isinstance(output, tuple):
        return tuple(each for each in output if not isinstance(each, DeferredLogits))
    return type(output)(**{k: v for k, v in output.items() if not isinstance(v, DeferredLogits)})


@functools.cache
def head_of(forward: Callable[..., Any]) -> str:
    """The name of the submodule that makes the logits.

    Raises `UnrecognisedError` unless `forward` only scales and caps them, passes them to
    `self.loss_function`, and returns them.
    """
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(undecorated(forward).__code__)))
    except (AttributeError, OSError, SyntaxError):
        raise UnrecognisedError("the source of its forward cannot be read") from None
    nodes = list(ast.walk(tree))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    losses = [call for call in calls if _submodule_called(call) == "loss_function"]
    if len(losses) != 1 or any(ast.unparse(call.func) == "super" for call in calls):
        raise UnrecognisedError("its forward does not go straight from its head to one loss")
    keywords = (keyword.value for keyword in losses[0].keywords if keyword.arg == "logits")
    scored = next(keywords, losses[0].args[0] if losses[0].args else losses[0])
    logits = ast.unparse(scored)

    understood: list[ast.expr] = [scored]
    heads = []
    for node in nodes:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[-1]) == logits:
            source = _before_scaling(node.value)
            understood += [node.targets[-1], source] if len(node.targets) == 1 else []
            heads += [] if ast.unparse(source) == logits else [source]
        else:
            understood += _returned_by(node)
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == logits]
    if len(heads) != 1 or not all(use in understood for use in uses):
        raise UnrecognisedError("its forward does more with the logits than scale and cap them")

    head = _submodule_called(heads[0])
    attributes = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
    if attributes.count(f"self.{head}") != 1 + attributes.count(f"self.{head}.weight"):
        raise UnrecognisedError("its logits are not one call of a head that serves nothing else")
    return str(head)


def _submodule_called(node: ast.expr) -> str | None:
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Name(id="self"), attr=name)):
            return name
    return None


def _before_scaling(node: ast.expr) -> ast.expr:
    """What an expression starts from, before the steps that `DeferredLogits` can take."""
    match node:
        case ast.BinOp(left=operand, op=ast.Mult() | ast.Div()):
            return _before_scaling(operand)
        case ast.Call(func=function, args=[operand], keywords=[]) if ast.unparse(function) in _TANH:
            return _before_scaling(operand)
        case ast.Call(func=ast.Attribute(value=operand, attr=name), args=[], keywords=[]):
            return _before_scaling(operand) if name in _METHODS else node
    return node


def _returned_by(node: ast.AST) -> list[ast.expr]:
    """The fields of a model's output, or the first items of the tuple that stands for it."""
    match node:
        case ast.Return(value=ast.Call(keywords=keywords)):
            return [keyword.value for keyword in keywords if keyword.arg == "logits"]
        case ast.BinOp(left=ast.Tuple(elts=items), op=ast.Add()):
            return items
    return []
