"""Reading a sampled turn, against transformers' parse_response as TRL calls it."""

import random
import re

import pytest
from support.episodes import published_template
from support.text_probe import ask
from support.tiny_tokenizers import tiny_tokenizer
from trl.chat_template_utils import add_response_schema, parse_response

TEXT = ["Hi", " ", "\n", "é ", "{", "}", "<", '"', "a b", "<think>", "</think>"]
VALUES = ["1", "-2.5", '"x"', '"}"', "[1, {}]", "null", "true", "x y", "", '{"a": "é"}']


def tags(draw):
    inside = draw.choice(
        [
            '"name": "f"',
            '"name": "g", "arguments": {"x": %s}',
            '"name": 3',
            '"name": "f", "arguments": %s',
        ]
    )
    return "<tool_call>\n{" + inside.replace("%s", draw.choice(VALUES)) + "}\n</tool_call>"


def xml(draw):
    parameters = (
        f"<parameter={draw.choice('xy')}>\n{draw.choice(VALUES)}\n</parameter>\n"
        for _ in range(draw.randrange(3))
    )
    return f"<tool_call>\n<function=f>\n{''.join(parameters)}</function>\n</tool_call>"


def bare(draw):
    return '{"name": "f", "parameters": {"x": ' + draw.choice(VALUES) + "}}"


def draw_turn(draw, call):
    text = "".join(
        call(draw) if draw.random() < 0.5 else draw.choice(TEXT)
        for _ in range(draw.randrange(1, 5))
    )
    at = draw.randrange(len(text) + 1)
    return draw.choice([text, text, text[:at], text[:at] + text[at + 1 :]])


def saved(folder, family, template):
    tokenizer, _ = tiny_tokenizer(family)
    tokenizer.chat_template = published_template(template).read_text()
    tokenizer.save_pretrained(folder)
    return add_response_schema(tokenizer)


@pytest.mark.parametrize(
    ("family", "template", "call"),
    [("qwen3", "qwen3", tags), ("qwen3", "qwen3_5_think", xml), ("llama3", "llama3_1", bare)],
)
def test_random_turns_are_read_as_transformers_reads_them(tmp_path, family, template, call):
    tokenizer, draw = saved(tmp_path, family, template), random.Random(0)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "a"}], add_generation_prompt=True
    )["input_ids"]
    in_thought = tokenizer.decode(prompt).rstrip().endswith("<think>")
    turns = [
        (
            "</think>" * (in_thought and draw.random() < 0.8) + draw_turn(draw, call),
            draw.random() < 0.8,
        )
        for _ in range(1500)
    ]
    requests = [{"parse": text, "ended": ended, "in_thought": in_thought} for text, ended in turns]
    kinds = []
    for (text, ended), (ours,) in zip(turns, ask(tmp_path, requests), strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False) + [tokenizer.eos_token_id] * ended
        # TRL fails on a turn of no tokens, and takes the end token's ">" for that of an open tag.
        if not ids or (ended and re.search(r"<(function|parameter)=[^>]*$", text)):
            continue
        theirs = parse_response(tokenizer, ids, prefix=prompt)
        # transformers leaves the end token in a thought that is never closed.
        thought = theirs.pop("reasoning_content", "").removesuffix(tokenizer.eos_token).strip()
        theirs |= {"reasoning_content": thought} if thought else {}
        assert (ours or {"role": "assistant", "content": text}) == theirs, (text, ended)
        kinds.append("malformed" if ours is None else "tool_calls" in ours)
    assert min(kinds.count(True), kinds.count(False)) > 100
    assert kinds.count("malformed") > 100 or call is xml


def test_a_schema_keeps_an_xml_value_as_text(tmp_path):
    saved(tmp_path, "qwen3", "qwen3_5_think")
    tools = [{"function": {"name": "f", "parameters": {"properties": {"x": {"type": "string"}}}}}]
    text = (
        "<tool_call><function=f><parameter=x>12</parameter><parameter=y>12</parameter></tool_call>"
    )
    [[message]] = ask(
        tmp_path, [{"parse": text, "ended": True, "in_thought": False, "tools": tools}]
    )
    assert message["tool_calls"][0]["function"]["arguments"] == {"x": "12", "y": 12}
