"""Launches go to the right stream and device, can be captured, and never disturb each other."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import singe_ops
from tests.support.compare import assert_same_bits
from tests.support.processes import run_python
from tests.table import each_op

pytestmark = pytest.mark.cuda

# Each has so few outputs that blocks share them, and meet through a workspace.
SPLIT_REDUCTIONS = {
    "sum": lambda x: singe_ops.sum(x),
    "columns": lambda x: singe_ops.sum(x.view(-1, 64), 0),
    "logsumexp": lambda x: singe_ops.logsumexp(x.view(4, -1), 1),
    "argmax": lambda x: singe_ops.argmax(x.view(4, -1), 1),
}
each_split_reduction = pytest.mark.parametrize(
    "reduce", SPLIT_REDUCTIONS.values(), ids=SPLIT_REDUCTIONS
)


def streams_after_current(count):
    streams = [torch.cuda.Stream() for _ in range(count)]
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    return streams


def test_launches_on_the_current_stream():
    x = torch.zeros(1 << 16, device="cuda")
    singe_ops.add(x, 1)  # compiles now, so that the call below is made while the stream sleeps
    (stream,) = streams_after_current(1)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        x.fill_(2)
        result = singe_ops.add(x, 1)
    stream.synchronize()
    assert (result == 3).all()


def test_a_kernel_sees_all_writes_of_the_one_before():
    """A dependent launch starts early, and must wait before it reads or writes."""
    x = torch.zeros(512, 512, dtype=torch.int32, device="cuda")
    for _ in range(200):
        x = singe_ops.add(singe_ops.transpose(x), singe_ops.amin(singe_ops.ge(x, 0)))
    assert (x == 200).all()


@each_op()
def test_a_replayed_graph_reads_the_new_input(op):
    """Capture also fails on any sync or pageable copy."""
    sample = op.samples()[0]
    given = sample.to("cuda")
    for tensor in given.tensors:
        tensor.fill_(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = op.outcome(op.function, given)
    for tensor, value in zip(given.tensors, sample.tensors, strict=True):
        tensor.copy_(value)
    graph.replay()
    op.assert_outcome(results, sample)


def test_a_tensor_fill_value_is_read_when_the_kernel_runs():
    x, value = torch.zeros(5, device="cuda"), torch.tensor(1.0, device="cuda")
    mask = x == 0
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = singe_ops.masked_fill(x, mask, value)
    value.fill_(7)
    graph.replay()
    assert result.tolist() == [7] * 5


def test_the_first_use_of_a_process_can_be_captured(tmp_path):
    script = """
        import torch, singe_ops

        x = torch.ones(1 << 20, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            total = singe_ops.sum(singe_ops.add(x, 1))
        x.fill_(3)
        graph.replay()
        print(total.item(), singe_ops._native.kernel_counts().compiled)
    """
    assert run_python(script, SINGE_CACHE_DIR=tmp_path) == f"{4.0 * 2**20} 2"


@each_split_reduction
def test_1000_repeats_on_4_streams_give_the_same_bits(reduce):
    inputs = torch.randn(4, 1 << 20, device="cuda")
    assert singe_ops.plan(reduce, inputs[0]).workspace_bytes > 0
    expected = [reduce(x) for x in inputs]
    streams, results = streams_after_current(4), [[] for _ in inputs]
    for _ in range(1000):
        for x, stream, seen in zip(inputs, streams, results, strict=True):
            with torch.cuda.stream(stream):
                seen.append(reduce(x))
    torch.cuda.synchronize()
    for seen, first in zip(results, expected, strict=True):
        assert_same_bits(torch.stack(seen), first.expand(1000, *first.shape))


@each_split_reduction
def test_graphs_that_replay_at_once_give_the_same_bits(reduce):
    """Each replay has a new input, so a result left by the one before would show."""
    inputs = torch.randn(3, 1 << 20, device="cuda")
    expected = [reduce(x) for x in inputs]
    graphs = []
    for _ in range(4):
        graph, given = torch.cuda.CUDAGraph(), torch.empty_like(inputs[0])
        with torch.cuda.graph(graph):
            result = reduce(given)
        graphs.append((graph, given, result))
    streams, seen, wanted = streams_after_current(4), [], []
    for turn in range(250):
        for lane, (graph, given, result) in enumerate(graphs):
            with torch.cuda.stream(streams[lane]):
                given.copy_(inputs[(turn + lane) % 3])
                graph.replay()
                seen.append(result.clone())
            wanted.append(expected[(turn + lane) % 3])
    torch.cuda.synchronize()
    assert_same_bits(torch.stack(seen), torch.stack(wanted))


def test_threads_that_have_never_used_the_gpu_share_a_new_kernel():
    """With `out=`, nothing before the launch makes a context current on the thread."""
    x = torch.arange(3 * 5 * 7, dtype=torch.int16, device="cuda").view(3, 5, 7)[::2, ::2, ::2]
    outs = [torch.empty(x.shape, dtype=torch.int32, device="cuda") for _ in range(8)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: singe_ops.squared_difference(x, n, out=outs[n]), range(8)))
    for n, out in enumerate(outs):
        assert_same_bits(out, (x.cpu().int() - n) ** 2)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_device_of_its_tensors():
    for device in ("cuda:0", "cuda:1"):
        x = torch.ones(1 << 20, device=device)
        total = singe_ops.sum(singe_ops.add(x, 1))
        assert (total.device, total.item()) == (x.device, 2**21)
        assert torch.cuda.current_device() == 0


def test_a_host_scalar_joins_tensors_on_the_gpu():
    x = torch.arange(4.0, device="cuda")
    assert singe_ops.mul(torch.tensor(2.0), x).tolist() == [0, 2, 4, 6]
    assert singe_ops.masked_fill(x, x > 1, torch.tensor(9)).tolist() == [0, 1, 9, 9]
    assert singe_ops.copy_(x, torch.tensor(5)).tolist() == [5] * 4


def test_tensors_of_two_devices_are_refused():
    with pytest.raises(RuntimeError, match="one device, but got cuda:0 and cpu"):
        singe_ops.add(torch.ones(2, device="cuda"), torch.ones(2))
