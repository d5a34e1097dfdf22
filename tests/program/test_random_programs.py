"""Random programs with reductions anywhere, beside the same steps in torch."""

import random

import pytest
import torch
from torch.testing import assert_close

import singe_ops
from tests.support.backends import backend_param

fused = torch.ops.singe.fused.default

ELEMENTWISE = {
    "tanh": torch.tanh,
    "sin": torch.sin,
    "detach": torch.detach,
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "expand": lambda a, b: a.expand(torch.broadcast_shapes(a.shape, b.shape)),
}
ARITIES = {name: 1 if name in ("tanh", "sin", "detach") else 2 for name in ELEMENTWISE}
REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "amax": torch.amax,
    "amin": torch.amin,
    "logsumexp": torch.logsumexp,
    "sum_square": lambda x, *args: torch.sum(x * x, *args),
}


def reduced(name, x, dims):
    """A dim that `x` lacks counts as one of size 1."""
    own = [dim for dim in dims if -dim <= x.dim()]
    return REDUCTIONS[name](x, own, True) if own else REDUCTIONS[name](x[None], 0)


class RandomProgram:
    """Inputs may disagree on the size of a dim, and then meet only once that is reduced."""

    def __init__(self, seed):
        draw = random.Random(seed)
        sizes = [draw.choice([(2, 2, 3), (3, 3, 1)]), (5, 5, 2), draw.choice([(6, 6, 4), (64, 64)])]
        self.shapes = [
            [
                draw.choice([1, *choices, choices[0]])
                for choices in sizes[draw.choice([0, 0, 1, 2]) :]
            ]
            for _ in range(draw.randint(1, 3))
        ]
        self.steps = []
        values = [torch.empty(shape, device="meta") for shape in self.shapes]
        while len(self.steps) < 7:
            name = draw.choice([*ELEMENTWISE, "add", "mul", draw.choice([*REDUCTIONS])] * 2)
            name = draw.choice([*REDUCTIONS]) if draw.random() < 0.25 else name
            recent = range(max(len(values) - 2, 0), len(values))
            arguments = [draw.choice(recent), draw.randrange(len(values))][: ARITIES.get(name, 1)]
            dims = (
                draw.choice([[-1], [-1], [-2], [-3, -2], [-3, -1], []])
                if name in REDUCTIONS
                else []
            )
            try:
                values.append(self.apply(name, [values[a] for a in arguments], dims))
            except RuntimeError:  # they do not broadcast
                continue
            self.steps.append((name, arguments, dims))
        self.outputs = []
        for index in [len(values) - 1, *draw.sample(range(len(values)), draw.randint(0, 2))]:
            ones = [d - values[index].dim() for d, n in enumerate(values[index].shape) if n == 1]
            self.outputs.append((index, ones if draw.random() < 0.5 else []))

    @staticmethod
    def apply(name, arguments, dims):
        if name in REDUCTIONS:
            return reduced(name, *arguments, dims)
        torch.broadcast_shapes(*(argument.shape for argument in arguments))
        return ELEMENTWISE[name](*arguments)

    def text(self, dtype):
        values = [f"tensor {dtype}"] * len(self.shapes)
        for name, arguments, dims in self.steps:
            values.append(" ".join([name, *(f"%{a}" for a in arguments), *map(str, dims)]))
        lines = ["singe-program 2 float32", *(f"%{n} = {value}" for n, value in enumerate(values))]
        lines += [" ".join([f"output %{n}", *map(str, dims)]) for n, dims in self.outputs]
        return "\n".join(lines) + "\n"

    def reference(self, *inputs):
        values = list(inputs)
        for name, arguments, dims in self.steps:
            values.append(self.apply(name, [values[a] for a in arguments], dims))
        return [values[n].squeeze(dims).clone() for n, dims in self.outputs]


def values_gradients_and_tangents(function, inputs):
    generator = torch.Generator().manual_seed(0)

    def like(tensors):
        return [torch.randn(x.shape, generator=generator).to(x) for x in tensors]

    results, pullback = torch.func.vjp(function, *inputs)
    gradients = pullback(like(results))
    _, tangents = torch.func.jvp(function, tuple(inputs), tuple(like(inputs)))
    return [x.cpu().double() for x in (*results, *gradients, *tangents)]


CASES = {"portable": 300, "emulator": 12, "cuda": 120}


