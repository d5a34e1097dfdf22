"""`patch` and `unpatch`."""

import importlib.util
import re
import warnings
from typing import Any

from torch import nn

from singe_ops._transformers.known_code import UnrecognisedError, require
from singe_ops._transformers.loss import class_with_logits, patch_losses, unpatch_losses
from singe_ops._transformers.norm import Norm
from singe_ops._transformers.replacement import Patched, Replacement, replace, restore
from singe_ops._transformers.report import PatchReport
from singe_ops._transformers.torch_norm import TorchNorm

# Modules that a user may expect to be replaced, by class name or by their place in the model.
# The report would drown in the others: projections, embeddings and containers.
_EXPECTED = re.compile(
    r"(norm|mlp|attention|self_attn|decoderlayer|rotaryembedding|rotary_emb|experts)$",
    re.IGNORECASE,
)


def patch(model: nn.Module, *, graphs: bool = True, keep_logits: bool = True) -> PatchReport:
    """Makes a built model run singe's kernels, and reports what changed.

    It replaces each norm, rotary embedding, gated MLP, attention module, set of experts and decoder
    layer whose code it knows, whatever its class. Only this instance changes, and patching it again
    is harmless. A module whose code is not what the patch expects, now or later, runs that code. It
    warns if nothing was replaced.

    On CUDA, greedy and sampled `generate` then replay one graph for each token, unless `graphs` is
    False. A language model's loss is `cross_entropy`. If `keep_logits` is False, a training step
    with labels uses `linear_cross_entropy` instead, and its `logits` are None.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"singe_ops.patch: expected a torch.nn.Module, but got {type(model)}")
    unpatch_losses(model)  # They go on last, around all else.
    report = PatchReport(replaced={}, left={})
    mixins = {role: mixin for mixin in _mixins() for role in mixin.variants}
    for name, module in model.named_modules():
        if not isinstance(module, Patched):
            try:
                forward: Any = getattr(type(module), "forward", None)  # TorchScript's have none.
                replace(module, mixins[require(forward, *mixins)])
            except UnrecognisedError as error:
                if _is_expected(name, module):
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
    for name in (*report.replaced, *report.left, *report.generate, *report.loss):
        report.classes[name] = type(model.get_submodule(name)).__name__
    if not report.replaced:
        _warn_of_no_change(model, report)
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. It does nothing to a model that is not patched."""
    patched = {name: m for name, m in model.named_modules() if isinstance(m, Patched)}
    for name, module in patched.items():
        if module.stock not in class_with_logits(type(module)).__bases__:
            raise RuntimeError(
                f"singe_ops.unpatch: {name or 'the model'} became a {type(module).__name__} after "
                "it was patched. Undo that first."
            )
        if isinstance(module, Replacement) and not module.has_patched_forward():
            raise RuntimeError(
                f"singe_ops.unpatch: the patched class of {name} was given another forward, which "
                "would be lost. Undo that first."
            )
    unpatch_losses(model)
    for module in patched.values():
        restore(module)


def _mixins() -> tuple[type[Patched], ...]:
    if importlib.util.find_spec("transformers") is None:
        return Norm, TorchNorm
    from singe_ops._transformers.parts import PARTS  # It imports transformers.

    return Norm, TorchNorm, *PARTS


def _patch_generate(model: Any, graphs: bool) -> str | None:
    """Returns what keeps the model from CUDA graphs at present, if anything."""
    from singe_ops._transformers.causal_lm import CausalLM

    if not graphs:
        if isinstance(model, Patched) and model.stock in type(model).__bases__:
            restore(model)
        return "graphs is False"
    try:
        if isinstance(model, CausalLM):
            model.adapt()
        else:
            replace(model, CausalLM)
    except UnrecognisedError as error:
        return str(error)
    obstacle: str | None = model.graph_obstacle()
    return obstacle


def _is_expected(name: str, module: nn.Module) -> bool:
    return any(map(_EXPECTED.search, [name, *(cls.__name__ for cls in type(module).__mro__)]))


def _warn_of_no_change(model: nn.Module, report: PatchReport) -> None:
    reasons = list(dict.fromkeys(report.left.values()))
    reason = "; ".join(reasons[:3]) or "it has no norm, MLP or attention module"
    message = f"singe_ops.patch: nothing was replaced in {type(model).__name__}, because {reason}"
    warnings.warn(message, stacklevel=3)
