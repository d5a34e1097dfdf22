"""Compares singe's result with torch's, so that no wrong kernel is ever timed."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.harness.case import Accuracy, Args, Case, Function, map_tensors, tensors_in

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}

# In epsilons. The first allows for a long sum in any order, and the second for a short formula
# whose intermediates are rounded to the result's dtype. The tests hold ops to far tighter bounds.
_ACCUMULATION_ERROR = 2048
_INTERMEDIATE_ERROR = 4


class WrongResultError(Exception):
    """singe's result is not torch's."""


def check(contender: str, function: Function, case: Case, device: str = "cuda") -> None:
    """Runs `function` on random inputs, and raises `WrongResultError` unless torch agrees."""
    op = case.op
    seed = seed_of(case)
    # Ahead of the reference, whose freed memory would pass for an output left unwritten.
    results = tensors_in(function(*case.random_args(device, seed)))
    found, expected = _signature(results), _signature(case.outputs)
    if found != expected:
        raise WrongResultError(f"expected {expected}, but {contender} gave {found}")

    # A second copy of the inputs, since an in-place op has changed the first.
    args = case.random_args(device, seed)
    if op.accuracy is not Accuracy.BIT_EXACT:
        args = widened(args)
    references = tensors_in(op.eager(*args))

    for index, (result, reference) in enumerate(zip(results, references, strict=True)):
        if op.accuracy is Accuracy.BIT_EXACT or not result.is_floating_point():
            agrees, unit = _bytes(result) == _bytes(reference), "bytes"
        else:
            agrees, unit = _is_close(result, reference, op.accuracy), "values"
        if not agrees.all():
            wrong = agrees.numel() - int(agrees.count_nonzero())
            raise WrongResultError(
                f"output {index} of {contender}: {wrong} of {agrees.numel()} {unit} differ"
            )


def check_relative_errors(
    results: Sequence[Tensor], references: Sequence[Tensor], limit: float
) -> float:
    """The largest norm of a difference over its reference's. For the results of many steps."""
    found, expected = _signature(results), _signature(references)
    if found != expected:
        raise WrongResultError(f"expected {expected}, got {found}")
    errors = list(map(_relative_error, results, references))
    if not all(error <= limit for error in errors):
        figures = ", ".join(f"{error:.2g}" for error in errors)
        raise WrongResultError(f"the relative errors are {figures}, and the limit is {limit:.2g}")
    return max(errors)


def seed_of(case: Case) -> int:
    """Values that no other case uses, so that recycled memory does not hold the right answer."""
    return zlib.crc32(str(case).encode())


def widened(args: Args) -> Args:
    """The same values in more precise dtypes, for a reference."""
    wide: Args = map_tensors(lambda x: x.to(_WIDER.get(x.dtype, x.dtype)), args)
    return wide


def tolerance(dtype: torch.dtype, accuracy: Accuracy) -> float:
    """The relative error that a right result may have."""
    return torch.finfo(dtype).eps + _noise(dtype, accuracy)


def _accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.itemsize < 4 else dtype


def _noise(dtype: torch.dtype, accuracy: Accuracy) -> float:
    noise = _ACCUMULATION_ERROR * torch.finfo(_accumulator(dtype)).eps
    if accuracy is Accuracy.ROUNDED_EACH_STEP:
        noise += _INTERMEDIATE_ERROR * torch.finfo(dtype).eps
    return noise


def _relative_error(result: Tensor, reference: Tensor) -> float:
    return float((result.float() - reference.float()).norm() / reference.float().norm())


def _signature(tensors: Sequence[Tensor]) -> list[tuple[torch.dtype, list[int]]]:
    return [(tensor.dtype, list(tensor.shape)) for tensor in tensors]


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def _is_close(result: Tensor, reference: Tensor, accuracy: Accuracy) -> Tensor:
    stored = torch.finfo(result.dtype)
    accumulator = _accumulator(result.dtype)
    # Rounded as the result is, so that both overflow at the same point.
    rounded = reference.to(result.dtype).to(accumulator)
    # Where terms cancel, the error follows their size and not the result's.
    typical = float(rounded.abs().nan_to_num_(nan=0.0, posinf=0.0).mean())
    subnormal_step = stored.smallest_normal * stored.eps
    return torch.isclose(
        result.to(accumulator),
        rounded,
        rtol=tolerance(result.dtype, accuracy),
        atol=_noise(result.dtype, accuracy) * typical + subnormal_step,
        equal_nan=True,
    )
