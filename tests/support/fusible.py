"""Functions to fuse, and the names of torch's that can be."""

import collections
import math
import unittest.mock

import torch

from singe_ops._fuse import traces

Pair = collections.namedtuple("Pair", "low high")


def counting_traces():
    """A context manager whose `call_count` is the number of traces made under it."""
    return unittest.mock.patch.object(traces, "trace_call", wraps=traces.trace_call)


def chain(a, b, c):
    return torch.where(a > 0, a * b + c, (a - c) ** 2).clamp(-3, 3)


def rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def adam_(param, grad, m, v, *, lr, betas, step, eps=1e-8):
    beta1, beta2 = betas
    m.lerp_(grad, 1 - beta1)
    v.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    denominator = (v.sqrt() / math.sqrt(1 - beta2**step)).add_(eps)
    param.addcdiv_(m, denominator, value=-lr / (1 - beta1**step))


UNARY = """neg negative abs absolute sign square reciprocal sqrt rsqrt exp expm1 log log1p sin cos
    tanh erf sigmoid relu floor ceil trunc fix round isnan isinf isfinite logical_not clone positive
    """


BINARY = """add sub subtract mul multiply div divide true_divide floor_divide pow hypot atan2
    arctan2 logaddexp xlogy maximum minimum max min fmod remainder eq ne not_equal lt less le
    less_equal gt greater ge greater_equal logical_and logical_or logical_xor"""
