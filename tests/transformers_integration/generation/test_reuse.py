"""What is kept from one call to the next, and when it is given up."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import singe_ops
from singe_ops._transformers.causal_lm import CausalLM
from singe_ops._transformers.generation import pool
from singe_ops._transformers.generation.graph import Graph
from tests.support.processes import run_python
from tests.transformers_integration.generation.support import (
    LowRank,
    kept_decoders,
    on_devices,
    outcome,
    wrap,
)
from tests.transformers_integration.models import batch, stock_and_patched

PROJECTION = "model.layers.0.mlp.up_proj"


@on_devices
def test_new_lengths_budgets_and_options_capture_nothing(device, check, captures):
    stock, patched = stock_and_patched("gemma3", device=device)
    check(patched, stock, batch(device, padded=False))
    check(patched, stock, batch(device, length=30), max_new_tokens=3)
    check(patched, stock, batch(device, length=5), do_sample=True, temperature=0.5, details={})
    assert len(captures) == 1


@on_devices
def test_a_huge_budget_reserves_nothing(device, check):
    stock, patched = stock_and_patched(device=device)
    sizes = []
    for budget in (5, 100_000):
        check(patched, stock, batch(device), max_new_tokens=budget, eos_token_id=list(range(25)))
        sizes += [each.nbytes for each in kept_decoders(patched)]
        singe_ops.unpatch(patched)
        singe_ops.patch(patched)
    assert sizes[0] == sizes[1]


@on_devices
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_longer_prompts_and_larger_batches(device, check, captures, small_caches, family):
    stock, patched = stock_and_patched(family, device=device)
    for rows, length in [(1, 5), (1, 40), (3, 6), (3, 40), (1, 5), (3, 6)]:
        inputs = {name: x[-rows:] for name, x in batch(device, length=length).items()}
        check(patched, stock, inputs)
    assert len(captures) > len(set(captures)) == 2


@on_devices
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_growing_far_past_the_length_at_capture(device, check, captures, small_caches, family):
    stock, patched = stock_and_patched(family, device=device)
    check(patched, stock, batch(device), max_new_tokens=300 if device.type == "cuda" else 40)
    assert len(captures) > 2


@pytest.mark.cuda
def test_one_graph_serves_a_thousand_tokens(check, captures):
    stock, patched = stock_and_patched(device="cuda")
    forced = {"prefix_allowed_tokens_fn": lambda _, text: [len(text) % 47 + 2]}
    check(patched, stock, batch("cuda"), max_new_tokens=1000, **forced)
    assert len(captures) == 1


@on_devices
def test_nothing_of_the_last_request_reaches_the_next(device, check, captures):
    stock, patched = stock_and_patched("qwen3", device=device)
    poison = torch.full((3, 20, 32), torch.nan, device=device)
    outcome(
        patched,
        {"inputs_embeds": poison, "attention_mask": batch(device, length=20)["attention_mask"]},
    )
    first = check(patched, stock, batch(device, padded=False, length=3))
    held = [x.clone() for x in first.logits]
    check(patched, stock, batch(device))
    assert all(map(torch.equal, first.logits, held))
    assert len(captures) == 1


def update_in_place(model):
    model.get_submodule(PROJECTION).base.weight.data.mul_(2)


def replace_a_weight(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))


def replace_the_data(model):
    model.model.norm.weight.data = model.model.norm.weight.data * 2


def move_and_return(model):
    device = model.device
    model.to("cpu", torch.float64).to(device, torch.float32)


def switch_the_adapter(model):
    model.get_submodule(PROJECTION).active[0] = "second"


def scale_the_adapter(model):
    model.get_submodule(PROJECTION).scaling["first"] = 3.0


def remove_the_adapter(model):
    wrap(model, PROJECTION, lambda adapter: adapter.base)


def change_an_epsilon(model):
    model.model.norm.variance_epsilon = 10.0


@on_devices
@pytest.mark.parametrize(
    "change",
    [
        update_in_place,
        replace_a_weight,
        replace_the_data,
        move_and_return,
        switch_the_adapter,
        scale_the_adapter,
        remove_the_adapter,
        change_an_epsilon,
    ],
)
def test_the_next_call_uses_a_changed_model(device, check, captures, change):
    stock, patched = stock_and_patched(device=device)
    for model in (stock, patched):
        wrap(model, PROJECTION, LowRank)
    outcome(patched, batch(device), max_new_tokens=3)
    for model in (stock, patched):
        change(model)
    check(patched, stock, batch(device))
    assert len(captures) == (1 if change is update_in_place else 2)


@on_devices
def test_peft_adapters(device, check, captures):
    peft = pytest.importorskip("peft")

    def with_adapters(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
        model.add_adapter("other", config)
        return model.eval()

    stock, patched = map(with_adapters, stock_and_patched(device=device))
    for name in ("default", "default", "other"):
        stock.set_adapter(name)
        patched.set_adapter(name)
        check(patched, stock, batch(device))
    with stock.disable_adapter(), patched.disable_adapter():
        check(patched, stock, batch(device))
    assert len(captures) == 3


@on_devices
def test_a_graph_in_tf32_does_not_outlast_that_setting(device, check, captures):
    stock, patched = stock_and_patched(device=device)
    for model in (stock, patched):
        wrap(model, PROJECTION, LowRank)
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        outcome(patched, batch(device), max_new_tokens=3)
    finally:
        matmul.fp32_precision = before
    check(patched, stock, batch(device))
    assert len(captures) == 2


@on_devices
def test_in_and_out_of_inference_mode(device, check):
    stock, patched = stock_and_patched(device=device)
    for is_on in (True, False, True):
        with torch.inference_mode(is_on):
            check(patched, stock, batch(device), do_sample=True)


@pytest.mark.cuda
def test_on_another_stream(check):
    stock, patched = stock_and_patched(device="cuda")
    check(patched, stock, batch("cuda"))
    with torch.cuda.stream(torch.cuda.Stream()):
        check(patched, stock, batch("cuda"), eos_token_id=[2, 3, 4])


@on_devices
def test_two_threads_at_once(device, steps, small_caches):
    def in_step(input_ids, scores):
        barrier.wait(timeout=60)
        return scores

    def generate(model, inputs, **options):
        # Sampling from one candidate draws random numbers, and does not depend on them.
        return model.generate(**inputs, max_new_tokens=20, do_sample=True, top_k=1, **options)

    stock, patched = stock_and_patched(device=device)
    barrier = threading.Barrier(2)
    requests = [batch(device), batch(device, length=12)]
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(generate, patched, x, logits_processor=[in_step]) for x in requests]
    assert steps
    for call, inputs in zip(calls, requests, strict=True):
        assert torch.equal(call.result(), generate(stock, inputs))


@on_devices
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError, ValueError])
@pytest.mark.parametrize("call", [1, 2], ids=["first step", "capture"])
def test_an_error_midway_leaves_the_model_usable(device, check, monkeypatch, error, call):
    def failing(*args):
        calls.append(original(*args))
        if len(calls) == call:
            raise error
        return calls[-1]

    calls, original = [], CausalLM.decode_step
    monkeypatch.setattr(CausalLM, "decode_step", failing)
    stock, patched = stock_and_patched(device=device)
    with pytest.raises(error):
        outcome(patched, batch(device))
    assert gc.isenabled()
    check(patched, stock, batch(device), do_sample=True)


@pytest.mark.cuda
def test_a_module_that_cannot_be_captured():
    """In a process of its own, since a failure could leave CUDA unusable for other tests."""
    script = """
