"""Fusion, writes in place, the caches and the order of imports, under Inductor itself."""

import itertools
import math
import re

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import metrics
from torch._inductor.utils import fresh_cache, run_and_get_code

import singe_ops
from singe_ops._torch.inductor import dissolve
from tests.support.backends import on
from tests.support.processes import run_python
from tests.torch_integration.inductor.support import run_compiled, singe_ops_in

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@on("portable", "cuda")
def test_ops_and_their_neighbours_become_one_kernel(device):
    gated = singe_ops.fuse(lambda x, scale: x * torch.sigmoid(x * scale))

    def function(x, mask):
        return singe_ops.masked_fill(gated(singe_ops.repeat_kv(x.sin(), 2), 1.5), mask, 0.5) + 1

    x, mask = torch.randn(2, 3, 5, 8, device=device), torch.randn(5, 8, device=device) > 0
    metrics.reset()
    result, called = run_compiled(function, x, mask)
    y = x.sin().repeat_interleave(2, 1)
    torch.testing.assert_close(result, (y * torch.sigmoid(y * 1.5)).masked_fill(mask, 0.5) + 1)
    assert (called, metrics.generated_kernel_count) == ([], 1)


@on("portable", "cuda")
def test_a_copy_is_no_alias_of_its_input(device):
    def function(x):
        copies = singe_ops.materialize(x).view(-1), singe_ops.cast(x, x.dtype)
        x += 1
        return copies

    x = torch.zeros(3, 4, device=device)
    copies, _ = run_compiled(function, x)
    assert [tensor.sum().item() for tensor in (x, *copies)] == [12, 0, 0]


@on("portable", "cuda")
def test_dissolved_ops_keep_their_answers_where_inductors_own_differ(device):
    def function(a, b, x, y, half):
        return (
            [singe_ops.div(a, b, rounding_mode=mode) for mode in ("trunc", "floor")],
            [singe_ops.remainder(a, b), singe_ops.bitwise_left_shift(a, b)],
            [singe_ops.div(x, y, rounding_mode=mode) for mode in ("trunc", "floor")],
            [singe_ops.remainder(x, y), singe_ops.fma(x, y, -1.0), singe_ops.eq(half, 0.1)],
        )

    def tensor(values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype, device=device)

    a, b = tensor([7, -(2**31), 1, -7], torch.int32), tensor([0, -1, 32, 2], torch.int32)
    x, y = tensor([1, 41, 1e20, 1 + 2**-13]), tensor([0.1, 41, 3, 1 - 2**-13])
    results, called = run_compiled(function, a, b, x, y, tensor([0.1, 0.2], torch.bfloat16))
    *integers, trunc, floor, rest, fma, equal = itertools.chain(*results)
    assert called == []
    assert [each.tolist() for each in integers] == [
        [0, -(2**31), 0, -3],
        [0, -(2**31), 0, -4],
        [0, 0, 1, 1],
        [7, 0, 0, -28],
    ]
    assert (trunc[:2].tolist(), floor[:2].tolist()) == ([10, 1], [9, 1])
    assert rest.tolist() == list(map(math.fmod, x.tolist(), y.tolist()))
    assert (fma[3].item(), equal.tolist()) == (-(2**-26), [True, False])


@on("portable", "cuda")
def test_a_cast_inside_a_fused_function_still_rounds(device):
    def residues(x):
        return x - x.bfloat16().float(), x - x.half().float()

    x = torch.randn(99, device=device)
    result, called = run_compiled(singe_ops.fuse(residues), x)
    torch.testing.assert_close(result, residues(x), rtol=0, atol=0)
    assert called == []


@on("portable", "cuda")
def test_equal_results_of_a_training_graph_are_distinct(device):
    def function(x):
        return [op(x, 1).view(-1) for op in (singe_ops.add, singe_ops.add)]

    (a, b), _ = run_compiled(function, torch.randn(4, 4, device=device, requires_grad=True))
    assert a.data_ptr() != b.data_ptr()


@on("portable", "cuda")
def test_the_gradient_of_an_extreme_finds_it(device):
    smallest = singe_ops.fuse(lambda x: (x * 1.1).amin(1))

    def function(x):
        return singe_ops.amax(x * 1.1, 1), singe_ops.vector_norm(x * 1.1, math.inf, 1), smallest(x)

    x = torch.randperm(64, device=device).view(4, 16).bfloat16().requires_grad_()
    sum(torch.compile(function, fullgraph=True)(x)).sum().backward()
    expected = 2.2 * (x == x.amax(1, True)) + 1.1 * (x == x.amin(1, True))
    torch.testing.assert_close(x.grad, expected.bfloat16())


def test_a_program_that_compares_with_its_own_extreme_stays():
    smallest = singe_ops.fuse(lambda x: (x * 1.1).amin(1))  # its rounded result is of no use
    x = torch.randperm(64).view(4, 16).bfloat16().requires_grad_()
    _, codes = run_and_get_code(lambda: torch.compile(smallest)(x).sum().backward())
    assert [set(singe_ops_in([code])) for code in codes] == [set(), {"fused"}]
    torch.testing.assert_close(x.grad, (1.1 * (x == x.amin(1, True))).bfloat16())


def append_at_start(cache, token):
    singe_ops.kv_append(cache[0], cache[1], token, token + 1, 2)


def append_at_positions(cache, token):
    singe_ops.kv_append(cache[0], cache[1], token, token + 1, torch.full((1,), 2).to(token.device))


