"""The lines `gather` and `index`. The table of ops has their values, layouts and transforms."""

import pytest
import torch
from torch.testing import assert_close

import singe_ops
from singe_ops._program.text import read, write
from tests.support import plans, values
from tests.support.backends import on
from tests.support.compare import assert_same_bits
from tests.support.dispatch import SingeCalls
from tests.support.dtypes import EVERY, name_of
from tests.support.guard import assert_unwritten, guarded
from tests.support.processes import run_python
from tests.support.tensors import Maker, bytes_of, from_bytes
from tests.table.gathers import taken


def program(tensors, *lines):
    inputs = [f"%{n} = tensor {name_of(x.dtype)}" for n, x in enumerate(tensors)]
    return "\n".join(["singe-program 2 float32", *inputs, *lines, ""])


def run(tensors, *lines):
    return torch.ops.singe.fused(program(tensors, *lines), tensors, [])


def gather(table, index, dim, operation="gather"):
    return run([table, index], f"%2 = {operation} %0 %1 {dim}", "output %2")[0]


def test_any_dtype_is_gathered_bit_for_bit(backend, device):
    index = torch.tensor([4, -5, 2, 2, -1])
    for dtype in [torch.bool, torch.float16, torch.complex128] if backend == "emulator" else EVERY:
        table = Maker(dtype, values.any_bits)((5, 16))
        result = gather(table.to(device), index[:, None].to(device), -2, "index")
        assert_same_bits(result, from_bytes(bytes_of(table)[index], dtype))


@pytest.mark.parametrize(
    ("table", "index", "dim", "shape"),
    [((), (), -1, ()), ((3,), (2, 1), -2, (2, 3)), ((3,), (), -3, (3,)), ((4, 3), (), -2, (1, 3))],
)
def test_a_dim_that_a_tensor_lacks_has_size_1(table, index, dim, shape, device):
    x = torch.randn(table, device=device, requires_grad=True)
    i = torch.zeros(index, dtype=torch.int64, device=device)
    result, expected = gather(x, i, dim), taken(x, i, dim).view(shape)
    assert_close(result, expected)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (result, expected)))


@on("portable", "emulator")
@pytest.mark.parametrize(
    ("operation", "bad"),
    [("gather", -1), ("gather", 5), ("index", -6), ("index", 2**32 + 1), ("index", -(2**63))],
)
@pytest.mark.parametrize("length", [1, 5])
def test_an_index_out_of_range_fails(operation, bad, length, backend, device):
    tensors = [torch.ones(length, 16), torch.tensor([[bad]])]
    out = guarded((1, 16), torch.float32, device)
    text = program(tensors, f"%2 = {operation} %0 %1 -2", "output %2")
    message = (
        "singe::fused: the index" if backend == "emulator" else f"index {bad} is out of bounds"
    )
    with pytest.raises(RuntimeError, match=message):
        torch.ops.singe.fused_(text, [out], tensors, [])
    assert_unwritten(out)
    with pytest.raises((IndexError, RuntimeError), match=r"is in range|out of (bounds|range)"):
        torch.ops.singe._gather_backward(out, tensors[1], -2, (length, 16), operation == "index")


@pytest.mark.usefixtures("fresh_compiler")
def test_inductor_does_not_wrap_the_index_of_a_gather():
    table, index = torch.randn(5, 4), torch.tensor([[3], [0]])
    text = program([table, index], "%2 = gather %0 %1 -2", "output %2")
    compiled = torch.compile(lambda *xs: torch.ops.singe.fused(text, xs, [])[0], fullgraph=True)
    assert_close(compiled(table, index), table[[3, 0]])
    with pytest.raises(RuntimeError, match="index out of bounds"):
        compiled(table, -index)


