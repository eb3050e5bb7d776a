"""Tiny models that call tools, and what their episodes' loss should be."""

import importlib.metadata
import json
import textwrap
from pathlib import Path

import pytest
import torch
import transformers

from support.reference import advantages
from support.tiny_models import load_reference, tiny_model
from support.training import write_job

TEMPLATES = {
    "qwen3": "qwen3",
    "qwen3_vl": "qwen3_vl",
    "llama3": "llama3_1",
    "qwen3_5_text": "qwen3_5_nothink",
}
ROWS = [{"prompt": [{"role": "user", "content": f"Look {n}."}], "n": n} for n in range(4)]
# The tool that `calling_model` calls. Its reply grows with its argument.
LOOK = '''
    def look(x: int) -> str:
        """Looks.

        Args:
            x: Where.
        """
        return "a door, " * 9 * x
'''


def call_text(family, name, arguments):
    if family == "llama3":
        return json.dumps({"name": name, "parameters": arguments})
    if family == "qwen3_5_text":
        given = "".join(
            f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items()
        )
        return f"<tool_call>\n<function={name}>\n{given}</function>\n</tool_call>"
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def published_template(name):
    """The path of one of those that TRL ships."""
    trl = next(iter(importlib.metadata.distributions(name="trl")), None)
    if trl is None:
        pytest.skip("TRL is not installed")
    return Path(trl.locate_file(f"trl/chat_templates/{name}.jinja"))


def calling_model(family, folder, calls=(("look", {"x": 1}), ("look", {"x": 2})), letters="th"):
    return scripted_model(family, folder, [call_text(family, *call) for call in calls], letters)


def scripted_model(family, folder, texts, letters="th"):
    """A random model with the family's published template, which draws only a few tokens: the end,
    the letters, and for each of `texts` one that spells it whole."""
    tiny_model(family, folder, tie_word_embeddings=False)
    load = transformers.AutoProcessor if "vl" in family else transformers.AutoTokenizer
    processor = load.from_pretrained(folder)
    tokenizer = getattr(processor, "tokenizer", processor)
    tokenizer.add_tokens(texts)
    processor.chat_template = tokenizer.chat_template = published_template(
        TEMPLATES[family]
    ).read_text()
    processor.save_pretrained(folder)
    model = load_reference(folder)
    with torch.no_grad():
        # The first dimension of the hidden state stays positive, so its column acts as a bias.
        model.get_input_embeddings().weight[:, 0] = 8
        head = model.get_output_embeddings().weight
        head.mul_(0.5)[:, 0] = -20
        head[tokenizer.convert_tokens_to_ids([*texts, *letters]), 0] = 0
        head[tokenizer.eos_token_id, 0] = 0.2
    model.save_pretrained(folder)
    return folder


def write_episode_job(folder, model, code, rows=ROWS, **settings):
    """With `code` as play.py."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    (Path(folder) / "play.py").write_text(textwrap.dedent(code))
    return write_job(
        folder, model, rows, **{"max_steps": 1, "max_completion_length": 300, **settings}
    )


def turns_of(line):
    """The runs of sampled ids."""
    turns, before = [], 0
    for token, mask in zip(line["completion_ids"], line["completion_mask"], strict=True):
        if mask and not before:
            turns.append([])
        if mask:
            turns[-1].append(token)
        before = mask
    return turns


def episodes_of(lines):
    return [line for line in lines if line["branch"] == 0]


def policy_gradient(policy, lines, pixels=lambda line: None):
    """Of the on-policy dapo loss. Also checks the sampler's log-probs."""
    episodes = episodes_of(lines)
    gain = dict(
        zip([(e["serial"], e["sample"]) for e in episodes], advantages(episodes), strict=True)
    )
    loss = 0
    for line in lines:
        mask = torch.tensor(line["completion_mask"], dtype=torch.bool)
        logprobs = policy.logprobs(line, pixels=pixels(line))[mask]
        torch.testing.assert_close(
            logprobs.detach(), torch.tensor(line["logprobs"])[mask], atol=1e-4, rtol=0
        )
        loss = loss - gain[line["serial"], line["sample"]] * logprobs.sum()
    return policy.gradient(loss / sum(sum(line["completion_mask"]) for line in lines))
