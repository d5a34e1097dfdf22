"""The language models inside multimodal ones, after a prompt with an image."""

import copy

import pytest
import torch
import transformers

import singe_ops
from tests.transformers_integration.generation.support import on_devices
from tests.transformers_integration.models import (
    assert_same_training_step,
    config_of,
    with_random_constants,
)
from tests.transformers_integration.test_loss import (
    WITH_LOGITS,
    WITHOUT_LOGITS,
    assert_same_step,
    each_mode,
)

IMAGE = 1
_VISION = {"hidden_size": 16, "intermediate_size": 16}
_VIT = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}


def prompts(ends_in_image):
    """Each has one image of four tokens. The second is padded."""
    tokens = torch.tensor([[5, 9, 3, 1, 1, 1, 1, 6, 7], [0, 0, 3, 1, 1, 1, 1, 8, 4]])
    tokens = tokens[:, :7] if ends_in_image else tokens
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def llava(inputs, family="llama"):
    config = transformers.LlavaConfig(
        text_config=config_of(family),
        vision_config=transformers.CLIPVisionConfig(**_VISION, **_VIT),
        image_token_index=IMAGE,
        vision_feature_layer=-1,
    )
    model = transformers.LlavaForConditionalGeneration(config)
    return model, inputs | {"pixel_values": torch.randn(2, 3, 8, 8)}


def gemma3(inputs):
    config = transformers.Gemma3Config(
        text_config=config_of("gemma3", final_logit_softcapping=2.0),
        vision_config=_VISION | _VIT,
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    types = (inputs["input_ids"] == IMAGE).long()
    return model, inputs | {"pixel_values": torch.randn(2, 3, 8, 8), "token_type_ids": types}


def qwen2_5_vl(inputs):
    text = config_of("qwen2").to_dict()
    del text["model_type"]
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": 9.0,
        "mrope_section": [1, 2, 1],
    }
    vision = {"depth": 1, "num_heads": 2, "patch_size": 2, "out_hidden_size": 32, **_VISION}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text, vision_config=vision, image_token_id=IMAGE, vision_start_token_id=3
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config), inputs | {
        "pixel_values": torch.randn(2 * 16, 3 * 2 * 2 * 2),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * 2),
        "mm_token_type_ids": (inputs["input_ids"] == IMAGE).long(),
    }


def stock_patched_and_inputs(make, device, ends_in_image=False):
    stock, inputs = make(prompts(ends_in_image))
    stock = with_random_constants(stock).to(device).eval()
    patched = copy.deepcopy(stock)
    assert not [name for name in singe_ops.patch(patched).left if "language_model" in name]
    return stock, patched, {name: value.to(device) for name, value in inputs.items()}


each_model = pytest.mark.parametrize("make", [llava, gemma3, qwen2_5_vl])


@on_devices
@each_model
def test_logits_and_gradients(device, make):
    stock, patched, inputs = stock_patched_and_inputs(make, device)
    assert_same_training_step(patched, stock, inputs)


@on_devices
@each_model
@each_mode
def test_the_loss(device, make, keep_logits):
    stock, patched, inputs = stock_patched_and_inputs(make, device)
    singe_ops.patch(patched, keep_logits=keep_logits)
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["input_ids"] <= IMAGE, -100)
    op = WITH_LOGITS if keep_logits else WITHOUT_LOGITS
    assert_same_step(patched.train(), stock.train(), inputs, op)


@on_devices
@each_model
@pytest.mark.parametrize("ends_in_image", [False, True])
def test_generation(device, check, make, ends_in_image):
    stock, patched, inputs = stock_patched_and_inputs(make, device, ends_in_image)
    check(patched, stock, inputs)
    check(patched, stock, {"input_ids": inputs["input_ids"][:1, :3]})


def test_a_hook_on_the_vision_tower_is_no_obstacle(check):
    stock, patched, inputs = stock_patched_and_inputs(llava, "cpu")
    patched.model.vision_tower.register_forward_hook(lambda *_: None)
    check(patched, stock, inputs)
    patched.model.register_forward_hook(lambda *_: None)
    check(patched, stock, inputs, takes_own_loop=False)


def test_a_language_model_that_scales_its_embeddings(check):
    stock, patched, inputs = stock_patched_and_inputs(lambda x: llava(x, "granite"), "cpu")
    check(patched, stock, inputs)
