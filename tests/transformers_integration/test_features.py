"""What transformers, peft, accelerate and torch do with a model still works once it is patched."""

import copy

import pytest
import torch
import transformers

import singe_ops
from tests.support.backends import on
from tests.transformers_integration.models import (
    CACHE,
    LAYERS,
    assert_close,
    assert_same_generation,
    assert_same_training_step,
    batch,
    build,
    doubled,
    each_attention,
    each_family,
    logits_and_gradients,
    patched_copy,
    singe_ops_of,
    stock_and_patched,
)


@each_family
@pytest.mark.parametrize("recorded_before", [False, True])
def test_attention_weights_and_hidden_states(family, recorded_before):
    """transformers installs its recorders when they are first needed."""
    stock = build(family, "eager")
    inputs = batch() | {"output_attentions": True, "output_hidden_states": True}
    patched = copy.deepcopy(stock)
    if recorded_before:
        patched(**inputs)
    singe_ops.patch(patched)
    actual, expected = patched(**inputs), stock(**inputs)
    assert len(actual.attentions) == LAYERS
    assert_close(actual.attentions, expected.attentions)
    assert_close(actual.hidden_states, expected.hidden_states)


@on("portable", "cuda")
@pytest.mark.parametrize("autocast", [False, True])
def test_attention_weights_have_their_gradients(device, autocast):
    results = []
    inputs = batch(device, padded=False)
    for model in stock_and_patched("llama", "eager", device, num_hidden_layers=1):
        with torch.autocast(device.type, torch.bfloat16, autocast):
            output = model(**inputs, output_attentions=True)
        (weights,) = output.attentions
        assert_close(weights.sum(-1), torch.ones(weights.shape[:-1], device=device))
        results.append((weights, *torch.autograd.grad(output.logits.float().sum(), weights)))
    for expected, actual in zip(*results, strict=True):
        assert actual.dtype == expected.dtype == torch.float32
        assert (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_rotary_frequencies_that_need_gradients(family):
    results = []
    inputs = batch(padded=False)
    for model in stock_and_patched(family):
        frequencies = [x.requires_grad_() for x in model.model.rotary_emb.buffers()]
        loss = model(**inputs).logits.mean()
        results.append(torch.autograd.grad(loss, frequencies, materialize_grads=True))
    assert_close(*results)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3"])
@pytest.mark.parametrize("is_global", [False, True])
def test_hooks_see_what_they_saw(family, is_global):
    def record(model):
        seen = {}
        names = {module: name for name, module in model.named_modules()}

        def hook(module, args, output):
            if isinstance(output, torch.Tensor):
                seen[names[module]] = args[0], output

        if is_global:
            handles = [torch.nn.modules.module.register_module_forward_hook(hook)]
        else:
            handles = [module.register_forward_hook(hook) for module in names]
        try:
            model(**inputs)
        finally:
            for handle in handles:
                handle.remove()
        return seen

    inputs = batch(padded=False)
    stock, patched = stock_and_patched(family)
    assert_close(record(patched), record(stock))


@pytest.mark.parametrize("name", ["post_attention_layernorm", "mlp.act_fn"])
@pytest.mark.parametrize(
    ("register", "hook"),
    [
        ("register_forward_hook", lambda module, args, output: output * 2),
        ("register_forward_pre_hook", lambda module, args: args[0] + 1),
        ("register_full_backward_hook", lambda module, gradients, _: (gradients[0] * 2,)),
        ("register_full_backward_pre_hook", lambda module, gradients: (gradients[0] * 2,)),
    ],
)
def test_a_hook_on_a_module_that_would_be_fused_away(name, register, hook):
    stock, patched = stock_and_patched()
    for model in (stock, patched):
        getattr(model.model.layers[0].get_submodule(name), register)(hook)
    assert_same_training_step(patched, stock, batch())


@each_attention
@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, attention, reentrant):
    stock, patched = stock_and_patched(family, attention)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    patched.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(None))
    assert_same_training_step(patched.train(), stock.train(), batch())
    assert len(calls) == 2


def test_a_layer_that_runs_stock_code_is_checkpointed_once(monkeypatch):
    stock, patched = stock_and_patched()
    patched.gradient_checkpointing_enable({"use_reentrant": True})
    layer = type(stock.model.layers[0])
    monkeypatch.setattr(layer, "forward", doubled(layer.forward))
    calls = []
    patched.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(None))
    assert_same_training_step(patched.train(), stock.train(), batch())
    assert len(calls) == 2


