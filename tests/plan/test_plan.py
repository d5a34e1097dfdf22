"""Plans: that they are true to the call, change nothing, and keep the fast paths."""

# ruff: noqa: E501 (the pinned texts are not wrapped)

import dataclasses

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline

import singe_ops
from benchmarks.harness.workloads import WORKLOADS
from benchmarks.harness.workloads.table import Large
from singe_ops import _native, plan
from tests.support import plans
from tests.table import Sample


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_each_way_to_name_an_op():
    x = meta(64, 64)
    ops = ["add", singe_ops.add, torch.ops.singe.add, torch.ops.singe.add.default]
    launches = {plan(op, x, x, arch="sm_90").launches for op in ops}
    assert len(launches) == 1
    assert len(launches.pop()) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.add_(1),
        lambda x: torch.neg(x, out=x),
        lambda x: x.__setitem__(0, 2),
        lambda x: torch.nn.functional.silu(x, inplace=True),
    ],
)
def test_a_function_that_is_not_fused_changes_nothing(function):
    x = torch.ones(1)
    with pytest.raises(ValueError, match="would change a tensor"):
        plan(function, x)
    assert x.item() == 1


def test_real_tensors_plan_as_meta_ones(device):
    real = torch.ones(300, 200, dtype=torch.bfloat16, device=device)
    both = [plan("add", x[1:, 3:], x[:-1, :-3], arch="sm_80") for x in (real, meta(300, 200))]
    assert both[0] == both[1]


def test_summary():
    copy, total = plan("materialize", meta(1 << 20)), plan("sum", meta(1 << 26))
    assert (copy.bit_exact, copy.accumulator, copy.workspace_bytes) == (True, None, 0)
    assert (total.bit_exact, total.accumulator) == (False, torch.float32)
    assert total.workspace_bytes > 0
    assert total.deterministic
    assert (total.width, total.index_bits) == (8, 32)
    assert plan("sum", meta(8, dtype=torch.int8)).bit_exact
    with pytest.raises(dataclasses.FrozenInstanceError):
        total.arch = "sm_80"


def test_its_text_shows_each_launch():
    total = plan("sum", meta(1 << 26), arch="sm_90")
    heading, facts, variant = str(total).splitlines()
    assert heading == "sum on sm_90: 1 launch, rounded, deterministic"
    assert facts.startswith(f"{total.family}: {total.launches[0].blocks} x ")
    assert "accumulates in float32" in facts
    assert variant.strip() == total.variant


def test_an_empty_call_launches_nothing():
    assert plan("add", meta(0, 4), 1).launches == ()


def test_the_architecture_decides_the_grid():
    small, large = (plan("sum", meta(1 << 28), arch=arch) for arch in ("sm_75", "sm_100"))
    assert (small.arch, large.arch) == ("sm_75", "sm_100")
    assert small.launches[0].blocks < large.launches[0].blocks


def test_a_multiprocessor_with_fewer_threads_is_full_sooner():
    """A thread takes several packs only once every thread has one."""
    halves = Sample([meta(1 << 19, dtype=torch.float32)] * 2, 0)
    roomy, tight = (
        plans.variants(singe_ops.concat, halves, plans.H100._replace(threads_per_multiprocessor=n))
        for n in (2048, 1536)
    )
    assert roomy[0].startswith("Stream<Program, kEven, 1, 1,")
    assert tight[0].startswith("Stream<Program, kEven, 1, 2,")


def test_an_l2_in_one_piece_holds_a_larger_mask():
    masked = Sample(meta(64, 3072, 3072), meta(3072, 3072, dtype=torch.bool), 0)
    halved, whole = (
        plans.variants(singe_ops.masked_fill, masked, plans.H100._replace(architecture=number))
        for number in (90, 89)
    )
    assert "kResident" not in halved[0]
    assert "kResident" in whole[0]


def test_alignment_comes_from_the_address():
    """Memory from NumPy can be misaligned at storage offset 0."""
    aligned = torch.zeros(4100)
    borrowed = torch.from_numpy(np.asarray(aligned)[1:])
    assert borrowed.storage_offset() == 0
    assert plan("mul", borrowed, 2) == plan("mul", aligned[1:], 2)
    assert plan("mul", borrowed, 2).variant != plan("mul", aligned[:-1], 2).variant


def test_a_host_scalar_is_a_parameter():
    assert "Immediate" in plan("mul", meta(64), torch.tensor(2.0)).variant


