"""A patched model's loss and gradients are the stock ones, with its logits and without them."""

import copy
import gc
import inspect
import pickle
import weakref

import peft
import pytest
import torch
import transformers
from transformers.loss import loss_utils

import singe_ops
from tests.support.backends import on
from tests.transformers_integration.models import (
    Dispatched,
    assert_close,
    assert_same_generation,
    batch,
    build,
    config_of,
    doubled,
)

WITH_LOGITS, WITHOUT_LOGITS = "singe::_cross_entropy", "singe::_linear_cross_entropy"
each_mode = pytest.mark.parametrize("keep_logits", [True, False])

_EXPERTS = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
KINDS = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "capped": ("gemma2", {"final_logit_softcapping": 2.0}),
    "divided": ("granite", {"logits_scaling": 3.0}),
    "multiplied": ("cohere", {"logit_scale": 0.3}),
    "biased": ("phi", {}),
    "auxiliary loss": ("mixtral", _EXPERTS),
    "tuple by hand": ("bloom", {}),
}


def build_kind(model_type, **options):
    tiny = config_of().to_dict()
    names = [name for name in tiny if name.endswith(("_size", "_heads", "_layers", "_token_id"))]
    sizes = {name: tiny[name] for name in (*names, "head_dim", "initializer_range")}
    config = transformers.AutoConfig.for_model(model_type, **sizes | options)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    return model


def patched(stock, keep_logits=False):
    model = copy.deepcopy(stock)
    singe_ops.patch(model, keep_logits=keep_logits)
    return model


def labelled(device="cpu"):
    inputs = batch(device)
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def step(model, inputs):
    """The output, and the loss with the gradients."""
    model.zero_grad()
    output = model(**inputs)
    output[0].backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return output, (output[0].detach(), gradients)


def assert_same_step(model, stock, inputs, op):
    """`op` is the loss of singe's that must run, if any."""
    with Dispatched() as dispatched:
        output, actual = step(model, inputs)
    stock_output, expected = step(stock, inputs)
    assert_close(actual, expected)
    assert {WITH_LOGITS, WITHOUT_LOGITS} & dispatched.counts.keys() == ({op} if op else set())
    if op == WITHOUT_LOGITS:
        assert output.logits is None
        assert list(output) == [key for key in stock_output if key != "logits"]
    else:
        assert_close(output.logits, stock_output.logits)


@on("portable", "cuda")
@each_mode
@pytest.mark.parametrize("kind", KINDS)
def test_the_step_is_the_stock_one(device, kind, keep_logits):
    model_type, options = KINDS[kind]
    stock = build_kind(model_type, **options).to(device)
    model = copy.deepcopy(stock)
    note = singe_ops.patch(model, keep_logits=keep_logits).loss[""]
    assert note.split()[0] == ("cross_entropy" if keep_logits else "linear_cross_entropy")
    inputs = labelled(device) | {"attention_mask": torch.ones(3, 9, device=device).long()}
    assert_same_step(model, stock, inputs, WITH_LOGITS if keep_logits else WITHOUT_LOGITS)


@each_mode
@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(50), "shift_labels": torch.arange(27).view(3, 9)},
        {"ignore_index": 7, "labels": torch.arange(27).view(3, 9)},
        {"num_items_in_batch": 50, "labels": torch.full((3, 9), -100)},
        {"logits_to_keep": 4, "labels": torch.arange(12).view(3, 4)},
    ],
)
def test_the_arguments_of_the_stock_loss(options, keep_logits):
    stock, op = build().train(), WITH_LOGITS if keep_logits else WITHOUT_LOGITS
    assert_same_step(patched(stock, keep_logits), stock, labelled() | options, op)


@on("portable", "cuda")
@each_mode
def test_a_batch_without_labels_gives_zero_gradients(device, keep_logits):
    """`Trainer` then divides the sum by a count of zero."""
    stock, inputs = build().train().to(device), labelled(device)
    inputs["labels"].fill_(-100)
    inputs["num_items_in_batch"] = torch.tensor(0, device=device)
    (_, actual), (_, expected) = (step(m, inputs) for m in (patched(stock, keep_logits), stock))
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert not any(gradient.any() for gradient in actual[1].values())


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_a_tuple_lacks_the_logits_too(model_type):
    stock, inputs = build_kind(model_type), labelled() | {"return_dict": False, "use_cache": False}
    loss, _ = stock(**inputs)
    assert_close(patched(stock)(**inputs), (loss,))


def test_only_a_training_step_with_labels_lacks_logits(steps):
    stock, inputs = build(), labelled()
    model, tokens, logits = patched(stock), inputs["input_ids"], stock(**inputs).logits
    assert_close(model(**inputs).logits, logits)
    assert_same_generation(model, stock, batch())
    model.generate(**batch(), max_new_tokens=3)
    assert steps, "generate left its fast path"
    model.train()
    assert model(tokens).logits is not None
    with torch.no_grad():
        assert_close(model(**inputs).logits, logits)
    position = list(inspect.signature(model.forward).parameters).index("labels")
    assert model(tokens, *[None] * (position - 1), tokens).logits is None


def with_hook(model):
    model.lm_head.register_forward_hook(lambda module, args, logits: 2 * logits)


