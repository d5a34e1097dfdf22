"""The text that `singe::fused` takes. Exported models store it, so its meaning must not change."""

# ruff: noqa: E501 (the pinned texts are not wrapped)

import subprocess
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline
from torch.testing import assert_close

import singe_ops  # noqa: F401

ROOT = Path(__file__).parents[2]
HEADER = "singe-program 1 float32\n"
ONE_INPUT = HEADER + "%0 = tensor float32\n"
FORMAT_2 = "singe-program 2 float32\n%0 = tensor float32\n"
SCALED = HEADER + "%0 = tensor bfloat16\n%1 = number float64\n%2 = mul %0 %1\noutput %2\n"

fused = torch.ops.singe.fused.default
read = torch.ops._singe.read_program


def error_of(function, *args):
    with pytest.raises(RuntimeError) as caught:
        function(*args)
    return str(caught.value).splitlines()[0]


def test_a_program_of_every_kind_of_line(device):
    text = HEADER + (
        "%0 = tensor int32\n%1 = scalar float64\n%2 = number int64\n%3 = constant float64 0.5\n"
        "%4 = add %0 %2\n%5 = mul %4 %3\n%6 = cast %1 float16\n%7 = sub %5 %6\n"
        "output %4\nreduce vector_norm %7 3 float64\n"
    )
    i, s = torch.arange(6, dtype=torch.int32, device=device).view(2, 3), torch.tensor(0.25).double()
    norm = torch.linalg.vector_norm((i + 2) * 0.5 - 0.25, 3, 1, True).double()
    assert_close(fused(text, [i, s], [2], [1], True), [i + 2, norm], rtol=1e-6, atol=0)


def test_reading_makes_conversions_explicit():
    values, outputs = read(SCALED)
    assert [(value["operation"], value["dtype"], value["arguments"]) for value in values] == [
        ("tensor", "bfloat16", []),
        ("number", "float64", []),
        ("cast", "float32", [0]),
        ("cast", "float32", [1]),
        ("mul", "float32", [2, 3]),
        ("cast", "bfloat16", [4]),
    ]
    assert outputs == [{"value": 5, "squeezed": []}]


def test_the_rows_and_positions_of_format_1_are_those_of_the_output(device):
    text = HEADER + (
        "%0 = tensor float32\n%1 = tensor float32\n%2 = position int64\n%3 = row_sum %1\n"
        "%4 = row_max %0\n%5 = add %3 %4\n%6 = add %5 %2\noutput %6\nreduce sum %5\n"
    )
    x, b = (torch.randn(3, n, device=device, requires_grad=True) for n in (5, 1))
    rows = (5 * b + x.detach().amax(-1, keepdim=True)).expand(3, 5)
    actual = fused(text, [x, b], [0], [0])
    assert_close(actual, [rows + torch.arange(3, device=device)[:, None], rows.sum(0)])
    assert torch.autograd.grad(actual[1].sum(), [x, b], allow_unused=True)[0] is None


def test_malformed_programs():
    texts = [
        "",
        "singe-program 3 float32\n",
        "singe-program 1 int32\n",
        ONE_INPUT,
        ONE_INPUT + "%2 = neg %0\n",
        ONE_INPUT + "%1 = neg %1\n",
        ONE_INPUT + "%1 = add %0\n",
        ONE_INPUT + "%1 = neg %0 %0\n",
        ONE_INPUT + "%1 = asm(trap); %0\n",
        ONE_INPUT + "%1 = cast %0 float128\n",
        ONE_INPUT + "%1 = constant float64 1;\n",
        ONE_INPUT + "%1 = number float16\n",
        ONE_INPUT + "%1 = bitwise_not %0\n",
        ONE_INPUT + "reduce median %0\n",
        ONE_INPUT + "%1 = sum %0 -1\n",
        FORMAT_2 + "reduce sum %0\n",
        FORMAT_2 + "%1 = sum %0 0\n",
        FORMAT_2 + "%1 = iota -65\n",
        FORMAT_2 + "%1 = vector_norm %0 %0 -1\n",
    ]
    assert_expected_inline(
        "\n".join(error_of(read, text) for text in texts),
        """\
singe::fused: line 1 of the program: expected singe-program, but got ''
singe::fused: line 1 of the program: expected format version 1 or 2 (a later one needs a later singe-ops), but got '3'
singe::fused: line 1 of the program: expected a float dtype, but got 'int32'
singe::fused: expected the program to have an output, but it has none
singe::fused: line 3 of the program: expected %1, but got '%2'
singe::fused: line 3 of the program: expected a value of an earlier line, but got '%1'
singe::fused: line 3 of the program: expected a value such as %0, but got ''
singe::fused: line 3 of the program: expected the end of the line, but got '%0'
singe::fused: line 3 of the program: expected an operation, but got 'asm(trap);'
singe::fused: line 3 of the program: expected a dtype, but got 'float128'
singe::fused: line 3 of the program: expected a float, but got '1;'
singe::fused: line 3 of the program: expected bool, int64, uint64, float64 or complex128, but got 'float16'
singe::fused: expected bool or integer operands for bitwise_not, but got float32
singe::fused: line 3 of the program: expected a reduction, but got 'median'
singe::fused: line 3 of the program: expected an operation, but got 'sum'
singe::fused: line 3 of the program: expected a value such as %0, or an output, but got 'reduce'
singe::fused: line 3 of the program: expected a dim from -64 to -1, but got '0'
singe::fused: line 3 of the program: expected a dim from -64 to -1, but got '-65'
singe::fused: line 3 of the program: expected a float64 constant or number for the order of a norm""",
    )


