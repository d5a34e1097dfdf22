"""The methods by which transformers' loop gets each step's inputs, which a model may override."""

from typing import Any

from transformers import GenerationMixin

from singe_ops._transformers.guard import Function, Guard
from singe_ops._transformers.known_code import role_of

PREPARE, UPDATE = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"

_GEMMA3 = "gemma3 step inputs"  # It drops the token types after the prompt.
_PHI3 = "phi3 step inputs"  # It drops the cache when the text outgrows the trained length.


def obstacle_of_model(model: Any) -> str | None:
    for name in (PREPARE, UPDATE):
        method = getattr(model, name)
        if _is_peft_relay(method):
            method = method.__self__.base_model_prepare_inputs_for_generation
        if getattr(method, "__func__", None) is not getattr(model.stock, name):
            return f"something else has replaced {name}"
        *overriders, base = (cls for cls in model.stock.__mro__ if name in vars(cls))
        if base is not GenerationMixin or len(overriders) > 1:
            return f"its class has another {name}"
        for cls in overriders:
            if objection := Guard(Function(cls, name, (_GEMMA3, _PHI3))).check():
                return objection
    return None


def prompt_inputs(model: Any) -> set[str]:
    return {"token_type_ids"} if _role(model) == _GEMMA3 else set()


def drops_cache(model: Any, past: int, length: int, max_length: int, is_chunked: bool) -> bool:
    """Whether a step after the prompt, or a prompt that follows `past` tokens, may do so."""
    trained = getattr(model.config, "original_max_position_embeddings", None)
    if _role(model) != _PHI3 or trained is None or max_length <= trained + 1:
        return False
    return length <= trained or 0 < past <= trained or is_chunked


def _role(model: Any) -> str | None:
    return role_of(getattr(model.stock, PREPARE))


def _is_peft_relay(method: Any) -> bool:
    """peft puts its own method on the model. Unless it learns a prompt, that only calls ours."""
    wrapper: Any = getattr(method, "__self__", None)
    if getattr(method, "__module__", None) != "peft.peft_model" or wrapper is None:
        return False
    return not wrapper.active_peft_config.is_prompt_learning