def test_arguments_are_left_alone(device):
    x, out = torch.ones(4, device=device), torch.empty(0, device=device)
    computed = torch.ones(4, device=device, requires_grad=True) * 1
    history = computed.grad_fn
    update = singe_ops.fuse(lambda y: x.add_(y))
    for launches in [
        plan("add", x, x, out=out).launches,
        plan("masked_fill_", x, x > 0, 7).launches,
        plan("copy_", computed, x * 3).launches,
        plan(update, torch.ones(4, device=device)).launches,
    ]:
        assert len(launches) == 1
    assert (x.tolist(), x._version, out.shape) == ([1] * 4, 0, (0,))
    assert (computed.tolist(), computed.grad_fn) == ([1] * 4, history)


def test_a_fused_function_shows_its_program_and_source():
    (launch,) = plan(singe_ops.fuse(lambda x, n: (x * n).tanh()), meta(64), n=2.0).launches
    assert "= tanh" in launch.program
    assert "tanh(" in launch.source


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ("add", x, x[:3]),
        lambda x: ("sum", x, 1),
        lambda x: ("bitwise_and", x, x),
        lambda x: ("copy_", x[1:], x[:-1]),
        lambda x: ("copy_", x.requires_grad_(), torch.ones(4)),
        lambda x: ("copy_", torch.inference_mode()(torch.ones)(4), x),
        lambda x: ("add", x, x.to_sparse()),
        lambda x: ("add", 1, 2),
    ],
)
def test_it_raises_what_the_call_raises(call):
    name, *args = call(torch.ones(4))
    with pytest.raises((RuntimeError, IndexError, TypeError)) as real:
        getattr(singe_ops, name)(*args)
    with pytest.raises(real.type) as planned:
        plan(name, *args)
    assert str(planned.value).splitlines()[0] == str(real.value).splitlines()[0]
    assert len(plan("add", meta(4), 1).launches) == 1


@pytest.mark.cuda
def test_tensors_on_two_devices():
    with pytest.raises(RuntimeError, match="on one device, but got cuda:0 and cpu"):
        plan("add", torch.ones(4, device="cuda:0"), torch.ones(4))


def test_every_op_can_be_named():
    for name in filter(lambda name: hasattr(torch.ops.singe, name), singe_ops.__all__):
        with pytest.raises(TypeError, match="missing"):
            plan(name)
    logits, target = meta(4, 9), torch.zeros(4, dtype=torch.long, device="meta")
    by_name = plan("cross_entropy", logits, target)
    assert by_name.launches == plan(singe_ops.cross_entropy, logits, target).launches != ()


def test_unknown_names():
    with pytest.raises(ValueError, match="the name of an op, but got 'matmul'"):
        plan("matmul", meta(4))
    with pytest.raises(ValueError, match="but got 'sm_1'"):
        plan("sum", meta(4), arch="sm_1")


@pytest.mark.skipif(not torch.version.cuda, reason="needs NVRTC")
def test_compile_builds_each_kernel_once():
    planned = plan(singe_ops.fuse(lambda x: x * 0.271828), meta(64), arch="sm_90")
    before = _native.kernel_counts().compiled
    planned.compile()
    planned.compile()
    assert _native.kernel_counts().compiled == before + 1


@pytest.mark.cuda
def test_a_call_after_compile_compiles_nothing():
    function, x = singe_ops.fuse(lambda x: x * 0.314159), torch.ones(1000, device="cuda")[1:]
    plan(function, x).compile()
    before = _native.kernel_counts()
    function(x)
    assert _native.kernel_counts() == before