@each_attention
def test_attention_dropout(attention):
    results = []
    inputs = batch()
    for model in stock_and_patched("llama", attention, attention_dropout=0.5):
        torch.manual_seed(1)
        results.append(logits_and_gradients(model.train(), inputs))
    assert_close(*results)


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora(patch_first):
    peft = pytest.importorskip("peft")

    def with_lora(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            r=2,
            target_modules="all-linear",
            init_lora_weights=False,
            modules_to_save=["post_attention_layernorm"],
        )
        return peft.get_peft_model(model, config)

    base = build()
    patched = with_lora(patched_copy(base) if patch_first else copy.deepcopy(base))
    if not patch_first:
        singe_ops.patch(patched)
    stock = with_lora(base)
    assert singe_ops_of(patched, **batch())["swiglu"] == LAYERS
    assert_same_training_step(patched, stock, batch())
    assert_same_generation(patched.merge_and_unload(), stock, batch())


@pytest.mark.parametrize("patch_first", [False, True])
def test_weights_that_accelerate_offloads(patch_first):
    """It wraps the `forward` of each instance, and weights exist only inside the wrapper."""
    accelerate = pytest.importorskip("accelerate")
    stock, inputs = build(), batch()
    model = patched_copy(stock) if patch_first else copy.deepcopy(stock)
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert singe_ops.patch(model).left == {}
    assert singe_ops_of(model, **inputs)["rms_norm"] == 2 * LAYERS + 1
    assert_same_generation(model, stock, inputs)

    singe_ops.unpatch(model)
    assert singe_ops_of(model, **inputs) == {}
    assert_same_generation(model, stock, inputs)


def test_the_attention_implementation_may_change_later():
    stock, patched = stock_and_patched()
    for model in (stock, patched):
        model.set_attn_implementation("eager")
    assert singe_ops_of(patched, **batch())["masked_softmax"] == LAYERS
    assert_same_training_step(patched, stock, batch())


@each_family
def test_a_registered_attention_function_gets_every_keyword(family, monkeypatch):
    def custom(module, q, k, v, mask, **options):
        calls.append({name: value for name, value in options.items() if name != "position_ids"})
        assert "position_ids" in options
        return stock_sdpa(module, q, k, v, mask, **options)

    calls, inputs = [], batch()
    stock_sdpa = transformers.AttentionInterface()["sdpa"]
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", custom)
    model = build(family)
    expected = model(**inputs, novel_keyword=7).logits
    report = singe_ops.patch(model)
    assert "attention function" in report.left["model.layers.0.self_attn"]
    assert_close(model(**inputs, novel_keyword=7).logits, expected)
    assert calls[LAYERS:] == calls[:LAYERS]
    assert calls[-1]["novel_keyword"] == 7


@pytest.mark.filterwarnings("ignore:.*past_key_values.*deprecated")
@pytest.mark.parametrize("keyword", [None, *sorted({CACHE, "past_key_values"})])
def test_a_layer_called_directly(keyword):
    results = []
    x, positions = torch.randn(2, 3, 32), torch.arange(3)[None]
    for model in stock_and_patched():
        cache = transformers.DynamicCache(config=model.config)
        args, kwargs = ((), {keyword: cache}) if keyword else ((None, positions, cache), {})
        tables = model.model.rotary_emb(x, positions)
        results.append(model.model.layers[0](x, *args, position_embeddings=tables, **kwargs))
        assert cache.get_seq_length() == 3
    assert_close(*results)


def test_forward_mode_through_a_model_with_a_cache():
    x, tangent = torch.randn(2, 2, 4, 32)
    expected, actual = (
        torch.func.jvp(lambda x, model=model: model(inputs_embeds=x).logits, (x,), (tangent,))
        for model in (model.requires_grad_(False) for model in stock_and_patched("llama", "eager"))
    )
    assert_close(actual, expected)


class TestCompile:
    @pytest.fixture(autouse=True)
    def _fresh_dynamo(self):
        torch.compiler.reset()

    @pytest.mark.parametrize(("family", "attention"), [("llama", "sdpa"), ("gemma3", "eager")])
    def test_training_in_one_graph(self, family, attention):
        stock, patched = stock_and_patched(family, attention)
        patched.compile(backend="aot_eager", fullgraph=True)
        assert_same_training_step(patched, stock, batch(), use_cache=False)

    @pytest.mark.parametrize("cache", ["dynamic", "static"])
    def test_generation_in_one_graph_a_step(self, cache):
        stock, patched = stock_and_patched(
            "qwen3", num_hidden_layers=1, layer_types=["full_attention"]
        )
        patched.forward = torch.compile(patched.forward, backend="aot_eager", fullgraph=True)
        assert_same_generation(patched, stock, batch(), cache_implementation=cache)

    def test_inductor(self):
        stock, patched = stock_and_patched("llama", "eager", num_hidden_layers=1)
        inputs = batch(padded=False) | {"use_cache": False}
        with torch.no_grad():
            actual = torch.compile(patched, fullgraph=True)(**inputs).logits
            assert_close(actual, stock(**inputs).logits)