@pytest.mark.parametrize(
    ("backend", "first"),
    [
        backend_param(name, first, id=str(first))
        for name, count in CASES.items()
        for first in range(0, count, 12)
    ],
)
def test_values_and_derivatives(first, device):
    for seed in range(first, first + 12):
        program = RandomProgram(seed)
        dtype = ["float32", "float64"][seed % 2]
        text = program.text(dtype)
        inputs = [torch.randn(shape).to(getattr(torch, dtype)) / 2 for shape in program.shapes]
        actual = values_gradients_and_tangents(
            lambda *xs, text=text: fused(text, xs, []), [x.to(device) for x in inputs]
        )
        expected = values_gradients_and_tangents(program.reference, [x.double() for x in inputs])
        tolerance = 1e-3 if dtype == "float32" else 1e-9
        for ours, theirs in zip(actual, expected, strict=True):
            assert_close(
                ours,
                theirs,
                rtol=tolerance,
                atol=tolerance * (1 + theirs.abs().max().item()),
                msg=lambda message, t=text, p=program: f"{t}{p.shapes}\n{message}",
            )


@pytest.mark.parametrize("seed", range(20))
def test_second_derivatives(seed):
    program = RandomProgram(seed)
    inputs = [torch.randn(shape, dtype=torch.float64) / 2 for shape in program.shapes]

    def hessian_product(function):
        def loss(*xs):
            return sum(result.sin().sum() for result in function(*xs))

        gradient = torch.func.grad(loss, tuple(range(len(inputs))))
        return torch.func.vjp(gradient, *inputs)[1](tuple(inputs))

    ours = hessian_product(lambda *xs: fused(program.text("float64"), xs, []))
    assert_close(ours, hessian_product(program.reference))


def lines(*body):
    values = [
        line if line.startswith("output") else f"%{n} = {line}" for n, line in enumerate(body)
    ]
    return "\n".join(["singe-program 2 float32", *values, ""])


TWO = ("tensor float32", "tensor float32")
CENTRED = lines(*TWO, "sum %1 -1", "sub %0 %2", "output %3")
QUANTISED = lines(*TWO, "abs %0", "amax %2 -1", "div %0 %3", "output %4", "output %3 -1")


def test_a_reduction_runs_over_its_own_argument(device):
    x, b = torch.randn(3, 64, device=device), torch.randn(3, 1, device=device)
    assert_close(fused(CENTRED, [x, b], [])[0], x - b)


def test_a_result_for_each_row_beside_one_for_each_element(device):
    x = torch.randn(3, 40, device=device, requires_grad=True)
    scale = x.abs().amax(-1, keepdim=True)
    actual, expected = fused(QUANTISED, [x, x], []), [x / scale, scale[:, 0]]
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y[0].sum() + y[1].sum(), x) for y in (actual, expected)))


@pytest.mark.parametrize(
    ("text", "shapes", "families"),
    [
        (CENTRED, [(8, 64), (8, 64)], ["row"]),
        (CENTRED, [(8, 64), (64,)], ["row"]),
        (CENTRED, [(8, 64), (8, 1)], ["reduce", "stream"]),
        (QUANTISED, [(8, 40), ()], ["row"]),
        (QUANTISED, [(8, 1 << 19), ()], ["reduce", "stream", "stream"]),
        (lines(*TWO, "mean %0 -2", "sub %0 %2", "output %3"), [(8, 64), ()], ["row"]),
        (lines(*TWO, "mean %0 -2 -1", "sqrt %2", "neg %3", "output %4"), [(8, 64), ()], ["reduce"]),
    ],
)
def test_the_launches_of_a_program(text, shapes, families):
    tensors = [torch.empty(shape, device="meta") for shape in shapes]
    launches = singe_ops.plan(fused, text, tensors, []).launches
    assert [launch.family for launch in launches] == families


def test_an_iota_has_a_shape_of_its_own(device):
    text = lines(
        "tensor int64", "iota -2", "iota -1", "mul %1 %2", "sum %3 -1", "add %4 %0", "output %5"
    )
    one = torch.ones(1, dtype=torch.int64, device=device)
    assert fused(text, [one], [3, 4])[0].tolist() == [[1], [7], [13]]


def test_a_reduction_of_a_value_that_reads_no_tensor(device):
    text = lines(
        "tensor float32", "constant float64 2", "expand %1 %0", "sum %2 -1", "output %3 -1"
    )
    assert fused(text, [torch.empty(3, 5, device=device)], [])[0].tolist() == [10] * 3
