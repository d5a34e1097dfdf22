"""Batching rules for `torch.vmap`.

`call` takes a call on batched tensors apart. `programs` makes one call on the whole batch for any
op that is a program, and `rules` for each of the others, with the longer ones in `attention`.
"""

import functools
from typing import Any

from singe_ops._ops.catalog import OVERLOADS, register_kernel


def _run_batched(name: str, /, *args: Any, **kwargs: Any) -> Any:
    # Not at the top, so that only those who use vmap pay for importing the rules.
    from singe_ops._torch.vmap.rules import run_batched

    return run_batched(name, args, kwargs)


def _register() -> None:
    # Beneath `register_vmap`, which would build an object for each overload at import, and would
    # hide from a rule the batched tensors that it may have to return or pass on.
    for overloads in OVERLOADS.values():
        for name in overloads:
            register_kernel(name, "FuncTorchBatched", functools.partial(_run_batched, name))


_register()
