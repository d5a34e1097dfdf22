"""A mixture of experts in a decoding step. Routing stays on the device, inside the graph.

The step lists the experts that any token chose. Each is read once, for all tokens, and a token's
weight is zero for those that it did not choose.
"""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from singe_ops._fuse import fuse
from singe_ops._ops import matvec
from singe_ops._transformers.experts import Experts
from singe_ops._transformers.guard import role_of_class
from singe_ops._transformers.known_code import UnrecognisedError
from singe_ops._transformers.mlp import GatedMLP
from singe_ops._transformers.projection import project
from singe_ops._transformers.replacement import Kinds, Patched

# Each keeps the top logits. Qwen's may take its softmax over all logits, and gpt-oss's has a bias.
_MIXTRAL, _QWEN, _GPT_OSS = "mixtral router", "qwen router", "gpt-oss router"


class _Variant(NamedTuple):
    router: str = "gate"
    has_shared_expert: bool = False
    jitters: bool = False


class SparseBlock(Patched):
    """Its `forward` stays as it is."""

    variants: ClassVar[dict[str, _Variant]] = {
        "mixtral block": _Variant(jitters=True),
        "gpt-oss block": _Variant(router="router"),
        "qwen2 block": _Variant(has_shared_expert=True),
        "qwen3 block": _Variant(),
    }
    variant: ClassVar[_Variant]

    jitter_noise: float

    @classmethod
    def called_children(cls) -> list[str]:
        shared = ["shared_expert", "shared_expert_gate"] if cls.variant.has_shared_expert else []
        return [cls.variant.router, "experts", *shared]

    def decoded_children(self) -> Kinds:
        shared = {"shared_expert": GatedMLP} if self.variant.has_shared_expert else {}
        return {"experts": Experts, **shared}

    def decoding_obstacle(self) -> str | None:
        if self.variant.jitters and self.training and self.jitter_noise > 0:
            return "it adds noise to its input"
        router, experts = self._modules[self.variant.router], self._modules["experts"]
        try:
            role_of_class(type(router), _MIXTRAL, _QWEN, _GPT_OSS)
        except UnrecognisedError as error:
            return str(error)
        if obstacle := super().decoding_obstacle():
            return obstacle
        if not len(router.weight) == len(experts.down_proj) == experts.num_experts:
            return "its router chooses among other experts than it has"
        return None

    def stepped_weights(self) -> list[Tensor]:
        """Those that a step hands straight to its kernels."""
        children = self._modules[self.variant.router], self._modules["experts"]
        return [weight for child in children for weight in child.parameters()]

    def decode_step(self, x: Tensor, norm: Any, residual: Tensor | None = None) -> Tensor:
        """`residual + self(norm(x))`, for `x` of `[B, hidden]`."""
        children = self._modules
        experts, weights = _route(children[self.variant.router], x, norm)
        products = children["experts"].decode_step(x, norm, experts)
        shared = None
        if self.variant.has_shared_expert:
            (logit,) = project(x, children["shared_expert_gate"], norm=norm)
            shared = children["shared_expert"].decode_step(x, norm), logit
        return _combine(products, weights, shared, residual, x.dtype)


def _route(router: Any, x: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    """The chosen experts, `[G]`, where -1 fills the list, and each token's weights, `[G, B]`."""
    role = role_of_class(type(router), _MIXTRAL, _QWEN, _GPT_OSS)
    prologue = None if norm is None else norm.as_prologue()
    bias = router.bias if role == _GPT_OSS else None
    logits = matvec.project(x, [router.weight], [bias], norm=prologue, dtype=torch.float32)
    batch, count = logits.shape
    ranks = _ranks(logits)
    best = order = ranks[0]
    if batch > 1:
        best = ranks.amin(0)
        order = _ranks(-best)
    in_softmax = count if role == _QWEN and not router.norm_topk_prob else router.top_k
    entries = min(count, batch * router.top_k)
    experts, weights = _choose(logits, ranks, best, order, entries, router.top_k, in_softmax)
    return experts[:, 0], weights


@fuse
def _ranks(scores: Tensor) -> Tensor:
    """Where a stable sort from the highest down would put each. `topk` is several times slower."""
    index = torch.arange(scores.shape[-1], device=scores.device)
    if scores.is_floating_point():  # NaNs would all rank first, and crowd out other rows' experts.
        scores = torch.where(scores.isnan(), torch.inf, scores)
    own, other = scores[..., :, None], scores[..., None, :]
    return ((other > own) | ((other == own) & (index < index[:, None]))).sum(-1)


@fuse
def _choose(
    logits: Tensor,
    ranks: Tensor,
    best: Tensor,
    order: Tensor,
    entries: int,
    top_k: int,
    in_softmax: int,
) -> tuple[Tensor, Tensor]:
    """`best` is each expert's best rank in any row, and `order` its place in the list."""
    index = torch.arange(logits.shape[-1], device=logits.device)
    is_entry = order == torch.arange(entries, device=logits.device)[:, None, None]
    odds = (logits - logits.amax(-1, keepdim=True)).exp()
    chosen = torch.where(is_entry & (ranks < top_k), odds, 0).sum(-1)
    experts = torch.where(is_entry & (best < top_k), index, -1).amax(-1)
    return experts, chosen / torch.where(ranks < in_softmax, odds, 0).sum(-1)


@fuse
def _combine(
    products: Tensor,
    weights: Tensor,
    shared: tuple[Tensor, Tensor] | None,
    residual: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    weights = weights[..., None]
    terms = torch.where(weights != 0, products * weights, 0)  # Some are never written.
    # The others join the first term, since a step after the sum would take another launch.
    is_first = torch.arange(products.shape[0], device=products.device)[:, None, None] == 0
    if shared is not None:
        terms = terms + torch.where(is_first, shared[0] * shared[1].sigmoid(), 0)
    if residual is not None:
        terms = terms + torch.where(is_first, residual, 0)
    return terms.sum(0).to(dtype)