def copy_to_slices(cache, token):
    singe_ops.copy_(cache[0][:, :, 2:3], token)
    singe_ops.copy_(cache[1][:, :, 2:3], singe_ops.add(token, 1))


@on("portable", "cuda")
@pytest.mark.parametrize("write", [append_at_start, append_at_positions, copy_to_slices])
def test_a_cache_is_written_without_a_copy(write, device):
    def function(cache, token):
        write(cache, token)
        return (cache[0] @ cache[1].mT).sum()

    cache = [torch.zeros(2, 3, 37, 8, device=device) for _ in range(2)]
    token = torch.ones(2, 3, 1, 8, device=device)
    total, (code,) = run_and_get_code(torch.compile(function, fullgraph=True), cache, token)
    assert total.item() == 2 * token.numel()
    assert [half[:, :, 2].mean().item() for half in cache] == [1, 2]
    allocations = [
        line for line in code.splitlines() if " = empty_strided_c" in line and "buf" in line
    ]
    assert allocations
    assert not any(re.search(r"\((2, 3|6), (37, 8|8, 37)\)", line) for line in allocations)


@on("portable", "cuda")
def test_updates_allocate_nothing(device):
    scale_ = singe_ops.fuse(lambda x: x.mul_(3))

    def function(keys, values, mask):
        singe_ops.masked_fill_(keys, mask, 2.0)
        scale_(values)

    keys, values = (torch.ones(5, 8, device=device) for _ in range(2))
    mask = torch.arange(8, device=device) < 2
    _, (code,) = run_and_get_code(torch.compile(function, fullgraph=True), keys, values, mask)
    assert (keys.sum().item(), values.sum().item()) == (50, 120)
    assert not re.search(r"buf\d+ = empty_strided", code)


def test_cached_graphs_follow_the_switch_and_the_code(monkeypatch):
    def compile_afresh():
        """Whether the cache had the graph, and whether that calls the op."""
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(lambda x: singe_ops.add(x, 1), fullgraph=True)
        compiled(torch.zeros(3))
        with torch.profiler.profile() as profile:
            assert compiled(torch.zeros(3)).tolist() == [1, 1, 1]
        calls = any(event.name == "singe::add" for event in profile.events())
        return counters["aot_autograd"]["autograd_cache_hit"] == 1, calls

    with (
        fresh_cache(),
        torch._inductor.config.patch(fx_graph_cache=True),
        torch._functorch.config.patch(enable_autograd_cache=True),
        torch.compiler.config.patch(cache_key_tag="the user's own"),
    ):
        assert compile_afresh() == (False, False)
        assert compile_afresh() == (True, False)
        monkeypatch.setenv("SINGE_KEEP_OPS", "1")
        assert compile_afresh() == (False, True)
        assert compile_afresh() == (True, True)
        monkeypatch.setattr(dissolve, "_digest", lambda: "of another release")
        assert compile_afresh() == (False, True)


def test_a_pass_that_fails_warns_once_and_keeps_the_ops(monkeypatch):
    def moved(call):
        raise AttributeError("a private name has moved")

    monkeypatch.setattr(dissolve, "decomposition_of", moved)
    monkeypatch.setattr(dissolve, "_has_warned", False)
    with pytest.warns(RuntimeWarning, match="a private name has moved") as caught:
        for size in (3, 4):
            result, called = run_compiled(lambda x: singe_ops.add(x, 1), torch.zeros(size))
            assert (result.tolist(), set(called)) == ([1] * size, {"add"})
    assert sum("singe_ops" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize(
    "move",
    ["del common.custom_backend_passes", "joint_graph.pass_patterns = ()"],
    ids=["missing", "changed"],
)
def test_an_inductor_that_has_changed_is_left_as_it_was(move):
    script = f"""
        import warnings, torch, torch._inductor.compile_fx
        from torch._inductor.codegen import common
        from torch._inductor.fx_passes import joint_graph

        passes, keyed = joint_graph.pass_patterns, common.custom_backend_passes
        before = list(passes), dict(keyed)
        {move}
        with warnings.catch_warnings(record=True) as caught:
            import singe_ops
        assert (passes, keyed) == before
        common.custom_backend_passes = keyed

        from tests.torch_integration.inductor.support import run_compiled, singe_ops_in

        called = run_compiled(lambda x: singe_ops.add(x, 1), torch.zeros(2))[1]
        print(*set(called), sum("will not fuse" in str(each.message) for each in caught))
    """
    assert run_python(script, TORCHINDUCTOR_FORCE_DISABLE_CACHES=1) == "add 1"


@pytest.mark.parametrize("first", ["", "torch.compile(torch.sin)(x)"], ids=["before", "after"])
def test_ops_dissolve_whenever_singe_is_imported(first):
    """The second compilation is in a new thread, which shares few of Inductor's settings."""
    script = f"""
        import concurrent.futures, torch

        x = torch.zeros(0)  # leaves nothing to build
        {first}
        import singe_ops

        def called():
            from tests.torch_integration.inductor.support import run_compiled, singe_ops_in

            return run_compiled(lambda x: singe_ops.add(x, 1), x)[1]

        print(concurrent.futures.ThreadPoolExecutor().submit(called).result())
    """
    assert run_python(script, TORCHINDUCTOR_FORCE_DISABLE_CACHES=1) == "[]"