@pytest.mark.cuda
def test_an_index_out_of_range_is_a_device_side_assertion():
    tensors = [torch.ones(1), torch.tensor(0)]
    script = f"""
        import os, torch, singe_ops
        os.dup2(1, 2)
        text = {program(tensors, "%2 = gather %0 %1 -1", "output %2")!r}
        torch.ops.singe.fused(text, [torch.ones(4).cuda(), torch.tensor([4]).cuda()], [])
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(error)
    """
    output = run_python(script)
    assert "singe::fused" in output
    assert "device-side assert" in output


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["%2 = neg %0", "%3 = gather %2 %1 -1"], "`tensor` lines"),
        (["%2 = scalar int64", "%3 = index %0 %2 -1"], "`tensor` lines"),
        (["%2 = neg %0", "%3 = gather %1 %0 -1"], "an index of int64 or int32, but got float32"),
        (["%2 = neg %0", "%3 = gather %0 %1"], "a dim from -64 to -1"),
        (["%2 = neg %0", "%3 = gather %0 %1 -1 -2"], "the end of the line"),
    ],
)
def test_a_malformed_gather_is_refused(lines, message):
    with pytest.raises(RuntimeError, match=f"line 5 of the program: expected {message}"):
        run([torch.ones(3), torch.tensor([0])], *lines, "output %3")


def test_bad_operands_are_refused():
    index = torch.zeros(2, 1, dtype=torch.int64)
    with pytest.raises(IndexError, match=r"singe::fused: expected elements .* shape \[0, 3\]"):
        gather(torch.ones(0, 3), index, -2)
    with pytest.raises(RuntimeError, match="broadcast"):
        gather(torch.ones(3, 3), index, -1)
    with pytest.raises(RuntimeError, match="the index of a gather on meta, but got cpu"):
        gather(torch.ones(3, device="meta"), torch.tensor(0), -1)
    with pytest.raises(RuntimeError, match=r"expected terms of shape \[2, 3\]"):
        torch.ops.singe._gather_backward(torch.ones(2, 4), index, -2, (5, 3), False)


def test_text_survives_a_round_trip():
    text = program([torch.ones(3), torch.tensor([0])], "%2 = index %0 %1 -3", "output %2")
    assert write(read(text)) == text.replace("2 float32", "2 float64")


@pytest.mark.parametrize("start", [0, 64])
def test_a_table_is_read_as_it_was_before_an_update(start, device):
    x = torch.randn(600, 8, device=device)
    index = torch.randperm(600, device=device)[start:, None]
    expected = x[start:] + x[index[:, 0]]
    tensors = [x, index, x[start:]]
    text = program(tensors, "%3 = gather %0 %1 -2", "%4 = add %2 %3", "output %4")
    torch.ops.singe.fused_(text, tensors[2:], tensors, [])
    assert_close(x[start:], expected)


def test_a_table_and_an_index_may_be_read_in_several_ways(device):
    x = torch.randn(6, 6, dtype=torch.float64, device=device, requires_grad=True)
    i = torch.randint(6, (6, 1), device=device)
    lines = ["%2 = gather %0 %1 -1", "%3 = gather %0 %1 -2", "%4 = mul %2 %3", "%5 = fma %0 %1 %4"]
    (result,) = run([x, i], *lines, "output %5")
    expected = x * i + x.gather(1, i) * x[i[:, 0]]
    assert_close(result, expected)
    assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (result, expected)))


CROSS_ENTROPY = ["%2 = index %0 %1 -1", "%3 = logsumexp %0 -1", "%4 = sub %3 %2", "output %4 -1"]


def test_the_gradient_of_a_loss_is_one_program(device):
    x = torch.randn(9, 40, device=device, requires_grad=True)
    target = torch.randint(-40, 40, (9,), device=device)
    (loss,) = run([x, target[:, None]], *CROSS_ENTROPY)
    expected = torch.nn.functional.cross_entropy(x, target % 40, reduction="none")
    seed = torch.randn_like(loss)
    with SingeCalls() as calls:
        gradient = torch.autograd.grad(loss, x, seed)
    assert calls.count == 1
    assert_close(loss, expected)
    assert_close(gradient, torch.autograd.grad(expected, x, seed))