def test_oversized_programs():
    texts = [
        HEADER + "".join(f"%{n} = tensor bool\n" for n in range(513)),
        ONE_INPUT + "output %0\n" * 513,
        ONE_INPUT + "".join(f"%{n + 1} = neg %{n}\n" for n in range(1 << 16)),
        ONE_INPUT + " " * (4 << 20),
    ]
    assert_expected_inline(
        "\n".join(error_of(read, text) for text in texts),
        """\
singe::fused: line 514 of the program: expected at most 512 inputs
singe::fused: line 515 of the program: expected at most 512 outputs
singe::fused: line 65538 of the program: expected at most 65536 nodes
singe::fused: expected a program of at most 4194304 bytes, but got 4194348""",
    )


def test_operands_that_do_not_match_the_program():
    x = torch.ones(2, dtype=torch.bfloat16)
    calls = [([x], []), ([x, x], [1.0]), ([x.float()], [1.0]), ([x], [1j])]
    assert_expected_inline(
        "\n".join(error_of(fused, SCALED, *call) for call in calls),
        """\
singe::fused: expected 1 tensors and 1 numbers for this program, but got 1 and 0
singe::fused: expected 1 tensors and 1 numbers for this program, but got 2 and 1
singe::fused: expected bfloat16 for input 0 of the program, but got float32
singe::fused: expected float64 for input 1 of the program, but got complex128""",
    )


def test_calls_that_do_not_match_a_program_of_format_2():
    x = torch.ones(2)
    calls = [
        (FORMAT_2 + "output %0\n", [x], [], [0]),
        (FORMAT_2 + "output %0 -1\n", [x], []),
        (FORMAT_2 + "%1 = iota -1\noutput %1\n", [x], [-3]),
        (FORMAT_2 + "%1 = number float64\n%2 = vector_norm %0 %1\noutput %2\n", [x], [0.0]),
        (FORMAT_2 + "%1 = amax %0 -1\n%2 = neg %1\noutput %2\n", [x[:0]], []),
    ]
    assert_expected_inline(
        "\n".join(error_of(fused, *call) for call in calls),
        """\
singe::fused: expected no dim or keepdim, since a program of format 2 names its own dims
singe::fused: expected size 1 in dim -1 of an output that squeezes it, but got shape [2]
singe::fused: expected a length of at least 0 for input 1 of the program, but got -3
singe::fused: expected a number for the order of a norm, but got 0 or an infinity, which only a constant may be
singe::fused: expected the reduced dim 0 to have elements, since this reduction has no identity, but got shape [0]""",
    )


def test_mutated_programs_under_sanitizers(tmp_path):
    sources = [*sorted(ROOT.glob("csrc/program/*.cpp")), ROOT / "tests/fuzz/program_text.cpp"]
    # As one file, the standard headers are parsed once.
    (tmp_path / "fuzz.cpp").write_text("".join(f'#include "{source}"\n' for source in sources))
    flags = ["-std=c++20", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    flags += ["-D_GLIBCXX_ASSERTIONS", f"-I{ROOT / 'csrc'}"]
    subprocess.run(["g++", *flags, "fuzz.cpp", "-o", "fuzz"], cwd=tmp_path, check=True)
    # Programs are interned and never freed.
    environment = {"ASAN_OPTIONS": "detect_leaks=0"}
    done = subprocess.run([tmp_path / "fuzz", "20000"], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    accepted, refused = map(int, done.stdout.split())
    assert min(accepted, refused) > 2000
