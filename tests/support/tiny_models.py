"""Tiny random checkpoints of each supported family, saved by transformers itself."""

import math
from pathlib import Path

import torch
import transformers

from support.tiny_tokenizers import tiny_tokenizer

TEXT_FAMILIES = (
    *("llama", "llama3", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"),
    *("gemma2", "gemma3", "gemma4", "gemma4_moe"),
)
VISION_FAMILIES = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe", "gemma3_vision")
FAMILIES = TEXT_FAMILIES + VISION_FAMILIES

# Rows of the embedding that no token uses.
SPARE_ROWS = 5
# Areas: an image gives 4 to 64 tokens.
MIN_PIXELS = 64 * 64
MAX_PIXELS = 256 * 256
GEMMA_IMAGE_TOKENS = 16  # More than its window.

# Heads times head_dim differs from the hidden size, so that mixing the two up shows.
_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
}


_ADD_ONE = ("Gemma2RMSNorm", "Gemma3RMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm")


def _rope(theta, **scaling):
    return {"rope_type": "default", "rope_theta": theta, **scaling}


def _family_settings(family):
    """Returns the config class and the settings that set the family apart."""
    gemma = {"sliding_window": 8, "query_pre_attn_scalar": 24, "tie_word_embeddings": True}
    # With these, some frequencies are kept, some blended and some divided.
    llama3_rope = _rope(
        5e5,
        rope_type="llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=64,
    )
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    qwen3_5 = {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 24,
        "rope_parameters": _rope(1e3, partial_rotary_factor=0.25, mrope_section=[2, 1, 1]),
    }
    gemma4 = {
        "sliding_window": 8,
        "global_head_dim": 48,
        "final_logit_softcapping": 3.0,
        "num_hidden_layers": 5,
        "layer_types": [
            f"{kind}_attention" for kind in ("sliding", "full", "sliding", "full", "full")
        ],
    }
    family = family.removesuffix("_text").removesuffix("_vision")
    return {
        "qwen3_moe": (
            "Qwen3MoeConfig",
            {**experts, "num_hidden_layers": 3, "mlp_only_layers": [1]},
        ),
        "qwen3_5": ("Qwen3_5TextConfig", qwen3_5),
        "qwen3_5_moe": (
            "Qwen3_5MoeTextConfig",
            {**qwen3_5, **experts, "shared_expert_intermediate_size": 40},
        ),
        "qwen2_5_vl": (
            None,
            {"rope_parameters": _rope(1e3, mrope_section=[2, 3, 3]), "head_dim": 16},
        ),
        # As E2B, and as 26B-A4B.
        "gemma4": (
            "Gemma4TextConfig",
            {
                **gemma4,
                "hidden_size_per_layer_input": 16,
                "num_kv_shared_layers": 3,
                "use_double_wide_mlp": True,
            },
        ),
        "gemma4_moe": (
            "Gemma4TextConfig",
            {
                **gemma4,
                "num_hidden_layers": 2,
                "layer_types": gemma4["layer_types"][:2],
                "hidden_size_per_layer_input": 0,
                "attention_k_eq_v": True,
                "num_global_key_value_heads": 1,
                "enable_moe_block": True,
                "num_experts": 6,
                "top_k_experts": 2,
                "moe_intermediate_size": 24,
            },
        ),
        "llama": ("LlamaConfig", {"rope_parameters": _rope(1e5), "tie_word_embeddings": True}),
        "llama3": ("LlamaConfig", {"rope_parameters": llama3_rope, "tie_word_embeddings": False}),
        "qwen2": ("Qwen2Config", {"rope_parameters": _rope(1e6), "tie_word_embeddings": True}),
        "qwen3": ("Qwen3Config", {"rope_parameters": _rope(1e6), "tie_word_embeddings": False}),
        "gemma2": (
            "Gemma2Config",
            {**gemma, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        ),
        "gemma3": (
            "Gemma3TextConfig",
            {
                **gemma,
                "num_hidden_layers": 3,
                "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
                "rope_parameters": {
                    "sliding_attention": _rope(1e2),
                    "full_attention": _rope(1e4, rope_type="linear", factor=2.0),
                },
            },
        ),
        "qwen3_vl": (
            "Qwen3VLTextConfig",
            {
                "num_hidden_layers": 3,
                "rope_parameters": _rope(1e3, mrope_section=[6, 5, 5], mrope_interleaved=True),
            },
        ),
    }[family]


def _vision_language_config(family, text, tokenizer, tower_overrides, tied):
    token = tokenizer.convert_tokens_to_ids
    if family == "gemma3_vision":
        tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
        tower |= {"num_attention_heads": 2, "image_size": 56, "patch_size": 7}
        return transformers.Gemma3Config(
            text_config=text,
            vision_config={**tower, "vision_use_head": False, **tower_overrides},
            mm_tokens_per_image=GEMMA_IMAGE_TOKENS,
            boi_token_index=token("<start_of_image>"),
            eoi_token_index=token("<end_of_image>"),
            image_token_index=token("<image_soft_token>"),
        )
    name, own = {
        "qwen2_5_vl": ("Qwen2_5_VL", {"window_size": 56, "fullatt_block_indexes": [1]}),
        "qwen3_vl": (
            "Qwen3VL",
            {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]},
        ),
        "qwen3_5": ("Qwen3_5", {"num_position_embeddings": 36}),
        "qwen3_5_moe": ("Qwen3_5Moe", {"num_position_embeddings": 36}),
    }[family]
    tower = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
    return getattr(transformers, f"{name}Config")(
        text_config=text,
        vision_config={**tower, **own, "out_hidden_size": text["hidden_size"], **tower_overrides},
        image_token_id=token("<|image_pad|>"),
        video_token_id=token("<|video_pad|>"),
        vision_start_token_id=token("<|vision_start|>"),
        vision_end_token_id=token("<|vision_end|>"),
        tie_word_embeddings=tied,
    )


