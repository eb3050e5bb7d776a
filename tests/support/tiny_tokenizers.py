"""Small tokenizers that are built from the same parts as each family's published one."""

import json

import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

_CORPUS = """\
What is the total on this form? The total is 12, and the name is on the first line.
Read the form and answer with the number alone. Think first, then give the answer.
system user assistant model: you are a helpful assistant. What is 3 + 4? It's 7.
A café in Zürich sold 250 tables in 2024; they're able to label about 100 of them.
"""
_MERGES = 60
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_CONTENT = """\
{% macro show(content) %}
  {% if content is string %}
    {{- content -}}
  {% else %}
    {% for part in content %}
      {% if part.type == 'image' %}
        {{- 'IMAGE' -}}
      {% else %}
        {{- part.text -}}
      {% endif %}
    {% endfor %}
  {% endif %}
{% endmacro %}
"""
_CHATML = """\
{% for turn in messages %}
<|im_start|>{{ turn.role }}
{{ show(turn.content) }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% if enable_thinking is false %}
<think></think>
{% endif %}
{% endif %}
"""
_LLAMA3 = """\
{% macro header(role) %}<|start_header_id|>{{ role }}<|end_header_id|>{{ '\\n\\n' }}{% endmacro %}
{{- bos_token -}}
{% for turn in messages %}{{ header(turn.role) ~ show(turn.content) | trim }}<|eot_id|>{% endfor %}
{{- header('assistant') if add_generation_prompt }}
"""
_GEMMA = """\
{{- bos_token -}}
{% for turn in messages %}
<start_of_turn>{{ 'model' if turn.role == 'assistant' else turn.role }}
{{ show(turn.content) | trim }}<end_of_turn>
{% endfor %}
{% if add_generation_prompt %}
<start_of_turn>model
{% endif %}
"""


_GEMMA_IMAGES = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}


def _train(tokenizer, alphabet):
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + _MERGES, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS.splitlines(), trainer)


def _byte_level(splitter, *, use_regex=False, ignore_merges=False):
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    to_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.pre_tokenizer = pre.Sequence([splitter, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    _train(tokenizer, pre.ByteLevel.alphabet())
    return tokenizer


def _words(digits, marks=False):
    """With `marks`, combining marks belong to words, as in Qwen3.5."""
    pattern = _WORDS.replace("DIGITS", digits)
    if marks:
        pattern = pattern.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
    return pre.Split(Regex(pattern), "isolated")


def _begin_with(tokenizer, token):
    return processors.TemplateProcessing(
        single=f"{token} $A", special_tokens=[(token, tokenizer.token_to_id(token))]
    )


def _smollm2():
    tokenizer = _byte_level(pre.Digits(individual_digits=True), use_regex=True)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    names = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    return tokenizer, names, _CHATML, ["<|im_end|>"]


def _llama3():
    tokenizer = _byte_level(_words(r"\p{N}{1,3}"), ignore_merges=True)
    begin, ends = "<|begin_of_text|>", ["<|eot_id|>", "<|end_of_text|>"]
    tokenizer.add_special_tokens([begin, *ends, "<|start_header_id|>", "<|end_header_id|>"])
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(trim_offsets=False), _begin_with(tokenizer, begin)]
    )
    return (
        tokenizer,
        {"bos_token": begin, "eos_token": ends[0], "pad_token": ends[1]},
        _LLAMA3,
        ends,
    )


def _qwen(marks=False):
    tokenizer = _byte_level(_words(r"\p{N}", marks))
    tokenizer.normalizer = normalizers.NFC()
    ends = ["<|im_end|>", "<|endoftext|>"]
    vision = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer.add_special_tokens([*ends, "<|im_start|>", *vision])
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer, {"eos_token": ends[0], "pad_token": ends[1]}, _CHATML, ends


def _gemma(images=False):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre.Metaspace(prepend_scheme="never")
    _train(learner, sorted(set(_CORPUS.replace(" ", "▁"))))
    learned = json.loads(learner.to_str())["model"]
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    tokenizer = Tokenizer(
        models.BPE(
            {token: index for index, token in enumerate(tokens)},
            [tuple(merge) for merge in learned["merges"]],
            unk_token="<unk>",
            fuse_unk=True,
            byte_fallback=True,
        )
    )
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens(special + (list(_GEMMA_IMAGES.values()) if images else []))
    tokenizer.post_processor = _begin_with(tokenizer, "<bos>")
    names = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    if images:
        names["extra_special_tokens"] = _GEMMA_IMAGES
    return tokenizer, names, _GEMMA, ["<eos>", "<end_of_turn>"]


def tiny_tokenizer(family):
    """Returns a transformers tokenizer with a chat template, and the ids that end a completion."""
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    if family.startswith("qwen"):
        backend, names, template, ends = _qwen(marks=family.startswith("qwen3_5"))
    elif family.startswith("gemma"):
        backend, names, template, ends = _gemma(images=family == "gemma3_vision")
        image = _GEMMA_IMAGES["boi_token"]
    else:
        backend, names, template, ends = {"llama": _smollm2, "llama3": _llama3}[family]()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=_CONTENT.replace("IMAGE", image) + template, **names
    )
    return tokenizer, tokenizer.convert_tokens_to_ids(ends)
