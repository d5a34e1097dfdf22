"""What is left to transformers' own loop, because a graph would hide it or compute otherwise.

Both functions run at every call, since hooks and replacements come and go.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks
from transformers import Cache, DynamicCache, GenerationMixin, MaxLengthCriteria
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from singe_ops._ops.matvec import MOST_VECTORS
from singe_ops._transformers.generation import step_inputs
from singe_ops._transformers.generation.decoder import capture_failures
from singe_ops._transformers.generation.loop import CACHE_NAMES
from singe_ops._transformers.guard import Function, Guard
from singe_ops._transformers.norm import Norm
from singe_ops._transformers.replacement import Patched
from singe_ops._transformers.sdpa import DECODE_DTYPES
from singe_ops._transformers.sparse_block import SparseBlock

# The loop also runs on a CPU, without a graph, but only tests gain from that.
DEVICE_TYPES = ("cuda",)

_GUARD = Guard(
    Function(GenerationMixin, "_sample", ("sampling loop",)),
    *(Function(GenerationMixin, name) for name in (step_inputs.PREPARE, step_inputs.UPDATE)),
    *(Function(each, "update") for each in (Cache, DynamicLayer, DynamicSlidingWindowLayer)),
    Function(nn.Linear, "forward"),
    Function(nn.functional, "linear"),
)
_KNOWN_INPUTS = {
    *CACHE_NAMES,
    "attention_mask",
    "inputs_embeds",
    "logits_to_keep",
    "position_ids",
    "tokenizer",
    "use_cache",
}
# Its hooks do nothing unless a call asks for hidden states or attention weights.
_OUTPUT_RECORDER = "transformers.utils.output_capturing"


def of_model(model: Any) -> str | None:
    body = model.body()
    first = next(body.stack.parameters())
    if first.device.type not in DEVICE_TYPES:
        return f"the model is on {first.device.type}, not on CUDA"
    if model in capture_failures:
        return capture_failures[model]
    if not _GUARD.holds() and (objection := _GUARD.check()):
        return objection
    if model.stock._sample is not GenerationMixin._sample:
        return "something else has replaced _sample"
    if obstacle := step_inputs.obstacle_of_model(model):
        return obstacle
    if global_hooks._global_forward_hooks or global_hooks._global_forward_pre_hooks:
        return "there is a global module hook"
    for name, module in model.named_modules(memo=body.towers()):
        if obstacle := _of_module(module, first):
            return f"of {name or 'the model'}: {obstacle}"
    return None


def of_request(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> str | None:
    """It takes the arguments of `_sample`."""
    inputs = {name: value for name, value in model_kwargs.items() if value is not None}
    body = model.body()
    known = _KNOWN_INPUTS | body.prompt_inputs() | step_inputs.prompt_inputs(model)
    if unknown := inputs.keys() - known:
        return f"the call passes {', '.join(sorted(unknown))}"
    if generation_config.output_attentions or generation_config.output_hidden_states:
        return "the call asks for attention weights or hidden states"
    if synced_gpus or generation_config.is_assistant:
        return "the model keeps step with another"
    device = next(body.stack.parameters()).device
    if input_ids.device != device or not len(input_ids):
        return "the input is empty, or not on the model's device"
    if len(input_ids) > MOST_VECTORS and any(
        isinstance(layer.mlp, SparseBlock) for layer in body.stack.layers
    ):
        return f"grouped matmuls serve the experts better for more than {MOST_VECTORS} sequences"
    if torch.is_autocast_enabled(device.type):
        return "autocast is on"
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return "a compiler or a dispatch mode is watching"
    limits = [each.max_length for each in stopping_criteria if type(each) is MaxLengthCriteria]
    if not limits or min(limits) <= input_ids.shape[1] + 1:
        return "the call asks for one token, or sets no limit"
    cache: Any = next((inputs[name] for name in CACHE_NAMES if name in inputs), None)
    if not inputs.get("use_cache") or not _is_plain_cache(cache, body.layer_windows()):
        return "the cache is not a plain DynamicCache of this model"
    past, chunk = cache.get_seq_length(), generation_config.prefill_chunk_size
    ranks = (2, 3) if body.variant.has_axes else (2,)
    if not _lines_up(input_ids, inputs, ranks, past, chunk):
        return "the mask or the positions do not line up with the prompt"
    if step_inputs.drops_cache(model, past, input_ids.shape[1], min(limits), chunk is not None):
        return "the text may cross the trained length, where this model drops its cache"
    return None


def _of_module(module: nn.Module, first: Tensor) -> str | None:
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        if getattr(hook, "__module__", None) != _OUTPUT_RECORDER:
            return "it has a hook"
    if "forward" in module.__dict__:
        return "something has wrapped its forward, as offloading does"
    for tensor in (*module._parameters.values(), *module._buffers.values()):
        if tensor is not None and (tensor.device != first.device or hasattr(tensor, "placements")):
            return f"its tensors are not all on {first.device} alone"
    if isinstance(module, nn.modules.dropout._DropoutNd) and module.training and module.p:
        return "it is dropout in training mode"
    if isinstance(module, Norm):
        weight = module.as_prologue().weight
        if (weight is not None and weight.dtype != first.dtype) or first.dtype not in DECODE_DTYPES:
            return "it does not share float16, bfloat16 or float32 with the embedding"
    if isinstance(module, SparseBlock):
        for weight in module.stepped_weights():
            if type(weight) is not nn.Parameter or weight.dtype != first.dtype:
                return "its experts or its router are quantised, or of another dtype"
    return module.decoding_obstacle() if isinstance(module, Patched) else None


def _is_plain_cache(cache: Any, windows: list[tuple[str, int | None]]) -> bool:
    if type(cache) is not DynamicCache or cache.offloading or "update" in vars(cache):
        return False
    return len(cache.layers) in (0, len(windows)) and all(
        type(layer) is DynamicLayer
        or (
            type(layer) is DynamicSlidingWindowLayer
            and layer.sliding_window == window
            and window != 1  # Such a layer keeps every token.
            and not layer.record_past
        )
        for layer, (_, window) in zip(cache.layers, windows, strict=False)
    )


def _lines_up(
    input_ids: Tensor,
    inputs: dict[str, Any],
    position_ranks: tuple[int, ...],
    past: int,
    chunk: int | None,
) -> bool:
    """Whether the mask will have one column for each token in the cache after the prefill."""
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    for each, ranks in [(positions, position_ranks)] + [(mask, (2,))] * (mask is not None):
        if (
            not isinstance(each, Tensor)
            or each.dim() not in ranks
            or each.device != input_ids.device
        ):
            return False
    given = inputs.get("inputs_embeds", input_ids).shape[1]
    if mask is None:
        return True
    if past and chunk is not None:
        return False
    if mask.shape[1] == given:  # The prompt repeats what the cache holds.
        return bool(past < given)
    return "inputs_embeds" not in inputs and bool(mask.shape[1] == past + given)
