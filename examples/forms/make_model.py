"""Saves a very small Qwen3-VL with random weights. It has never seen a form, or any text."""

import argparse
import string
from pathlib import Path

import tokenizers
import torch
import transformers

END = "<|im_end|>"
VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>"
    "{% endfor %}"
)
WIDTH = 64


def make_tokenizer() -> transformers.PreTrainedTokenizerFast:
    """A token is a letter. With so few, a random model stumbles on right answers to learn from."""
    alphabet = string.ascii_letters + "?Ġ"  # The last is a space, as byte-level BPE spells it.
    vocabulary = {letter: index for index, letter in enumerate(alphabet)}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    letters.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters.decoder = tokenizers.decoders.ByteLevel()
    letters.add_special_tokens([END, *VISION_TOKENS.values()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, eos_token=END, chat_template=TEMPLATE
    )


def make_model(tokenizer: transformers.PreTrainedTokenizerFast) -> torch.nn.Module:
    layers = {
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "initializer_range": WIDTH**-0.5,
    }
    config = transformers.Qwen3VLConfig(
        text_config={
            **layers,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [6, 5, 5],
                "mrope_interleaved": True,
            },
            "vocab_size": len(tokenizer),
            "eos_token_id": tokenizer.eos_token_id,
        },
        vision_config={
            **layers,
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": WIDTH,
            "num_position_embeddings": 64,
            "deepstack_visual_indexes": [0],
        },
        tie_word_embeddings=False,
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in VISION_TOKENS.items()},
    )
    model = transformers.Qwen3VLForConditionalGeneration(config)
    # White paper, whose pixels are all 1, embeds to 0. Otherwise it would drown the ink.
    patches = model.model.visual.patch_embed.proj
    patches.bias.data = -patches.weight.data.flatten(1).sum(1)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    tokenizer = make_tokenizer()
    make_model(tokenizer).save_pretrained(args.folder)
    tokenizer.save_pretrained(args.folder)
    pixels = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    transformers.Qwen2VLImageProcessor(**pixels).save_pretrained(args.folder)


if __name__ == "__main__":
    main()
