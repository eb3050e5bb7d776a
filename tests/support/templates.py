"""Tiny checkpoints that go with published chat templates, and their rows' targets as text."""

import itertools
import json
import re
from pathlib import Path

from support.episodes import published_template
from support.tiny_tokenizers import tiny_tokenizer

# As the published models have them. The first that a template writes is its model's eos_token.
_ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
    *("<｜end▁of▁sentence｜>", "<|return|>", "<|call|>"),
)
_CONTROL = r"<[|｜][\w▁]+[|｜]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]"


def all_template_names():
    return sorted(path.stem for path in published_template("qwen3").parent.glob("*.jinja"))


def tokenizer_for(names, family="qwen3"):
    """The family's, with the templates' control tokens. Also returns the ids that end an answer."""
    tokenizer, _ = tiny_tokenizer(family)
    source = "".join(published_template(name).read_text() for name in names)
    tokenizer.add_tokens(sorted(set(re.findall(_CONTROL, source))), special_tokens=True)
    ends = [end for end in _ENDS if end in source] or [tokenizer.eos_token]
    tokenizer.eos_token = ends[0]
    tokenizer.bos_token = tokenizer.bos_token or tokenizer.pad_token
    tokenizer.chat_template = published_template(names[0]).read_text()
    return tokenizer, tokenizer.convert_tokens_to_ids(ends)


def model_for(name, folder, family="qwen3", **config):
    """A random checkpoint with this published template as its own."""
    from support.tiny_models import tiny_model

    tokenizer, ends = tokenizer_for([name], family)
    tiny_model(family, folder, vocab_size=len(tokenizer), eos_token_id=ends, **config)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def without_weights(tokenizer, ends, model, folder):
    """As much of a checkpoint as reading rows takes: `model`'s config, for this tokenizer."""
    tokenizer.save_pretrained(folder)
    config = json.loads((model / "config.json").read_text())
    config |= {"vocab_size": len(tokenizer), "eos_token_id": ends}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def target_runs(prompt):
    """For each run of targets in the data driver's answer: the ids before it, and its own."""
    assert "error" not in prompt, prompt
    runs = []
    for sequence in prompt["sequences"]:
        places = enumerate(sequence["targets"])
        for _, run in itertools.groupby(places, lambda pair: pair[1] - pair[0]):
            begin, *_ = own = [place for _, place in run]
            runs.append((sequence["ids"][:begin], sequence["ids"][begin : own[-1] + 1]))
    return runs