def test_the_large_workloads_keep_their_kernels():
    """After a deliberate change to the planner, rerun with EXPECTTEST_ACCEPT=1."""
    lines = []
    for name, workload in WORKLOADS.items():
        case = workload.case
        if isinstance(workload, Large) and (case.op.fused or hasattr(singe_ops, case.op.name)):
            lines.append(name)
            launches = plan(case.op.singe, *case.args, arch="sm_90").launches
            lines += [f"  {launch.family}: {launch.variant}" for launch in launches]
    assert_expected_inline(
        "\n".join(lines),
        """\
concat.kv_append
  stream: Stream<Program, kEven, 1, 2, List<Input<0, Concatenated<u128, 2, 0, 2, 2, false>, kAligned, 1>>, List<Output<0, Strided<u128, 1>, kAligned>>>
concat.last_dim
  stream: Stream<Program, kEven, 1, 2, List<Input<0, Concatenated<u128, 2, 0, 2, 2, false>, kAligned, 1>>, List<Output<0, Strided<u128, 1>, kAligned>>>
concat.mla_heads
  stream: Stream<Program, kEven, 1, 2, List<Input<0, Concatenated<u128, 3, 0, 2, 2, false>, kAligned, 1>>, List<Output<0, Strided<u128, 1>, kAligned>>>
concat.odd_widths
  stream: Stream<Program, kRagged, 8, 2, List<Input<0, Concatenated<u16, 2, 0, 4, 4, false>, kWindow, 8>>, List<Output<0, Strided<u16, 1>, kAligned>>>
concat.200_inputs
  stream: Stream<Program, kEven, 1, 2, List<Input<0, Concatenated<u128, 2, 0, 256, 1, true>, kAligned, 1>>, List<Output<0, Strided<u128, 1>, kAligned>>>
repeat_kv.prefill
  stream: Stream<Program, kEven, 1, 1, List<Input<0, Strided<u128, 5>, kAligned, 1>>, List<Output<0, Strided<u128, 1>, kAligned>>>
repeat_kv.cache
  stream: Stream<Program, kEven, 1, 1, List<Input<0, Strided<u128, 3>, kAligned, 1>>, List<Output<0, Strided<u128, 1>, kAligned>>>
permute.heads
  stream: Stream<Program, kEven, 1, 1, List<Input<0, Strided<u128, 4>, kAligned, 1>>, List<Output<0, Strided<u128, 1>, kAligned>>>
permute.2d_bf16
  tile: Tile<Program, kEven, 8, 1, 2, 2, List<Staged<0, u16, 2, 1, true, InShared<2, 1, 1, false, true>>>, List<TileOutput<0, u16, 2, kAligned>>>
permute.2d_f32_odd
  tile: Tile<Program, kShifted, 4, 1, 2, 2, List<Staged<0, u32, 2, 1, true, InShared<2, 1, 1, false, false>>>, List<TileOutput<0, u32, 2, kAligned>>>
permute.2d_u8
  tile: Tile<Program, kEven, 16, 1, 2, 2, List<Staged<0, u8, 2, 1, true, InShared<2, 1, 1, false, true>>>, List<TileOutput<0, u8, 2, kAligned>>>
permute.last2
  tile: Tile<Program, kEven, 8, 1, 2, 3, List<Staged<0, u16, 3, 1, false, InShared<3, 1, 1, false, true>>>, List<TileOutput<0, u16, 3, kAligned>>>
permute.nhwc3_to_nchw
  tile: Tile<Program, kEven, 8, 1, 2, 3, List<Staged<0, u16, 3, 1, false, InShared<3, 1, 1, false, false>>>, List<TileOutput<0, u16, 3, kAligned>>>
slice.qkv
  stream: Stream<Program, kEven, 1, 1, List<Input<0, Strided<u128, 2>, kAligned, 1>>, List<Output<0, Strided<u128, 1>, kAligned>>>
pad.head_dim
  stream: Stream<Program, kEven, 1, 2, List<Input<0, Padded<u128, 2, Border::kConstant>, kAligned, 1>>, List<Output<0, Strided<u128, 1>, kAligned>>>
pad.image
  stream: Stream<Program, kRagged, 8, 1, List<Input<0, Padded<u16, 3, Border::kConstant>, kWindow, 8>>, List<Output<0, Strided<u16, 1>, kAligned>>>
masked_fill.causal
  stream: Stream<Program, kEven, 8, 1, List<Input<0, Strided<bf16, 1>, kAligned, 8>, Input<1, Strided<bool, 2>, kResident, 8>, Immediate<2, f64>>, List<Output<0, Strided<bf16, 1>, kAligned>>>
masked_fill.padding
  stream: Stream<Program, kEven, 4, 1, List<Input<0, Strided<f32, 1>, kAligned, 4>, Input<1, Strided<bool, 3>, kAligned, 4>, Immediate<2, f64>>, List<Output<0, Strided<f32, 1>, kAligned>>>
where.dense
  stream: Stream<Program, kEven, 8, 1, List<Input<0, Strided<bool, 1>, kAligned, 8>, Input<1, Strided<bf16, 1>, kAligned, 8>, Input<2, Strided<bf16, 1>, kAligned, 8>>, List<Output<0, Strided<bf16, 1>, kAligned>>>
add.dense
  stream: Stream<Program, kEven, 8, 1, List<Input<0, Strided<bf16, 1>, kAligned, 8>, Input<1, Strided<bf16, 1>, kAligned, 8>>, List<Output<0, Strided<bf16, 1>, kAligned>>>
add.bias
  stream: Stream<Program, kEven, 8, 1, List<Input<0, Strided<bf16, 1>, kAligned, 8>, Input<1, Strided<bf16, 2>, kAligned, 8>>, List<Output<0, Strided<bf16, 1>, kAligned>>>
add.transposed
  tile: Tile<Program, kEven, 8, 1, 2, 2, List<Staged<0, bf16, 2, 1, true, InShared<2, 1, 1, false, false>>, Staged<1, bf16, 2, 1, true, InShared<2, 1, 1, false, true>>>, List<TileOutput<0, bf16, 2, kAligned>>>
mul.mixed_dtype
  stream: Stream<Program, kEven, 4, 2, List<Input<0, Strided<bf16, 1>, kAligned, 4>, Input<1, Strided<f32, 2>, kBroadcast, 4>>, List<Output<0, Strided<f32, 1>, kAligned>>>
logaddexp.dense
  stream: Stream<Program, kEven, 4, 1, List<Input<0, Strided<f32, 1>, kAligned, 4>, Input<1, Strided<f32, 1>, kAligned, 4>>, List<Output<0, Strided<f32, 1>, kAligned>>>
fuse.chain
  stream: Stream<Program, kEven, 8, 1, List<Input<0, Strided<bf16, 1>, kAligned, 8>, Input<1, Strided<bf16, 1>, kAligned, 8>, Input<2, Strided<bf16, 2>, kAligned, 8>>, List<Output<0, Strided<bf16, 1>, kAligned>>>
fuse.adam
  stream: Stream<Program, kEven, 4, 1, List<Input<0, Strided<f32, 1>, kAligned, 4>, Input<1, Strided<f32, 1>, kAligned, 4>, Input<2, Strided<f32, 1>, kAligned, 4>, Input<3, Strided<f32, 1>, kAligned, 4>, Immediate<4, f64>>, List<Output<0, Strided<f32, 1>, kAligned>, Output<1, Strided<f32, 1>, kAligned>, Output<2, Strided<f32, 1>, kAligned>>>
sum.all
  reduce: Reduce<Prologue, Epilogue, Sum<f32>, kReduced, kEven, 8, 1, 4, true, 1, List<Input<0, Matrix<bf16, 1, 1>, kAligned, 8>>, List<Output<0, Strided<bf16, 1>, kAligned>>>
sum.rows
  reduce: Reduce<Prologue, Epilogue, Sum<f32>, kReduced, kEven, 8, 1, 4, false, 1, List<Input<0, Matrix<bf16, 1, 1>, kAligned, 8>>, List<Output<0, Strided<bf16, 1>, kAligned>>>
sum.short_rows
  reduce: Reduce<Prologue, Epilogue, Sum<f32>, kReduced, kEven, 4, 1, 3, false, 1, List<Input<0, Matrix<f32, 1, 1>, kAligned, 4>>, List<Output<0, Strided<f32, 1>, kAligned>>>
sum.columns
  reduce: Reduce<Prologue, Epilogue, Sum<f32>, kKept, kEven, 8, 1, 4, true, 1, List<Input<0, Matrix<bf16, 1, 1>, kAligned, 8>>, List<Output<0, Strided<bf16, 1>, kAligned>>>
sum.nchw_channels
  reduce: Reduce<Prologue, Epilogue, Sum<f32>, kReduced, kEven, 8, 1, 4, false, 1, List<Input<0, Matrix<f16, 2, 1>, kAligned, 8>>, List<Output<0, Strided<f16, 1>, kAligned>>>
amax.middle
  reduce: Reduce<Prologue, Epilogue, Max<f32>, kKept, kEven, 8, 1, 4, false, 1, List<Input<0, Matrix<bf16, 2, 1>, kAligned, 8>>, List<Output<0, Strided<bf16, 1>, kAligned>>>
argmax.logits
  reduce: Reduce<Prologue, Epilogue, ArgMax<f32>, kReduced, kEven, 8, 1, 4, false, 1, List<Input<0, Matrix<bf16, 1, 1>, kAligned, 8>>, List<Output<0, Strided<i64, 1>, kAligned>>>
logsumexp.logits
  reduce: Reduce<Prologue, Epilogue, LogSumExp<f32>, kReduced, kEven, 8, 1, 4, false, 1, List<Input<0, Matrix<bf16, 1, 1>, kAligned, 8>>, List<Output<0, Strided<bf16, 1>, kAligned>>>
rope.prefill
  rotary: Rotary<Program, bf16, bf16, bf16, false, false, false, 8, 2>
rms_norm.prefill
  row: Row<Program, kReduced, 8, 2, 1, 0, List<Input<0, Matrix<bf16, 1, 1>, kAligned, 8>, Immediate<1, f64>, Input<2, Matrix<bf16, 1, 1>, kAligned, 8>, Immediate<3, f64>>, List<Output<0, Matrix<bf16, 1, 1>, kAligned>>>
masked_softmax.causal
  row: Row<Program, kReduced, 8, 4, 1, 0, List<Input<0, Matrix<bf16, 1, 1>, kAligned, 8>, Immediate<1, f64>, Input<2, Matrix<bool, 1, 2>, kResident, 8>>, List<Output<0, Matrix<bf16, 1, 1>, kAligned>>>
swiglu.prefill
  stream: Stream<Program, kEven, 8, 1, List<Input<0, Strided<bf16, 1>, kAligned, 8>, Input<1, Strided<bf16, 1>, kAligned, 8>>, List<Output<0, Strided<bf16, 1>, kAligned>>>""",
    )
