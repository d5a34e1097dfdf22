"""Builds a tiny random model of any causal model type that transformers lists."""

import contextlib
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 64

_LAYERS = 3
_MAX_PARAMETERS = 20_000_000

# A config's number is replaced if it has one of these names.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd embedding_size emb_dim embed_dim word_embed_proj_dim lru_width",
    48: "intermediate_size ffn_dim n_inner d_inner d_ff dff decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size kv_lora_rank q_lora_rank mamba_d_head index_head_dim indexer_head_dim",
    8: "head_dim d_head global_head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim state_size "
    "mamba_d_state linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input "
    "mamba_chunk_size chunk_size num_experts num_local_experts n_routed_experts moe_num_experts",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads mamba_n_heads linear_num_value_heads rotary_dim index_n_heads "
    "indexer_n_heads indexer_budget",
    _LAYERS: "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers depth",
    2: "num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k moe_topk n_group "
    "indexer_compress_ratio",
    1: "topk_group first_k_dense_replace bos_token_id decoder_start_token_id indexer_kv_heads",
    0: "pad_token_id num_kv_shared_layers",
    5: "sliding_window",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}

# What the rule above cannot know.
_LATENT = {"num_key_value_heads": 4}
_OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32},
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_d_head": 16},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "mamba2": {"head_dim": 16, "n_groups": 1},
    "reformer": {
        "attn_layers": ["local"] * _LAYERS,
        "axial_pos_embds": False,
        "attention_head_size": 8,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["hybrid", "mamba", "hybrid"], "attention_head_dim": 16},
    "zaya": {"num_experts_per_tok": 1},
}


class DoesNotBuildError(Exception):
    pass


def build(model_type: str) -> Any:
    """It is in evaluation mode. Raises `DoesNotBuildError` if the stock model cannot run."""
    torch.manual_seed(0)
    try:
        config = _tiny(CONFIG_MAPPING[model_type], _OWN_SETTINGS.get(model_type, {}))
        with torch.device("meta"):
            if _from_config(config).num_parameters() > _MAX_PARAMETERS:
                raise ValueError("the config is not tiny")
        model = _from_config(config).eval()
        for parameter in model.parameters():
            if parameter.dim() == 1:  # Norms and biases start as constants, which hide mix-ups.
                parameter.data += torch.randn_like(parameter) / 4
        with torch.no_grad():
            if not model(torch.full((1, 9), 3), use_cache=False).logits.isfinite().all():
                raise ValueError("its logits are not finite")
    except Exception as error:
        raise DoesNotBuildError(f"{type(error).__name__}: {error}") from error
    return model


def _from_config(config: Any) -> Any:
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)  # type: ignore[no-untyped-call]


def _tiny(kind: Any, own_settings: dict[str, Any]) -> Any:
    return kind(**_tiny_settings(kind()) | own_settings)


def _tiny_settings(config: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if name in config.sub_configs and value is not None:
            settings[name] = _tiny_settings(value)
            with contextlib.suppress(AttributeError):
                settings[name]["model_type"] = value.model_type
        elif name in _SIZE_OF and (
            type(value) is int or name in _NEEDED or name.startswith("indexer_")
        ):
            settings[name] = _SIZE_OF[name]
        elif isinstance(value, list) and len(value) == layers and len(value) > _LAYERS:
            # One entry for each layer. The first few kinds are kept.
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            settings[name] = (kinds * _LAYERS)[:_LAYERS]
        elif name == "eos_token_id":
            settings[name] = 2
        elif name == "is_decoder":
            settings[name] = True
        elif name == "initializer_range":  # Large weights make a wrong mask or rotation show.
            settings[name] = 0.2
    if "kv_lora_rank" in settings:
        settings |= _LATENT
    return settings


# These are set even where the default is None.
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
