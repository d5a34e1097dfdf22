"""The forms of `apply_rotary_pos_emb`, each as one call of `rope`."""

from typing import Any, NamedTuple

from torch import Tensor

from singe_ops._ops.attention import rope, rope_like
from singe_ops._transformers.guard import Function
from singe_ops._transformers.known_code import require

_NAME = "apply_rotary_pos_emb"


class Rope(NamedTuple):
    helper: str = "rotate_half"
    helper_role: str = "rotate half"
    is_partial: bool = False
    """Channels past the end of the tables pass through."""
    is_interleaved: bool = False
    """Neighbours turn together, by the entries in the first half of the tables."""
    has_pair_tables: bool = False
    keeps_dtype: bool = False
    """The results are not promoted with the tables."""


_VARIANTS = {
    "rope": Rope(),
    "glm rope": Rope(helper_role="rotate neighbours", is_partial=True, is_interleaved=True),
    "gpt-oss rope": Rope("_apply_rotary_emb", "turn halves", has_pair_tables=True),
    "olmo rope": Rope(keeps_dtype=True),
    "partial rope": Rope(is_partial=True),
}


def rope_of(modeling: Any) -> tuple[Rope, list[Function]]:
    """The form that a Python module has, and the functions that make it up."""
    role = require(getattr(modeling, _NAME), *_VARIANTS)
    form = _VARIANTS[role]
    helper = Function(modeling, form.helper, (form.helper_role,))
    return form, [Function(modeling, _NAME, (role,)), helper]


def turn(
    form: Rope, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, keeps_order: bool
) -> tuple[Tensor, Tensor] | None:
    """None for tables that `rope` would read otherwise than the stock code does."""
    width, size = cos.shape[-1], q.shape[-1]
    turned = 2 * width if form.has_pair_tables else width
    fits = turned == size or (form.is_partial and turned < size and turned % 2 == 0)
    if not fits or cos.shape[1:-1] != q.shape[2:-1]:
        return None
    op, dtypes = rope_like if keeps_order else rope, (q.dtype, k.dtype)
    if form.is_interleaved:
        q, k = op(q, k, cos[..., : width // 2], sin[..., : width // 2], True, rotary_dim=turned)
    elif width == size:
        q, k = op(q, k, cos, sin)
    else:
        q, k = op(q, k, cos, sin, rotary_dim=turned)
    return (q.to(dtypes[0]), k.to(dtypes[1])) if form.keeps_dtype else (q, k)
