"""`sample` against transformers' warpers and `torch.multinomial`, from the same generator state."""

import functools
import math
from unittest import mock

import pytest
import torch

import singe_ops
from tests.support.backends import on, on_kernels, share

transformers = pytest.importorskip("transformers")

USUAL = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
FILTERS = [
    {},
    USUAL,
    {"top_p": 0.9},
    {"top_p": 0.3, "temperature": 1.5},
    {"top_p": 0.0},
    {"top_k": 1},
    {"top_k": 7},
    {"top_k": 1500, "top_p": 0.5},  # more candidates than a block has threads
    {"min_p": 0.2},
    {"min_p": 1.0},
    {"top_k": 40, "top_p": 0.8, "min_p": 0.3},
    {"top_k": 0, "top_p": 1.0, "min_p": 0.0},
    {"top_k": 1 << 40},
]
LOGITS = {
    "flat": lambda x: x,
    "peaked": lambda x: x * 4,
    "tied": lambda x: x.round(),  # with both zeros
    "equal": lambda x: x * 0,
    "offset": lambda x: x - 30_000,
    "masked": lambda x: x.masked_fill(x < x.topk(min(3, x.size(1))).values[:, -1:], -math.inf),
    "sorted": lambda x: x.sort(descending=True).values,
}


def reference(logits, *, temperature=1.0, top_k=None, top_p=None, min_p=None, generator=None):
    scores = transformers.TemperatureLogitsWarper(temperature)(None, logits.float())
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    if top_p is not None and top_p < 1:
        # Which ties stay is up to `sort`, which on CUDA is stable for rows of over 32 elements.
        stable = not logits.is_cuda or logits.size(1) <= 32
        with mock.patch("torch.sort", functools.partial(torch.sort, stable=stable)):
            scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    if min_p is not None:
        scores = transformers.MinPLogitsWarper(min_p)(None, scores)
    return torch.multinomial(scores.softmax(-1), 1, generator=generator)[:, 0]


def check(logits, **filters):
    seed = int(torch.randint(1 << 31, ()))
    ours, theirs = (torch.Generator(logits.device).manual_seed(seed) for _ in range(2))
    drawn = singe_ops.sample(logits, **filters, generator=ours)
    assert drawn.dtype == torch.int64
    assert drawn.tolist() == reference(logits, **filters, generator=theirs).tolist(), filters
    assert torch.equal(ours.get_state(), theirs.get_state())


@pytest.mark.parametrize("kind", LOGITS)
def test_filters(kind, backend, device):
    rows = 2 if backend == "emulator" else 64
    for filters in FILTERS:
        check(LOGITS[kind](torch.randn(rows, 1804, device=device)), **filters)


@pytest.mark.parametrize("vocabulary", [1, 2, 33, 257, 2049, 50_257, 300_000])
def test_vocabularies(vocabulary, backend, device):
    cases = [(kind, filters) for kind in LOGITS for filters in FILTERS]
    for kind, filters in share(cases, backend, vocabulary, portable=5, emulator=5):
        check(LOGITS[kind](torch.randn(1, vocabulary, device=device)), **filters)


@pytest.mark.sanitize
@on_kernels
@pytest.mark.parametrize("filters", [USUAL, {"top_p": 0.5}, {"top_k": 1500}], ids=str)
def test_a_row_shared_among_blocks(filters, device):
    check(torch.randn(1, 20_000, device=device).bfloat16(), **filters)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_dtypes(dtype, device):
    check(torch.randn(4, 1000, device=device).to(dtype), **USUAL)


@pytest.mark.sanitize
@pytest.mark.parametrize("filters", [USUAL, {"top_p": 0.5}], ids=str)
def test_layouts(filters, device):
    x = torch.randn(3, 2, 600, device=device)
    for view in (
        x[:, -1],
        x[:, 0, 1:-3],
        x[:, 0, ::3],
        x[0].T.contiguous().T,
        x[0, :1].expand(3, -1),
    ):
        check(view, **filters)
    check(x[:, 0, :1].expand(-1, 101), **filters)


def test_ties_stay_at_top_k_and_the_last_ones_at_top_p(device):
    logits = torch.tensor([0.0, -1.0, -0.0, 0.0, -0.0], device=device).expand(40, -1)
    assert set(singe_ops.sample(logits, top_k=2).tolist()) == {0, 2, 3, 4}
    assert set(singe_ops.sample(logits, top_k=2, top_p=0.5).tolist()) == {3, 4}


@pytest.mark.sanitize
@pytest.mark.parametrize("filters", [{}, USUAL, {"top_p": 0.9, "min_p": 0.1}], ids=str)
def test_a_row_without_probabilities_gives_token_zero(filters, device):
    logits = torch.randn(6, 700, device=device)
    logits[0], logits[1] = -math.inf, math.nan
    logits[2, 300], logits[3, 699], logits[4, 5] = math.nan, math.inf, -math.nan
    logits[5, 123] = 100
    assert singe_ops.sample(logits, **filters).tolist() == [0, 0, 0, 0, 0, 123]


def test_no_rows(device):
    assert singe_ops.sample(torch.empty(0, 99, device=device), **USUAL).shape == (0,)