import pytest, torch, singe_ops
from tests.transformers_integration.generation.support import assert_same_outcome, wrap
from tests.transformers_integration.models import batch, stock_and_patched

class Waiting(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x) * float(x.isfinite().all())

stock, patched = stock_and_patched(device="cuda")
wrap(patched, "lm_head", Waiting)
with pytest.warns(UserWarning, match="cannot be captured"):
    assert_same_outcome(patched, stock, batch("cuda"), do_sample=True)
assert_same_outcome(patched, stock, batch("cuda"), do_sample=True)
print(singe_ops.patch(patched).generate)
stock, patched = stock_and_patched(device="cuda")
assert_same_outcome(patched, stock, batch("cuda"), do_sample=True)
print(singe_ops.patch(patched).generate)
torch.cuda.empty_cache()
"""
    failed, sound = run_python(script).strip().splitlines()[-2:]
    assert "cannot be captured" in failed
    assert "one CUDA graph" in sound


@pytest.mark.cuda
def test_a_graph_outlives_others_that_use_cublas():
    def work():  # So long a sum is split, and its parts go through the workspace.
        return x @ x.T

    x = torch.randint(-1, 2, (32, 1 << 17), device="cuda").float()
    work()
    graphs = [Graph(work, x.device) for _ in range(3)]
    del graphs[::2]
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile does, and torch 2.14 with any graph
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(1 << 23, device="cuda") for _ in range(4)]
    assert torch.equal(graphs[0].replay().cpu(), x.cpu() @ x.cpu().T)
    assert not any(each.any() for each in bystanders)


@pytest.mark.cuda
def test_cached_memory_is_given_up_for_a_capture_on_a_full_gpu(monkeypatch):
    x = torch.ones(4, device="cuda").neg()
    torch.cuda.empty_cache()
    torch.empty(1 << 29, dtype=torch.uint8, device="cuda")
    reserved = torch.cuda.memory_reserved()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 1 << 30))
    assert Graph(x.neg, x.device).replay().eq(1).all()
    assert torch.cuda.memory_reserved() < reserved


@pytest.mark.cuda
def test_steps_are_replayed(steps, monkeypatch):
    def replay(graph):
        replays.append(original(graph))

    replays, original = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay)
    _, patched = stock_and_patched("gemma3", device="cuda")
    for _ in range(2):
        outcome(patched, batch("cuda"))
    assert len(replays) == len(steps) - 1 == 13


@on_devices
@pytest.mark.parametrize("how", ["unpatch", "graphs=False", "move", "delete"])
def test_kept_memory_is_freed(device, steps, how):
    _, patched = stock_and_patched(device=device)
    outcome(patched, batch(device))
    (kept,) = map(weakref.ref, kept_decoders(patched))
    if how == "unpatch":
        singe_ops.unpatch(patched)
    elif how == "graphs=False":
        singe_ops.patch(patched, graphs=False)
    elif how == "move":
        patched.cpu()
    else:
        del patched
    assert kept() is None


def test_kept_memory_is_bounded(steps, monkeypatch):
    _, patched = stock_and_patched()
    for rows in range(1, 7):
        outcome(patched, {"input_ids": torch.full((rows, 3), 5)}, max_new_tokens=2)
    assert len(kept_decoders(patched)) == 4
    monkeypatch.setattr(pool, "_memory_of", lambda device: 1000)
    outcome(patched, batch(), max_new_tokens=2)
    assert not kept_decoders(patched)
