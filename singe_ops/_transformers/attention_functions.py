"""transformers' own sdpa and eager functions: whether they are in place, and what they heed."""

from typing import Any

import torch
from torch.nn import functional
from transformers.integrations import sdpa_attention

from singe_ops._transformers.guard import Function, Guard
from singe_ops._transformers.known_code import role_of

SDPA, SDPA_THAT_REFUSES_A_SOFT_CAP = "sdpa", "sdpa that refuses a soft cap"
EAGER, EAGER_WITH_SOFT_CAP, EAGER_WITH_SINKS = "eager", "eager with a soft cap", "eager with sinks"
EAGER_ROLES = (EAGER, EAGER_WITH_SOFT_CAP, EAGER_WITH_SINKS)


class AttentionFunction:
    """One of them, with the functions that it calls."""

    def __init__(self, function: Function, *helpers: Function) -> None:
        self._owner, self._name, _ = function
        self._guard = Guard(function, *helpers)
        self._role: str | None = None

    def check(self) -> str | None:
        """Why it is not what the patch expects, or None if it is."""
        objection = self._guard.check()
        if objection is None:
            self._role = role_of(getattr(self._owner, self._name))
        return objection

    def is_chosen(self, function: Any) -> bool:
        return function is getattr(self._owner, self._name)

    def role_if_chosen(self, function: Any) -> str | None:
        return self._role if self.is_chosen(function) and self._guard.holds() else None


def eager_function_of(modeling: Any) -> AttentionFunction:
    return AttentionFunction(
        Function(modeling, "eager_attention_forward", EAGER_ROLES),
        Function(modeling, "repeat_kv", ("repeat kv",)),
        Function(functional, "softmax"),
        Function(functional, "dropout"),
        Function(torch, "matmul"),
    )


SDPA_FUNCTION = AttentionFunction(
    Function(sdpa_attention, "sdpa_attention_forward", (SDPA, SDPA_THAT_REFUSES_A_SOFT_CAP)),
    Function(sdpa_attention, "repeat_kv", ("repeat kv",)),
    Function(functional, "scaled_dot_product_attention"),
    # Not every release has these.
    *(
        Function(sdpa_attention, name)
        for name in ("use_gqa_in_sdpa", "pack_gqa")
        if hasattr(sdpa_attention, name)
    ),
)