def test_the_default_generator_and_logits_that_require_grad(device):
    logits = torch.randn(4, 1000, device=device, requires_grad=True)
    torch.manual_seed(1)
    drawn = [singe_ops.sample(logits).tolist() for _ in range(2)]
    torch.manual_seed(1)
    assert drawn == [reference(logits).tolist() for _ in range(2)]


@pytest.mark.parametrize(
    ("logits", "filters", "error", "message"),
    [
        (torch.ones(5), {}, RuntimeError, r"logits of shape \[batch, vocabulary\], but got \[5\]"),
        (torch.ones(2, 0), {}, RuntimeError, "at least one token"),
        (torch.ones(2, 5).long(), {}, NotImplementedError, "floating-point logits"),
        (torch.ones(2, 5), {"temperature": 0.0}, ValueError, "temperature .* use argmax"),
        (torch.ones(2, 5), {"temperature": -1.0}, ValueError, "temperature .* got -1"),
        (torch.ones(2, 5), {"temperature": math.inf}, ValueError, "temperature .* got inf"),
        (torch.ones(2, 5), {"top_k": -1}, ValueError, "top_k .* got -1"),
        (torch.ones(2, 5), {"top_p": 1.5}, ValueError, "top_p .* got 1.5"),
        (torch.ones(2, 5), {"min_p": math.nan}, ValueError, "min_p .* got nan"),
    ],
)
def test_errors(logits, filters, error, message):
    state = torch.get_rng_state()
    with pytest.raises(error, match=f"singe::sample: expected .*{message}"):
        singe_ops.sample(logits, **filters)
    assert torch.equal(torch.get_rng_state(), state)


def test_one_kernel_serves_every_filter_value_and_vocabulary():
    def variant(vocabulary, **filters):
        logits = torch.empty(2, vocabulary, device="meta")
        (launch,) = singe_ops.plan("sample", logits, **filters, arch="sm_90").launches
        return launch.variant

    assert variant(128_256, **USUAL) == variant(32_000, top_k=3, min_p=0.1)


class ThreeDraws(torch.nn.Module):
    """A compiler would like to drop the first call, and to merge the others."""

    def forward(self, logits):
        return torch.stack([singe_ops.sample(logits, **USUAL) for _ in range(3)][1:])


def assert_draws_as_eager(function, logits):
    torch.manual_seed(1)
    drawn = function(logits)
    torch.manual_seed(1)
    assert torch.equal(drawn, ThreeDraws()(logits))


@on("portable", "cuda")
def test_opcheck(device):
    logits = torch.randn(4, 100, device=device)
    torch.library.opcheck(torch.ops.singe.sample.default, (logits,), USUAL)


@on("portable", "cuda")
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.filterwarnings("error:singe_ops could not dissolve")
def test_inductor_keeps_every_call(device):
    compiled = torch.compile(ThreeDraws(), fullgraph=True, dynamic=True)
    # Or else an unused draw is dropped, as one of torch's own is.
    with torch._inductor.config.patch(fallback_random=True):
        assert_draws_as_eager(compiled, torch.randn(8, 300, device=device))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_draws_as_eager(compiled, torch.randn(5, 40, device=device))


@pytest.mark.usefixtures("fresh_compiler")
def test_a_training_graph_does_not_merge_calls():
    @torch.compile(fullgraph=True, backend="aot_eager_decomp_partition")
    def agree(logits):
        return singe_ops.sample(logits) == singe_ops.sample(logits), logits.sin()

    assert not agree(torch.randn(8, 300, requires_grad=True))[0].all()


def test_export():
    shapes = [{0: torch.export.Dim("batch"), 1: torch.export.Dim("vocabulary")}]
    program = torch.export.export(ThreeDraws(), (torch.randn(8, 300),), dynamic_shapes=shapes)
    assert_draws_as_eager(program.module(), torch.randn(5, 200))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(1, 128_256), (16, 151_936), (200, 32_000), (2, 3_000_001)])
def test_real_sizes(shape, dtype):
    for kind in "flat", "peaked":
        for filters in FILTERS:
            check(LOGITS[kind](torch.randn(shape, device="cuda")).to(dtype), **filters)


@pytest.mark.cuda
@pytest.mark.parametrize("filters", [{}, USUAL, {"top_p": 0.9}], ids=str)
def test_each_replay_of_a_graph_draws_anew(filters):
    logits = torch.randn(4, 128_256, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        drawn = singe_ops.sample(logits, **filters)
    torch.manual_seed(1)
    replayed = []
    for _ in range(5):
        graph.replay()
        replayed.append(drawn.tolist())
    torch.manual_seed(1)
    assert replayed == [reference(logits, **filters).tolist() for _ in range(5)]


@pytest.mark.cuda
def test_a_generator_of_another_device():
    with pytest.raises(RuntimeError, match="singe::sample: expected a generator for cuda"):
        singe_ops.sample(torch.ones(2, 5, device="cuda"), generator=torch.Generator())


@pytest.mark.cuda
@pytest.mark.huge
def test_offsets_past_32_bits():
    rows = torch.empty(3, 1 << 31, dtype=torch.bfloat16, device="cuda")[:, :5000]
    check(rows.normal_(), **USUAL)
