"""Tiny random checkpoints of each supported family, saved by transformers itself."""

from pathlib import Path

import torch
import transformers

from support.tiny_tokenizers import tiny_tokenizer

FAMILIES = ("llama", "llama3", "qwen2", "qwen3", "gemma2", "gemma3", "qwen3_vl")
TEXT_FAMILIES = FAMILIES[:-1]

# Rows of the embedding that no token uses.
SPARE_ROWS = 5
# Areas: an image gives 4 to 64 tokens.
MIN_PIXELS = 64 * 64
MAX_PIXELS = 256 * 256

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
    return {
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


def _vision_language_config(text, tokenizer, tower_overrides, tied):
    tower = {
        "depth": 3,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_heads": 2,
        "num_position_embeddings": 36,
        "deepstack_visual_indexes": [0, 1],
        "out_hidden_size": text["hidden_size"],
        **tower_overrides,
    }
    token = tokenizer.convert_tokens_to_ids
    return transformers.Qwen3VLConfig(
        text_config=text,
        vision_config=tower,
        image_token_id=token("<|image_pad|>"),
        video_token_id=token("<|video_pad|>"),
        vision_start_token_id=token("<|vision_start|>"),
        vision_end_token_id=token("<|vision_end|>"),
        tie_word_embeddings=tied,
    )


def _save_processor(tokenizer, folder):
    patches = {
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "size": {"shortest_edge": MIN_PIXELS, "longest_edge": MAX_PIXELS},
    }
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**patches),
        video_processor=transformers.Qwen3VLVideoProcessor(**patches),
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template,
    ).save_pretrained(folder)


@torch.no_grad()
def _randomise(model, seed, norms_add_one):
    """Keeps activations near 1, so that every weight, norm and bias moves the logits."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith(".bias"):
            parameter.copy_(0.2 * noise)
        elif parameter.ndim == 1:
            parameter.copy_(0.2 * noise + (0 if norms_add_one else 1))
        elif "pos_embed" in name:
            parameter.copy_(0.5 * noise)
        else:
            parameter.copy_(noise / parameter[0].numel() ** 0.5)


def tiny_model(family, folder, seed=0, **config_overrides) -> Path:
    """Saves a float32 checkpoint with its tokenizer and chat template, and returns its folder.

    The overrides go to the decoder's config. For Qwen3-VL, `vision_config` holds the tower's.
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
    if family == "qwen3_vl":
        tied = settings.pop("tie_word_embeddings", True)
        config = _vision_language_config(settings, tokenizer, tower_overrides, tied)
        model = transformers.Qwen3VLForConditionalGeneration(config)
    else:
        config = getattr(transformers, config_class)(**settings)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    _randomise(model, seed, norms_add_one=family.startswith("gemma"))
    model.generation_config.eos_token_id = config_overrides.get("eos_token_id", end_ids)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if family == "qwen3_vl":
        _save_processor(tokenizer, folder)
    return folder


def load_reference(folder):
    """Loads a checkpoint in transformers, in float32 and with the attention that has soft-caps."""
    vision = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    auto = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
