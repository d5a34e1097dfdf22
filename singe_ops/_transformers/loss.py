"""The loss of a causal language model, with its logits or without them.

The model gets another `loss_function`, which is transformers' own way to change it. To skip the
logits it also becomes an instance of a subclass, whose `forward` defers them.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from singe_ops._ops.losses import cross_entropy, linear_cross_entropy
from singe_ops._transformers.deferred_logits import (
    DeferredLogits,
    WithDeferringHead,
    head_of,
    without_logits,
)
from singe_ops._transformers.fingerprint import undecorated
from singe_ops._transformers.guard import Function, Guard
from singe_ops._transformers.known_code import UnrecognisedError
from singe_ops._transformers.linear import LINEAR_CODE, is_plain_linear
from singe_ops._transformers.replacement import change_class, require_class_forward


def patch_losses(root: nn.Module, keep_logits: bool) -> dict[str, str]:
    """Says, for each language model in `root`, what computes its loss as it is now, and why."""
    return {
        name: _patch(model, keep_logits)
        for name, model in root.named_modules()
        if hasattr(type(model), "loss_function") and hasattr(type(model), "generate")
    }


def unpatch_losses(root: nn.Module) -> None:
    for model in root.modules():
        if isinstance(vars(model).get("_loss_function"), CausalLMLoss):
            del model._loss_function
        if (earlier := class_with_logits(type(model))) is not type(model):
            change_class(model, earlier)


def class_with_logits(cls: Any) -> Any:
    """The class that a model had before it came to skip its logits."""
    return vars(cls).get("with_logits", cls)


class CausalLMLoss:
    """transformers' `ForCausalLMLoss`, without its float32 copy of the logits."""

    def __init__(self, model: Any, keep_logits: bool) -> None:
        from transformers.loss import loss_utils

        self.keep_logits = keep_logits
        # A cycle would keep its weights until the next collection. A shallow copy may outlive it.
        self._model: Callable[[], Any] = weakref.ref(model) if model is not None else lambda: None
        self._utils = loss_utils
        self._guard = Guard(
            Function(loss_utils, "ForCausalLMLoss", ("causal loss",)),
            Function(loss_utils, "fixed_cross_entropy", ("loss reduction",)),
            Function(nn.functional, "cross_entropy"),
        )
        self._objection = self._guard.check()

    def __reduce__(self) -> tuple[Any, ...]:
        return CausalLMLoss, (self._model(), self.keep_logits)

    def __call__(self, logits: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = type(logits) is Tensor and logits.dtype in _LOGIT_DTYPES
        if (is_plain or isinstance(logits, DeferredLogits)) and self.obstacle() is None:
            return _causal_loss(logits, *args, **kwargs)
        return self._stock()(logits, *args, **kwargs)

    def obstacle(self) -> str | None:
        if not self._guard.holds():
            return self._objection or "something else has replaced a function that it calls"
        if self._stock() is not self._utils.ForCausalLMLoss:
            return "its loss_type is not that of a causal language model"
        return None

    def _stock(self) -> Any:
        losses = self._utils.LOSS_MAPPING
        return losses.get(getattr(self._model(), "loss_type", ""), losses["ForCausalLM"])


_LOGIT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _causal_loss(
    logits: Tensor | DeferredLogits,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    target = shift_labels.reshape(-1)
    options: dict[str, Any] = {
        "ignore_index": ignore_index,
        "reduction": "mean" if num_items_in_batch is None else "sum",
    }
    if isinstance(logits, DeferredLogits) and len(logits.weight) != vocab_size:
        logits = logits.materialize()
    if isinstance(logits, DeferredLogits):
        hidden, bias, cap = logits.as_capped_linear()
        hidden, target = hidden.flatten(0, -2), target.to(hidden.device)
        loss = linear_cross_entropy(
            hidden, logits.weight, target, linear_bias=bias, softcap=cap, **options
        )
    else:
        loss = cross_entropy(logits.reshape(-1, vocab_size), target.to(logits.device), **options)
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


class _SkippingLogits:
    """A mixin that goes before the class of a model."""

    with_logits: ClassVar[Any]
    _head_name: ClassVar[str]
    _deferring_forward: ClassVar[Callable[..., Any]]
    """The `forward` of `with_logits` whose code was read."""

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        # Pickle finds classes by name, and this one has none of its own.
        return _skipping_logits, (object.__new__(self.with_logits),), self.__getstate__()

    def head_obstacle(self: Any) -> str | None:
        """Why the logits have to be built at present, if so."""
        head = getattr(self, self._head_name)
        if self.with_logits.forward is not type(self)._deferring_forward:
            return "something else has replaced its forward"
        if not is_plain_linear(head):
            return "its head is not a plain nn.Linear, or has a hook"
        if head.weight.dtype not in _LOGIT_DTYPES:
            return f"its head is in {head.weight.dtype}"
        return None


@functools.cache
def _subclass(cls: Any, stock_forward: Callable[..., Any]) -> Any:
    head_name = head_of(stock_forward)
    _, *parameters = inspect.signature(stock_forward).parameters
    if "labels" not in parameters:
        raise UnrecognisedError("its forward takes no labels")
    position = parameters.index("labels")

    @functools.wraps(stock_forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[position] if position < len(args) else kwargs.get("labels")
        if labels is None or not _defers_logits(self):
            return cls.forward(self, *args, **kwargs)
        return without_logits(stock_forward(WithDeferringHead(self, head_name), *args, **kwargs))

    namespace = {
        "__module__": cls.__module__,
        "forward": forward,
        "with_logits": cls,
        "_head_name": head_name,
        "_deferring_forward": stock_forward,
    }
    return type(cls.__name__, (_SkippingLogits, cls), namespace)


def _skipping_logits(model: Any) -> Any:
    """Raises `UnrecognisedError` if the model's `forward` needs its logits."""
    if not isinstance(model, _SkippingLogits):
        cls: Any = type(model)
        change_class(model, _subclass(cls, cls.forward))
    LINEAR_CODE.check()
    return model


def _defers_logits(model: Any) -> bool:
    # A wrapper may hold on to the `forward` that asks after `unpatch`.
    if not (isinstance(model, _SkippingLogits) and model.training and torch.is_grad_enabled()):  # type: ignore[attr-defined]
        return False
    loss = model.loss_function  # type: ignore[attr-defined]
    if not isinstance(loss, CausalLMLoss) or loss.keep_logits:
        return False
    return loss.obstacle() is None and model.head_obstacle() is None


def _patch(model: Any, keep_logits: bool) -> str:
    loss = CausalLMLoss(model, keep_logits)
    if hasattr(model, "_loss_function"):
        return "its own, because it has a custom loss_function"
    if not any(map(_calls_loss_function, type(model).__mro__)):
        return "its own, because its forward does not call loss_function"
    if obstacle := loss.obstacle():
        return f"its own, because {obstacle}"
    model.loss_function = loss
    if keep_logits:
        return "cross_entropy"
    try:
        obstacle = _skipping_logits(model).head_obstacle()
        require_class_forward(model)
    except UnrecognisedError as error:
        obstacle = str(error)
    return f"cross_entropy of all the logits, because {obstacle}" if obstacle else _WITHOUT_LOGITS


_WITHOUT_LOGITS = "linear_cross_entropy in training, without the logits"


def _calls_loss_function(cls: type) -> bool:
    code = getattr(undecorated(vars(cls).get("forward", object)), "__code__", None)
    return code is not None and "loss_function" in code.co_names