def with_adapter(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model)


def with_own_forward(model):
    model.lm_head.forward = doubled(model.lm_head.forward)


@pytest.mark.parametrize("change", [with_hook, with_adapter, with_own_forward])
def test_a_head_that_does_more_is_called(change):
    stock = build().train()
    model = patched(stock)
    change(stock), change(model)
    assert_same_step(model, stock, labelled(), WITH_LOGITS)
    assert "because its head" in singe_ops.patch(model, keep_logits=False).loss[""]


@pytest.mark.parametrize(
    ("name", "value"),
    [("loss_function", doubled(loss_utils.ForCausalLMLoss)), ("loss_type", "ForMaskedLM")],
)
def test_another_loss_is_called(name, value):
    stock = build().train()
    model = patched(stock)
    setattr(stock, name, value), setattr(model, name, value)
    assert_same_step(model, stock, labelled(), None)
    assert singe_ops.patch(model, keep_logits=False).loss[""].startswith("its own, because")
    assert_same_step(model, stock, labelled(), None)


@pytest.mark.parametrize(
    ("owner", "name", "op"),
    [
        (loss_utils, "fixed_cross_entropy", None),
        (torch.nn.functional, "cross_entropy", None),
        (torch.nn.Linear, "forward", WITH_LOGITS),
    ],
)
def test_a_function_that_is_replaced_later_is_called(monkeypatch, owner, name, op):
    stock = build().train()
    model = patched(stock)
    monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    assert_same_step(model, stock, labelled(), op)


class WithZLoss(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        logits = self.lm_head(self.model(input_ids, attention_mask).last_hidden_state)
        loss = self.loss_function(logits, labels, self.vocab_size) + logits.logsumexp(-1).mean()
        return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)


class WithLearnedScale(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        logits = self.lm_head(self.model(input_ids, attention_mask).last_hidden_state)
        logits = torch.tanh(logits / 2) * self.model.norm.weight[0]
        loss = self.loss_function(logits, labels, self.vocab_size)
        return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)


@pytest.mark.parametrize("cls", [WithZLoss, WithLearnedScale])
def test_a_forward_that_needs_its_logits_gets_them(cls):
    stock = cls(config_of())
    model = copy.deepcopy(stock)
    note = singe_ops.patch(model, keep_logits=False).loss[""]
    assert ("does more with the logits" in note) == (cls is WithZLoss)
    assert_same_step(model, stock, labelled(), WITH_LOGITS)


def test_copies_and_pickles_skip_the_logits_and_unpatch_undoes_it():
    stock, inputs = build().train(), labelled()
    model = patched(stock)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_step(other, stock, inputs, WITHOUT_LOGITS)
    singe_ops.patch(model)
    assert_same_step(model, stock, inputs, WITH_LOGITS)
    singe_ops.patch(other, keep_logits=False)
    singe_ops.unpatch(other)
    assert (type(other), vars(other).keys()) == (type(stock), vars(stock).keys())


def test_the_loss_does_not_keep_its_model_alive():
    model = patched(build().train())
    step(model, labelled())
    gc.disable()
    try:
        weight, model = weakref.ref(model.lm_head.weight), None
        assert weight() is None
    finally:
        gc.enable()


@on("portable", "cuda")
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(("kind", "keep_logits"), [("tied", True), ("capped", False)])
def test_a_compiled_step_is_one_graph(device, kind, keep_logits):
    model_type, options = KINDS[kind]
    stock = build_kind(model_type, **options, num_hidden_layers=1).to(device)
    model, tokens = patched(stock, keep_logits), batch(device, padded=False)["input_ids"]
    model.compile(fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    output, actual = step(model, inputs)
    assert (output.logits is not None) == keep_logits
    assert_close(actual, step(stock, inputs)[1])


@on("portable", "cuda")
@pytest.mark.parametrize(
    ("precision", "has_adapters"), [(None, False), ("bf16", True), ("fp16", False)]
)
def test_trainer_follows_the_stock_curve(device, tmp_path, precision, has_adapters):
    """With gradient accumulation over sequences of unequal lengths, and checkpointing."""
    if precision == "fp16" and device.type == "cpu":
        pytest.skip("Trainer scales the loss only on a GPU")
    stock = build()
    if has_adapters:
        stock = peft.get_peft_model(
            stock, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        )
    tokens = torch.randint(2, 50, (8, 9))
    labels = tokens.masked_fill(torch.arange(9) < torch.arange(8)[:, None], -100)
    data = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=device.type == "cpu",
            max_steps=4,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            optim="sgd",
            learning_rate=0.3,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            **({precision: True} if precision else {}),
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        with Dispatched() as dispatched:
            trainer.train()
        curve = [[x["loss"], x["grad_norm"]] for x in trainer.state.log_history if "loss" in x]
        return curve, dispatched.counts[WITHOUT_LOGITS], trainer.evaluate(data)["eval_loss"]

    actual, expected = train(patched(stock)), train(stock)
    assert (len(actual[0]), actual[1]) == (4, 8)
    tolerance = 0.03 if precision else 1e-4
    torch.testing.assert_close(actual[::2], expected[::2], rtol=tolerance, atol=0)
