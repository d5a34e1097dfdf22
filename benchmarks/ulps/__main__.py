"""Measures each float op's largest error in ulps against float64, beside torch's.

python -m benchmarks.ulps [--json PATH] [--device cpu]
"""

import argparse
import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import singe_ops
from benchmarks.harness import output

Function = Callable[..., Tensor]

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
RANDOM_INPUTS = 1 << 20
# Errors are compared as they are printed.
DECIMALS = 2


@dataclasses.dataclass(frozen=True)
class Op:
    name: str
    arity: int
    theirs: Function
    ours: Function | None = None  # if singe has no such op, it is `theirs` through `fuse`
    exact: Function | None = None  # if `theirs` is not accurate enough even in float64


@dataclasses.dataclass(frozen=True)
class Errors:
    op: str
    dtype: str
    singe: float
    torch: float

    @property
    def is_worse(self) -> bool:
        return round(self.singe, DECIMALS) > round(self.torch, DECIMALS)


def gelu(x: Tensor) -> Tensor:
    return x * torch.erfc(-x / math.sqrt(2)) / 2


def gelu_tanh(x: Tensor) -> Tensor:
    return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def division(mode: str) -> Op:
    return Op(
        f"div {mode}",
        2,
        lambda a, b: torch.div(a, b, rounding_mode=mode),
        lambda a, b: torch.ops.singe.div(a, b, rounding_mode=mode),
    )


UNARY = ("square", "reciprocal", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p")
UNARY_BOUNDED = ("sin", "cos", "tanh", "erf", "sigmoid")
BINARY = ("add", "sub", "mul", "div", "fmod", "remainder")
BINARY_TRANSCENDENTAL = ("pow", "hypot", "atan2", "logaddexp", "xlogy")

# Ops that never round, such as `maximum` and `floor`, are left out.
OPS = (
    *(
        Op(name, 2, getattr(torch, name), getattr(singe_ops, name))
        for name in BINARY + BINARY_TRANSCENDENTAL
    ),
    division("trunc"),
    division("floor"),
    Op("squared_difference", 2, lambda a, b: (a - b) ** 2, singe_ops.squared_difference),
    Op("fma", 3, lambda a, b, c: torch.addcmul(c, a, b), singe_ops.fma),
    Op("lerp", 3, torch.lerp, singe_ops.lerp),
    *(Op(name, 1, getattr(torch, name)) for name in UNARY + UNARY_BOUNDED),
    Op("silu", 1, F.silu),
    Op("gelu", 1, F.gelu, exact=gelu),
    Op("gelu tanh", 1, lambda x: F.gelu(x, approximate="tanh"), exact=gelu_tanh),
)


def operand(dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Half are of ordinary size, and half are any bits, which spreads them over every binade."""
    shape, device = (RANDOM_INPUTS // 2,), generator.device
    ordinary = torch.randn(shape, generator=generator, device=device) * 3
    raw = torch.randint(256, (shape[0] * dtype.itemsize,), generator=generator, device=device)
    return torch.cat([ordinary.to(dtype), raw.to(torch.uint8).view(dtype).nan_to_num(0, 1, -1)])


def largest_error(result: Tensor, exact: Tensor) -> float:
    """In units of the last place of the exact value. A wrong NaN or infinity is infinitely far."""
    info = torch.finfo(result.dtype)
    rounded = exact.to(result.dtype)
    binade = exact.abs().clamp(info.tiny, info.max).log2().floor()
    errors = (result.double() - exact).abs() / (torch.exp2(binade) * info.eps)
    errors[~rounded.isfinite() & ((result == rounded) | (result.isnan() & exact.isnan()))] = 0
    return float(errors.nan_to_num(math.inf, math.inf).max())


def fused(function: Function) -> Function:
    return singe_ops.fuse(lambda x: function(x))


def measure(device: torch.device) -> Iterator[Errors]:
    generator = torch.Generator(device).manual_seed(0)
    operands = {dtype: [operand(dtype, generator) for _ in range(3)] for dtype in DTYPES}
    for op in OPS:
        ours = op.ours or fused(op.theirs)
        for dtype in DTYPES:
            inputs = operands[dtype][: op.arity]
            if op.arity == 3:  # or else `b - a` overflows on the way, in singe and torch alike
                inputs = [x / 2 for x in inputs]
            exact = (op.exact or op.theirs)(*(x.double() for x in inputs))
            errors = (largest_error(function(*inputs), exact) for function in (ours, op.theirs))
            yield Errors(op.name, str(dtype).removeprefix("torch."), *errors)


def markdown(results: list[Errors]) -> str:
    def number(error: float) -> str:
        return f"{error:.{DECIMALS}f}" if error < 1000 else f"{error:.1e}"

    def cell(errors: Errors) -> str:
        text = f"{number(errors.singe)} ({number(errors.torch)})"
        return f"**{text}**" if errors.is_worse else text

    dtypes = list(dict.fromkeys(errors.dtype for errors in results))
    rows = [["op", *(f"{dtype} (torch)" for dtype in dtypes)], ["---"] * (1 + len(dtypes))]
    for op in dict.fromkeys(errors.op for errors in results):
        rows.append([f"`{op}`", *(cell(errors) for errors in results if errors.op == op)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def device_named(name: str) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"expected cpu, cuda or cuda:N, got {name!r}") from None


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ulps", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the errors here")
    parser.add_argument("--device", type=device_named, default="cuda", help="default: cuda")
    options = parser.parse_args(argv)
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; --device cpu measures the portable path")

    results = list(measure(options.device))
    print(markdown(results))
    if options.json:
        # JSON has no infinity.
        rows = [dataclasses.asdict(errors).items() for errors in results]
        finite = [{key: None if value == math.inf else value for key, value in row} for row in rows]
        output.write_json(options.json, finite)
    if worse := [f"{errors.op} of {errors.dtype}" for errors in results if errors.is_worse]:
        sys.exit(f"less accurate than torch: {', '.join(worse)}")


if __name__ == "__main__":
    main()
