"""`patch` and `unpatch`."""

import re
from typing import Any

from torch import nn

from singe_ops._transformers.known_code import UnrecognisedError
from singe_ops._transformers.loss import patch_losses, unpatch_losses
from singe_ops._transformers.replacement import Patched, Replacement, replace, restore
from singe_ops._transformers.report import PatchReport

# Modules that a user may expect to be replaced, by class name or by their place in the model.
# The report would drown in the others: projections, embeddings and containers.
_CANDIDATE = re.compile(
    r"(norm|mlp|attention|self_attn|decoderlayer|rotaryembedding|rotary_emb)$", re.IGNORECASE
)


def patch(model: nn.Module, *, graphs: bool = True, keep_logits: bool = True) -> PatchReport:
    """Makes a built transformers model run singe's kernels, and reports what changed.

    It covers the norms, rotary embedding, gated MLP, and sdpa and eager attention of Llama,
    Mistral, Qwen2, Qwen3 and Gemma 3. Only this instance changes, and patching it again is
    harmless. A module whose code is not what the patch expects, now or later, runs that code.

    On CUDA, greedy and sampled `generate` then replay one graph for each token, unless `graphs` is
    False. A language model's loss is `cross_entropy`. If `keep_logits` is False, a training step
    with labels uses `linear_cross_entropy` instead, and its `logits` are None.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"singe_ops.patch: expected a torch.nn.Module, but got {type(model)}")
    unpatch_losses(model)  # They go on last, around all else.
    report = PatchReport(replaced={}, left={}, generate={}, loss={})
    for name, module in model.named_modules():
        if not isinstance(module, Replacement) and _is_candidate(name, module):
            try:
                replace(module, _replacement_for(type(module)))
            except UnrecognisedError as error:
                report.left[name] = str(error)
        if isinstance(module, Replacement):
            report.replaced[name] = module.summary
            if caveat := module.caveat():
                report.left[name] = caveat
    for name, module in model.named_modules():
        if hasattr(type(module), "_sample") and hasattr(type(module), "generate"):
            obstacle = _patch_generate(module, graphs)
            report.generate[name] = (
                f"transformers' own loop, because {obstacle}"
                if obstacle
                else "one CUDA graph for each token"
            )
    report.loss.update(patch_losses(model, keep_logits))
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. It does nothing to a model that is not patched."""
    unpatch_losses(model)
    patched = {name: m for name, m in model.named_modules() if isinstance(m, Patched)}
    for name, module in patched.items():
        if module.stock not in type(module).__bases__:
            raise RuntimeError(
                f"singe_ops.unpatch: {name or 'the model'} became a {type(module).__name__} after "
                "it was patched. Undo that first."
            )
        if isinstance(module, Replacement) and not module.has_patched_forward():
            raise RuntimeError(
                f"singe_ops.unpatch: the patched class of {name} was given another forward, which "
                "would be lost. Undo that first."
            )
    for module in patched.values():
        restore(module)


def _patch_generate(model: Any, graphs: bool) -> str | None:
    """Returns what keeps the model from CUDA graphs at present, if anything."""
    if not graphs:
        if isinstance(model, Patched) and model.stock in type(model).__bases__:
            restore(model)
        return "graphs is False"
    if not isinstance(model, Patched):
        try:
            replace(model, _replacement_for(type(model)))
        except UnrecognisedError as error:
            return str(error)
    obstacle: str | None = model.graph_obstacle()
    return obstacle


def _is_candidate(name: str, module: nn.Module) -> bool:
    return any(map(_CANDIDATE.search, [name, *(cls.__name__ for cls in type(module).__mro__)]))


def _replacement_for(cls: type) -> type[Patched]:
    if cls.__module__.startswith("transformers."):
        from singe_ops._transformers.families import REPLACEMENTS  # It imports transformers.

        if mixin := REPLACEMENTS.get((cls.__module__, cls.__qualname__)):
            return mixin
    raise UnrecognisedError(f"{cls.__name__} is not a class that the patch knows")
