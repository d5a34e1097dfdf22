"""The losses of `torch.nn.functional` over classes, which lie along dim 1, or 0 if it is alone."""

import torch
from torch import Tensor

from singe_ops._fuse.composites.losses import weighted
from singe_ops._fuse.composites.movement import positions
from singe_ops._fuse.composites.norms import log_softmax
from singe_ops._fuse.composites.table import Losses, loss
from singe_ops._fuse.errors import require
from singe_ops._fuse.shapes import are_equal

# A target that is masked with a huge negative number must not absorb the other logits.
_LOWEST_SHIFT = -256
_MOST_INT32 = 2**31 - 1


def _class_dim(input: Tensor, weight: Tensor | None) -> int:
    require(input.ndim > 0, "an input with a dim of classes", ValueError)
    dim = min(input.ndim - 1, 1)
    fits = weight is None or are_equal(weight.shape, [input.shape[dim]])
    require(fits, "one weight for each class")
    return dim


def _classes(input: Tensor, target: Tensor, dim: int) -> Tensor:
    """The target, as one int64 for each row of classes."""
    require(target.dtype in (torch.int64, torch.uint8), "a target of int64 or uint8")
    target = target.squeeze(0) if input.ndim == target.ndim == 1 else target
    others = [*input.shape[:dim], *input.shape[dim + 1 :]]
    require(are_equal(target.shape, others), "one target for each row of classes", ValueError)
    return target.long()


def _along(weight: Tensor | None, input: Tensor, dim: int) -> Tensor | None:
    return (
        None
        if weight is None
        else weight[(None,) * dim + (...,) + (None,) * (input.ndim - dim - 1)]
    )


class _Targets:
    def __init__(
        self, input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
    ) -> None:
        self.dim = _class_dim(input, weight)
        classes = _classes(input, target, self.dim)
        self._counts = classes != ignore_index
        self.index = torch.where(self._counts, classes, 0)
        if input.shape[self.dim] <= _MOST_INT32:  # beside int64, a thread would move fewer logits
            self.index = self.index.clamp(-1, _MOST_INT32).int()
        self.index = self.index.unsqueeze(self.dim)
        self.scores = input.gather(self.dim, self.index)
        self.weight = None if weight is None else weight[self.index]

    def losses(self, each: Tensor) -> Losses:
        """Those that are ignored are left out, of the mean's divisor too."""
        weight = 1 if self.weight is None else self.weight.squeeze(self.dim)
        counted = (torch.where(self._counts, x, 0) for x in (each.squeeze(self.dim), weight))
        return Losses(*counted)


@loss(promoted=1)
def nll_loss(
    input: Tensor, target: Tensor, *, weight: Tensor | None = None, ignore_index: int = -100
) -> Losses:
    targets = _Targets(input, target, weight, ignore_index)
    return targets.losses(weighted(-targets.scores, targets.weight))


@loss(promoted=1)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor | Losses:
    require(0 <= label_smoothing <= 1, "label_smoothing from 0 to 1")
    dim = _class_dim(input, weight)
    weights = _along(weight, input, dim)
    if target.is_floating_point():
        require(are_equal(input.shape, target.shape), "a probability for each logit")
        require(ignore_index < 0, "no ignore_index with probabilities")
        if label_smoothing:
            target = target * (1 - label_smoothing) + label_smoothing / input.shape[dim]
        return -weighted(log_softmax(input, dim) * target, weights).sum(dim)

    targets = _Targets(input, target, weight, ignore_index)
    # The target's logit keeps a small loss's digits as the maximum would, and takes no pass.
    shift = targets.scores.detach().clamp_min(_LOWEST_SHIFT)
    log_total = (input - shift).logsumexp(dim, keepdim=True)
    each = weighted(log_total - (targets.scores - shift), targets.weight)
    if label_smoothing:
        spread = weighted(input - shift, weights).mean(dim, keepdim=True)
        uniform = weighted(log_total, None if weight is None else weight.mean()) - spread
        each = each * (1 - label_smoothing) + uniform * label_smoothing
    return targets.losses(each)


@loss(promoted=1)
def multi_margin_loss(
    input: Tensor, target: Tensor, *, p: int = 1, margin: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    require(p in (1, 2), "p to be 1 or 2", ValueError)
    require(input.ndim <= 2, "an input of at most 2 dims")
    rows = input.reshape(1, -1) if input.ndim < 2 else input
    index = _classes(rows, target.reshape(-1), _class_dim(rows, weight)).unsqueeze(1)
    gaps = (margin - rows.gather(1, index) + rows).relu()
    terms = (gaps if p == 1 else gaps.square()).masked_fill(positions(rows, 1) == index, 0)
    each = weighted(terms.mean(1), None if weight is None else weight[index[:, 0]])
    return each if target.ndim else each.squeeze(0)
