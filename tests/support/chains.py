"""Tiny models that say what a test scripts, token by token, under a published chat template."""

import torch
import transformers

from support.episodes import published_template
from support.tiny_tokenizers import tiny_tokenizer

_GEMMA4_TOKENS = ["<turn|>", "<|tool_response>", "<|turn>", "<tool_response|>", "<|think|>"]
_GEMMA4_TOKENS += ["<|channel>", "<channel|>", "<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>"]
_GEMMA4_TOKENS += ['<|"|>']


def published_tokenizer(template):
    """With the special tokens that the template's family has."""
    family = next((name for name in ("gemma4", "llama3") if template.startswith(name)), "qwen3")
    tokenizer, _ = tiny_tokenizer(family)
    tokenizer.chat_template = published_template(template).read_text()
    if family == "gemma4":
        tokenizer.add_tokens(_GEMMA4_TOKENS, special_tokens=True)
        tokenizer.eos_token = "<turn|>"
    return tokenizer


def chain_model(folder, template, *chains):
    """Each token of a chain is followed by the next, and the last by the end token, unless it is
    None. A first None stands for any token that is in no chain. At a fork, it draws lots."""
    tokenizer = published_tokenizer(template)
    links = [
        pair
        for chain in chains
        for pair in zip(chain, [*chain[1:], tokenizer.eos_token], strict=True)
    ]
    links = [(a, b) for a, b in links if b is not None and (a, b) != (None, tokenizer.eos_token)]
    tokens = sorted({before for before, _ in links} - {None})
    tokenizer.add_tokens([token for token in tokens if token not in tokenizer.get_vocab()])
    ends = [t for t in (tokenizer.eos_token, "<|tool_response>") if t in tokenizer.get_vocab()]
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=16384,
        bos_token_id=None,
        eos_token_id=tokenizer.convert_tokens_to_ids(ends),
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    embedding, head, layer = model.model.embed_tokens, model.lm_head, model.model.layers[0]
    place = {token: index for index, token in enumerate([None, *tokens])}
    with torch.no_grad():
        for module in (embedding, head, layer.self_attn.o_proj, layer.mlp.down_proj):
            module.weight.zero_()
        embedding.weight[:, 0] = 100
        for token in tokens:
            embedding.weight[tokenizer.convert_tokens_to_ids(token)] = (
                100 * torch.eye(64)[place[token]]
            )
        for before, after in links:
            head.weight[tokenizer.convert_tokens_to_ids(after), place[before]] = 5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
