"""All of a model that a graph fixes: the addresses of its tensors, and every plain attribute.

Adapters are switched, scaled and merged through attributes, each library's in its own way, so none
is left out. A snapshot keeps nothing alive.
"""

from typing import Any

import torch
from torch import Tensor, nn

_PLAIN = (type(None), bool, int, str, torch.dtype, torch.device)
# They choose the kernels of projections that go through cuBLAS.
_MATMUL_SETTINGS = (
    "fp32_precision",
    "allow_fp16_accumulation",
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
)
_HOOK_ATTRIBUTES = frozenset(name for name in vars(nn.Module()) if "hook" in name)


def snapshot(model: Any) -> list[object]:
    """Equal snapshots mean that a graph of the model's step still computes that step."""
    stack = model.body().stack
    # The rotary embedding runs outside the graph, and may change its values at every step.
    facts: list[object] = [{buffer.shape for buffer in stack.rotary_emb.buffers()}]
    facts += (getattr(torch.backends.cuda.matmul, name) for name in _MATMUL_SETTINGS)
    _describe([model.config, stack, model.lm_head], facts, {id(stack.rotary_emb)})
    return facts


def _describe(value: Any, facts: list[object], seen: set[int]) -> None:
    if isinstance(value, _PLAIN):
        facts.append(value)
    elif isinstance(value, float):
        facts.append(value.hex())  # NaN would not equal itself.
    elif isinstance(value, dict):
        facts.append(len(value))
        for name, item in value.items():
            if name not in _HOOK_ATTRIBUTES:
                facts.append(name if isinstance(name, _PLAIN) else id(name))
                _describe(item, facts, seen)
    elif isinstance(value, (list, tuple, set, frozenset)):
        facts.append(len(value))
        for item in value:
            _describe(item, facts, seen)
    elif id(value) in seen:
        facts.append(id(value))
    else:
        seen.add(id(value))
        if isinstance(value, Tensor):
            facts.append((type(value), value.dtype, value.shape, *_placement(value)))
        elif isinstance(value, nn.Module):
            facts.append(type(value).forward)
        else:
            facts.append(id(value))
            if callable(value) or isinstance(value, type(torch)):
                return
        _describe(getattr(value, "__dict__", None), facts, seen)


def _placement(tensor: Tensor) -> tuple[object, ...]:
    if tensor.layout != torch.strided or hasattr(tensor, "__tensor_flatten__"):
        return (id(tensor),)  # Its data is in other tensors.
    # A kernel takes a number on the host by value.
    value = tensor.item() if tensor.is_cpu and tensor.dim() == 0 else None
    return tensor.device, tensor.data_ptr(), tensor.stride(), repr(value)
