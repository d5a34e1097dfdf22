"""torch's losses as references, and the errors of a loss and its gradients."""

import torch
import torch.nn.functional as F

IGNORED = -100


def eager_loss(logits, target, weight=None, *, softcap=None, **options):
    """As a model computes it: of logits that are widened to at least float32."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    weight = None if weight is None else weight.to(logits.dtype)
    return F.cross_entropy(logits, target, weight, **options)


def eager_head(x, linear_weight, target, *, linear_bias=None, **options):
    logits = F.linear(x, linear_weight, linear_bias).reshape(-1, len(linear_weight))
    loss = eager_loss(logits, target.flatten(), **options)
    return loss.view(target.shape) if loss.dim() else loss


def targets(shape, classes, device="cpu"):
    """About a quarter of them are ignored."""
    target = torch.randint(classes, shape, device=device)
    return target.masked_fill(torch.rand(shape, device=device) < 0.25, IGNORED)


def loss_and_gradients(function, tensors, upstream=None):
    leaves = [x.detach().requires_grad_() for x in tensors]
    loss = function(*leaves)
    upstream = torch.ones_like(loss) if upstream is None else upstream.to(loss.dtype)
    return [loss.detach(), *torch.autograd.grad(loss, leaves, upstream)]


def assert_as_accurate(function, eager, tensors, upstream=None, usual_loss_error=0.0):
    """Against float64, the loss and each gradient are at most 1.5 times as far off as eager's."""
    exact = loss_and_gradients(eager, [x.double() for x in tensors], upstream)
    ours, theirs = (loss_and_gradients(each, tensors, upstream) for each in (function, eager))
    for index, (actual, peer, expected) in enumerate(zip(ours, theirs, exact, strict=True)):
        assert (actual.dtype, actual.shape) == (peer.dtype, peer.shape)
        # Eager may be exact by luck, so two roundings of float32 are allowed in any case.
        rounding = 2 * torch.finfo(torch.float32).eps * expected.norm()
        peer_error = max((peer - expected).norm(), usual_loss_error if index == 0 else 0)
        error, allowed = (actual - expected).norm(), 1.5 * peer_error + rounding
        assert error <= allowed, f"result {index} is off by {error:.3g}, and not {allowed:.3g}"
