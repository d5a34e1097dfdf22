"""The code of transformers that the replacements were checked against.

To support a new release, read how each function that the report names has changed. If its
replacement still computes the same, add the fingerprint that the report gives.
"""

from collections.abc import Callable
from typing import Any

from singe_ops._transformers.fingerprint import fingerprint, sets_grad_mode, undecorated

# Every variant from transformers 5.17 to 5.27, oldest first.
_FINGERPRINTS = {
    "causal lm": {"e97b24f2dfd2", "81e65f5c5862", "6d1e57208686"},
    "causal loss": {"836401409c03"},
    "decoder layer": {"8caa6731f5af"},
    "eager": {"89d3950b932b", "54222cbe6281"},
    "gelu": {"facc0955bf77"},
    "gemma attention": {"b0e9563189f2"},
    "gemma attention with cache options": {"7722dc4b46e3"},
    "gemma causal lm": {"a0cb021e9d26", "5bbfb4263cb0", "dfbe321faf22"},
    "gemma decoder layer": {"90b4f8d57759"},
    "gemma model": {"491b64d644c6", "a4b04f5d7c5c", "b4141546e2ff"},
    "gemma norm": {"6a13721e7a6e"},
    "gemma rotary tables": {"6629f1cfcdf8", "8a2eca39a292", "7db10077317d"},
    "gemma unscaled norm": {"6e9254a8cb13"},
    "llama attention": {"2572aa9ed76c"},
    "llama attention with cache options": {"5f38d33c63b7"},
    "llama model": {"50dc2b9a1d1d", "749a0d9d0298"},
    "loss reduction": {"c57285b7e48b"},
    "mistral attention": {"7c533fc6a9a0"},
    "mistral attention with cache options": {"f17be37793a2"},
    "mistral model": {"4dc9e727be49", "01336a6c339f"},
    "mlp": {"31a407c25865"},
    "norm": {"58297707571c"},
    "qwen model": {"7debf4502c47", "eca11bcd88e8"},
    "qwen2 attention": {"692c26294214"},
    "qwen2 attention with cache options": {"4ab17907d330"},
    "qwen3 attention": {"ddf35648da29"},
    "qwen3 attention with cache options": {"d783fcc3700d"},
    "repeat kv": {"a6998e18d138"},
    "rope": {"53b90798a8b0"},
    "rotary tables": {
        "ee4fb59fc4f2",
        "5bd17ffb4503",
        "c64a0a3a55be",
        "95409df208e1",
        "11c9e51d7a19",
    },
    "rotate half": {"d40ed9bc7225"},
    "sampling loop": {"6339fe7f661c", "ca63e54f0551", "92ffb858d316", "675d840bab35"},
    "sdpa": {"cae53a12f5c8", "edb2e78d74ab", "ba7198872e38", "c5867b4b8166", "8a42f34eddfa"},
    "silu": {"9f971d20f729"},
}

# Some releases put these under `no_grad`. Their replacements leave gradients to the stock code.
_MAY_SET_GRAD_MODE = ("rotary tables", "gemma rotary tables")


class UnrecognisedError(Exception):
    """A module cannot be replaced. The message says why, for the report."""


def is_known(function: Callable[..., Any], role: str) -> bool:
    return fingerprint(function) in _FINGERPRINTS[role]


def require(function: Callable[..., Any], role: str, *other_roles: str) -> None:
    """Raises `UnrecognisedError` unless `function` is a known way to play one of the roles."""
    name = getattr(undecorated(function), "__qualname__", type(function).__name__)
    if sets_grad_mode(function) and role not in _MAY_SET_GRAD_MODE:
        raise UnrecognisedError(f"{name} has a decorator that switches gradients on or off")
    if any(is_known(function, each) for each in (role, *other_roles)):
        return
    found = fingerprint(function)
    if found is None:
        raise UnrecognisedError(f"the source of {name}, its {role}, cannot be read")
    raise UnrecognisedError(f"{name} differs from the {role} that the patch expects ({found})")