def test_repeated_indices_add_up_in_float32(device):
    table = torch.zeros(3, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
    index = torch.ones(1536, 1, dtype=torch.int32, device=device)
    gather(table, index, -2).sum().backward()  # a sum in bfloat16 would stop at 256
    assert table.grad.tolist() == [[0] * 8, [1536] * 8, [0] * 8]


@on("emulator", "cuda")
@pytest.mark.parametrize("length", [2**15, 2**15 + 1])
def test_the_last_row_has_a_key(length, device):
    index = torch.tensor([length - 1, 0, -1], device=device)
    sums = torch.ops.singe._gather_backward(torch.ones(3, device=device), index, -1, [length], True)
    assert (sums[0], sums[-1], sums.sum()) == (1, 2, 3)


@on("emulator", "cuda")
@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "along", "weight_shape", "width"),
    [
        (torch.bfloat16, torch.bfloat16, -2, (23, 3, 1), 1032),
        (torch.bfloat16, torch.bfloat16, -3, (3, 1), 256),
        (torch.bfloat16, torch.float32, -2, (1, 23, 3, 1), 5),
    ],
)
def test_the_gradients_of_a_weighted_sum_of_rows(
    dtype, weight_dtype, along, weight_shape, width, device
):
    def integers(shape, dtype):  # which add up exactly
        return torch.randint(-1, 2, shape, generator=generator).to(device, dtype).requires_grad_()

    generator = torch.Generator().manual_seed(0)
    table, weight = integers((45, width), dtype), integers(weight_shape, weight_dtype)
    index = torch.randint(-45, 45, (23, 3, 1), generator=generator).to(device)
    lines = ["%3 = index %0 %1 -2", "%4 = mul %3 %2", f"%5 = sum %4 {along}", f"output %5 {along}"]
    (result,) = run([table, index, weight], *lines)
    expected = (table.double()[index[..., 0]] * weight.double()).sum(along)
    seed = integers(result.shape, result.dtype).detach()
    for gradient in (seed, seed.flatten()[:1].fill_(1).expand_as(seed)):
        wanted = torch.autograd.grad(expected, (table, weight), gradient.double(), True)
        for create_graph in (False, True):
            given = torch.autograd.grad(result, (table, weight), gradient, True, create_graph)
            assert_close(given, wanted, rtol=0, atol=0)


@on("portable", "cuda")
def test_a_complex_table_has_its_gradient(device):
    table = torch.randn(4, 3, dtype=torch.complex128, device=device, requires_grad=True)
    for index, dim in [([[1], [1], [3]], -2), ([[0], [2], [2], [1]], -1)]:
        i = torch.tensor(index, device=device)
        torch.autograd.gradcheck(gather, (table, i, dim), check_forward_ad=True)


@pytest.mark.cuda
def test_the_gradient_is_deterministic_and_can_be_captured():
    terms = torch.randn(50_000, 96, device="cuda")
    index = (torch.rand(50_000, 1, device="cuda") ** 8 * 1000).long()
    expected = torch.ops.singe._gather_backward(terms, index, -2, (1000, 96), False)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # which refuses a sync
        result = torch.ops.singe._gather_backward(terms, index, -2, (1000, 96), False)
    graph.replay()
    assert_same_bits(result, expected)


def test_a_weighted_sum_of_rows_is_one_launch_of_whole_packs():
    def meta(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    tensors = [meta(1, 32768, 2048), meta(4096, 8, 1, dtype=torch.int64), meta(4096, 8, 1)]
    lines = ["%3 = index %0 %1 -2", "%4 = mul %3 %2", "%5 = sum %4 -2", "output %5 -2"]
    (launch,) = singe_ops.plan(run, tensors, *lines, arch="sm_90").launches
    assert (launch.family, launch.index_bits) == ("reduce", 32)
    assert "true>, kAligned, 8>" in launch.variant


def test_the_terms_of_a_weighted_sum_of_rows_are_never_stored():
    index = torch.empty(4, 8, 1, dtype=torch.int64, device="meta")
    table, weight = (torch.empty(x, device="meta").requires_grad_() for x in [(32, 512), (4, 8, 1)])
    lines = ["%3 = index %0 %1 -2", "%4 = mul %3 %2", "%5 = sum %4 -2", "output %5 -2"]
    (result,) = run([table, index, weight], *lines)
    torch.ops._singe.begin_plan(*plans.H100)  # `plan` would drop the history
    try:
        torch.autograd.grad(result, (table, weight), torch.empty_like(result))
    finally:
        launches = torch.ops._singe.end_plan(False)
    assert [launch["family"] for launch in launches] == ["reduce", "stream", "segment_sum"]