def _processor(family, tokenizer):
    text = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    if family == "gemma3_vision":
        images = transformers.Gemma3ImageProcessor(size={"height": 56, "width": 56})
        return transformers.Gemma3Processor(images, **text, image_seq_length=GEMMA_IMAGE_TOKENS)
    patches = {"size": {"shortest_edge": MIN_PIXELS, "longest_edge": MAX_PIXELS}}
    if family == "qwen2_5_vl":
        return transformers.Qwen2_5_VLProcessor(
            image_processor=transformers.Qwen2VLImageProcessor(**patches),
            video_processor=transformers.Qwen2VLVideoProcessor(**patches),
            **text,
        )
    patches |= {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    patches |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    return transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**patches),
        video_processor=transformers.Qwen3VLVideoProcessor(**patches),
        **text,
    )


@torch.no_grad()
def _randomise(model, seed):
    """Keeps activations near 1, so that every weight, norm and bias moves the logits."""
    generator = torch.Generator().manual_seed(seed)
    scalars = [item for item in model.named_buffers() if item[0].endswith("layer_scalar")]
    for name, parameter in [*model.named_parameters(), *scalars]:
        norms_add_one = type(model.get_submodule(name.rpartition(".")[0])).__name__ in _ADD_ONE
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith(".bias"):
            parameter.copy_(0.2 * noise)
        elif name.endswith("A_log"):  # A state that died at once would hide any fault in it.
            parameter.copy_(0.5 * noise + math.log(0.01))
        elif name.endswith("q_norm.weight") and "Gemma4" in type(model).__name__:
            parameter.copy_(0.04 * noise + 0.2)  # Its scores have no scale of their own.
        elif ".experts." in name:
            parameter.copy_(noise / parameter.shape[-1] ** 0.5)
        elif parameter.ndim == 1:
            parameter.copy_(0.2 * noise + (0 if norms_add_one else 1))
        elif "pos_embed" in name:
            parameter.copy_(0.5 * noise)
        else:
            parameter.copy_(noise / parameter[0].numel() ** 0.5)


def tiny_model(family, folder, seed=0, **config_overrides) -> Path:
    """Saves a float32 checkpoint with its tokenizer and chat template, and returns its folder.

    The overrides go to the decoder's config. With a tower, `vision_config` holds the tower's.
    """
    folder = Path(folder)
    tokenizer, end_ids = tiny_tokenizer(family)
    config_class, own_settings = _family_settings(family)
    tower_overrides = config_overrides.pop("vision_config", {})
    settings = {
        **_DECODER,
        **own_settings,
        "vocab_size": len(tokenizer) + SPARE_ROWS,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": end_ids[0],
        "pad_token_id": None,
        **config_overrides,
    }
    if family.startswith("gemma4"):
        settings["vocab_size_per_layer_input"] = settings["vocab_size"]
    if family in VISION_FAMILIES:
        tied = settings.pop("tie_word_embeddings", True)
        config = _vision_language_config(family, settings, tokenizer, tower_overrides, tied)
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    else:
        config = getattr(transformers, config_class)(**settings)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    _randomise(model, seed)
    model.generation_config.eos_token_id = config_overrides.get("eos_token_id", end_ids)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if family in VISION_FAMILIES:
        _processor(family, tokenizer).save_pretrained(folder)
    return folder


def load_reference(folder):
    """Loads a checkpoint in transformers, in float32 and with the attention that has soft-caps."""
    vision = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    auto = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
