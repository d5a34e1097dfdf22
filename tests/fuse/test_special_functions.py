"""The special functions, over their whole domains and at their poles."""

import math

import pytest
import torch
from torch import special
from torch.testing import assert_close

from singe_ops import fuse
from tests.support import values
from tests.support.backends import on

UNARY = (torch.erfc, special.ndtr, torch.erfinv, special.gammaln, special.psi, torch.signbit)

each_float = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def assert_near(actual, expected):
    """Next to a root, the error is that of terms of size 1."""
    tolerance = 20 * torch.finfo(actual.dtype).eps if actual.is_floating_point() else 0
    expected = expected.to(actual.dtype)
    assert_close(actual.cpu(), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@on("emulator", "cuda")
@each_float
def test_functions_of_one_argument(dtype, device):
    sizes = torch.logspace(-30, 30, 200, dtype=dtype)
    near = torch.arange(-800, 800, dtype=dtype) / 64
    x = torch.cat([values.special(dtype), sizes, -sizes, near, -near[-9:] * 1001])
    results = fuse(lambda x: [function(x) for function in UNARY])(x.to(device))
    for function, actual in zip(UNARY, results, strict=True):
        assert_near(actual, function(x.double()))


@on("emulator", "cuda")
@each_float
def test_zeta(dtype, device):
    s = torch.tensor([math.nan, -2, 0.5, 1, 1.0625, 1.5, 2, 3, 4, 11, 30.5], dtype=dtype)[:, None]
    q = torch.tensor(
        [math.nan, -70.25, -2, -0.75, -1e-3, 0, 1e-3, 0.5, 1, 9.5, 40, 1e6], dtype=dtype
    )
    actual = fuse(special.zeta)(s.to(device), q.to(device))
    assert_near(actual, special.zeta(s.double(), q.double()))


def test_erfc_keeps_its_digits_in_the_tail(device):
    x = torch.tensor([3.0, 6, 9])
    assert_close(fuse(torch.erfc)(x.to(device)).cpu(), x.double().erfc().float(), rtol=1e-6, atol=0)


def test_lgamma_has_derivatives_of_any_order(device):
    x = torch.tensor([-20.25, -0.7, 0.01, 1.5, 300], dtype=torch.float64, device=device)
    y = fuse(torch.lgamma)(x.requires_grad_())
    for order in range(3):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        assert_close(y.cpu(), torch.polygamma(order, x.cpu()))


def test_zeta_has_no_derivative_by_its_exponent():
    s = torch.tensor([2.0], requires_grad=True)
    with pytest.raises(NotImplementedError, match="no derivative by its exponent"):
        fuse(special.zeta)(s, torch.ones(1)).backward()
