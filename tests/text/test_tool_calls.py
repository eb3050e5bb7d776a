"""Reading a sampled turn, against transformers' parse_response as TRL calls it."""

import json
import random
import re

import pytest
from support.chains import published_tokenizer
from support.text_probe import ask
from trl.chat_template_utils import add_response_schema, parse_response

TEXT = ["Hi", " ", "\n", "é ", "{", "}", "<", '"', "a b"]
VALUES = ["1", "-2.5", '"x"', '"}"', "[1, {}]", "null", "true", "x y", "", '{"a": "é"}']
# An untyped value is where the two differ: transformers leaves all of them as text.
TYPES = {"x": {"type": ["integer", "boolean", "null", "array", "object"]}, "y": {"type": "string"}}


def tool(properties, **more):
    parameters = {"type": "object", "properties": properties, **more}
    return {
        "type": "function",
        "function": {"name": "f", "description": "", "parameters": parameters},
    }


def read(folder, texts, **settings):
    """The messages, with the arguments that tools get."""
    messages = []
    for message, exact in ask(folder, [{"parse": text, **settings} for text in texts]):
        for call, arguments in zip(message.get("tool_calls", []), exact, strict=True):
            call["function"]["arguments"] = json.loads(arguments)
        messages.append(message)
    return messages


def arguments_of(message):
    return [call["function"]["arguments"] for call in message.get("tool_calls", [])]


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


def gemma(draw):
    value = draw.choice(VALUES).replace('"', '<|"|>')
    return (
        "<|tool_call>call:f{" + draw.choice(["", f"x:{value}", f"x:1,y:{value}"]) + "}<tool_call|>"
    )


def saved(folder, template):
    tokenizer = published_tokenizer(template)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize(
    ("template", "call", "thought"),
    [
        ("qwen3", tags, "<think>\n%s\n</think>\n\n"),
        ("qwen3_5_think", xml, "%s\n</think>\n\n"),
        ("llama3_1", bare, ""),
        ("gemma4", gemma, "<|channel>thought\n%s\n<channel|>"),
    ],
)
def test_random_turns_are_read_as_transformers_reads_them(tmp_path, template, call, thought):
    tokenizer, draw = add_response_schema(saved(tmp_path, template)), random.Random(0)
    question, tools = [{"role": "user", "content": "a"}], [tool(TYPES)]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]

    def pieces():
        count = draw.randrange(1, 5)
        return "".join(
            call(draw) if draw.random() < 0.5 else draw.choice(TEXT) for _ in range(count)
        )

    turns = [(thought.replace("%s", pieces()), "." + pieces()) for _ in range(600)]
    texts = [
        (begun + rest)[: None if n % 9 else -len(rest) // 2]
        for n, (begun, rest) in enumerate(turns)
    ]
    ours = read(tmp_path, texts, prompt=tokenizer.decode(prompt), tools=tools)
    kinds = []
    for (begun, _), text, message in zip(turns, texts, ours, strict=True):
        # transformers takes no space after Llama's call.
        written = text.rstrip() if call is bare and "tool_calls" in message else text
        ids = [*tokenizer.encode(written, add_special_tokens=False), tokenizer.eos_token_id]
        theirs = parse_response(tokenizer, ids, prefix=prompt, tools=tools)
        if not theirs.get("reasoning_content"):
            theirs.pop("reasoning_content", None)
        # It also hands a number to a parameter whose schema says string.
        for arguments in arguments_of(theirs):
            if isinstance(arguments, dict) and type(arguments.get("y")) in (int, float):
                arguments["y"] = json.dumps(arguments["y"])
        # A call that is malformed or unfinished is text, and does not undo the thought before it.
        is_text = theirs["content"] == tokenizer.decode(ids, skip_special_tokens=True)
        is_cut = call is xml and re.search(
            r"<tool_call>((?!</tool_call>).)*$", text[len(begun) :], re.S
        )
        if is_text or is_cut:
            assert message["content"] == text[len(begun) :] or is_cut, text
            assert "tool_calls" not in message or is_cut, text
        else:
            assert message == theirs, text
        kinds.append("tool_calls" in message)
    assert min(kinds.count(True), kinds.count(False)) > 50


SCHEMAS_AND_VALUES = [
    (
        {"type": "string"},
        ["    if x:\n        y\n", "\n\n", "", "12", "None", "False", '"q"', "é\\n"],
    ),
    ({"type": "string"}, ["a </parameter> b", "</tool_call>", "<think>", "{x:1}, }", "it's"]),
    ({"type": "boolean"}, [True, False]),
    ({"type": "boolean", "nullable": True}, [False, None]),
    ({"type": "integer"}, [0, -7, 2**63, -(10**30) - 1]),
    ({"type": "number"}, [1.5, -2e-9, 3]),
    ({"type": "array", "items": {"type": "string"}}, [[], ["1", "it's", 'a "b"', "\n\x07"]]),
    ({"type": "array"}, [[True, None, [1.5, {"k": False}]]]),
    ({"type": "object"}, [{}, {"a": {"b": [10**25, "x"]}}]),
    ({"anyOf": [{"type": "string"}, {"type": "null"}]}, ["12", " a ", None]),
    ({"oneOf": [{"type": "boolean"}, {"type": "integer"}]}, [False, 1, 0]),
    ({"enum": ["1", "None", 2]}, ["1", "None", 2]),
    ({"const": "0"}, ["0"]),
    ({"allOf": [{"$ref": "#/$defs/Zip"}]}, ["75001"]),
    ({}, [False, None, 3, [1], "some words"]),
]
CALLING = ["qwen2_5", "qwen3", "qwen3_vl", "qwen3_thinking_2507", "llama3_1", "llama3_2"]
CALLING += ["qwen3_coder", "qwen3_coder_v2", "qwen3_5_think", "qwen3_6", "gemma4", "gemma4_v10"]


@pytest.mark.parametrize("template", CALLING)
def test_a_call_that_a_published_template_writes_is_read_back_exactly(tmp_path, template):
    tokenizer = saved(tmp_path, template)
    question = [{"role": "user", "content": "a"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    header = re.search(r"(assistant|model)(<\|end_header_id\|>\n)?\n(?!.*assistant)", prompt, re.S)
    schemas = {f"p{n}": schema for n, (schema, _) in enumerate(SCHEMAS_AND_VALUES)}
    tools = [tool(schemas, **{"$defs": {"Zip": {"type": "string"}}})]
    calls = [
        {f"p{n}": values[turn % len(values)] for n, (_, values) in enumerate(SCHEMAS_AND_VALUES)}
        for turn in range(8)
    ]
    texts = []
    for arguments in calls:
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        chat = [*question, {"role": "assistant", "content": "", "tool_calls": [call]}]
        written = tokenizer.apply_chat_template(chat, tokenize=False)[header.end() :]
        texts.append(re.sub(r"(<\|im_end\|>|<\|eot_id\|>|<\|tool_response>)\s*$", "", written))
    for arguments, message in zip(calls, read(tmp_path, texts, tools=tools), strict=True):
        assert json.dumps(arguments_of(message), sort_keys=True) == json.dumps(
            [arguments], sort_keys=True
        )
        assert message["content"] == ""


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "bool"}, "FALSE", False),
        ({"type": "BOOLEAN"}, " no ", False),
        ({"type": "boolean"}, "0", False),
        ({"type": "boolean"}, '"false"', False),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, "3.5", "3.5"),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "array", "items": {"type": "boolean"}}, "('False', True,)", [False, True]),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"$ref": "#/properties/x"}, "12", 12),
        ({"type": "array", "items": {"type": "string"}}, "[1, 2.5]", ["1", "2.5"]),
        ({"type": "array", "items": {"type": "string"}}, f"[{10**22}]", [str(10**22)]),
        (
            {"type": "array", "prefixItems": [{"type": "integer"}, {"type": "boolean"}]},
            '["1", "False"]',
            [1, False],
        ),
    ],
)
def test_other_spellings_take_the_schemas_type(tmp_path, schema, text, value):
    saved(tmp_path, "qwen3_5_think")
    call = f"<tool_call><function=f><parameter=x>{text}</parameter></function></tool_call>"
    (message,) = read(tmp_path, [call], tools=[tool({"x": schema})])
    assert json.dumps(arguments_of(message)) == json.dumps([{"x": value}])


def test_llamas_other_ways_to_write_a_call_are_read(tmp_path):
    saved(tmp_path, "llama3_1")
    one = '{"name": "f", "parameters": {"x": false}}'
    counts = {
        '{"type": "function", "name": "f", "parameters": {"x": "False"}}': 1,
        '{"type": "function", "function": {"name": "f", "arguments": "{\\"x\\": false}"}}': 1,
        '{\n  "parameters": {"x": false},\n  "name": "f"\n}\n': 1,
        f"{one}; {one}": 2,
        f"<think>{one}</think>No.": 0,
        '{"name": "Ann", "role": "nurse"}': 0,
    }
    messages = read(tmp_path, counts, tools=[tool({"x": {"type": "boolean"}})])
    assert [*map(arguments_of, messages)] == [[{"x": False}] * n for n in counts.values()]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("qwen3", '<tool_call>\n{"name": "f", "arguments": {"x": 12, "y": "ab"}}\n</tool_call>'),
        ("llama3_1", '{"name": "f", "parameters": {"x": 12, "y": "ab"}}'),
        ("gemma4", '<|tool_call>call:f{x:12,y:<|"|>ab<|"|>}<tool_call|>'),
        (
            "qwen3_coder",
            "<tool_call>\n<function=f>\n<parameter=x>\n12\n</parameter>\n"
            "<parameter=y>\nab\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
)
@pytest.mark.parametrize("ended", [False, True])
def test_a_call_that_is_cut_short_never_runs_with_a_part_of_its_arguments(
    tmp_path, template, text, ended
):
    saved(tmp_path, template)
    cuts = [text[:size] for size in range(len(text))]
    for cut, message in zip(
        cuts, read(tmp_path, cuts, ended=ended, tools=[tool(TYPES)]), strict=True
    ):
        assert (
            arguments_of(message) == [{"x": 12, "y": "ab"}]
            or message["content"].strip() == cut.strip()
        )


def test_what_is_settled_of_a_growing_answer_begins_the_whole(tmp_path):
    saved(tmp_path, "qwen3")
    draw = random.Random(0)
    marks = ["<think>", "</think>", "<|channel>thought\n", "<|channel>", "<channel|>", "[THINK]"]
    pieces = [*marks, "\n", "\n\n", " ", "  a", "12", "<", "th", "<th", "["]
    requests = [
        {
            "parse": "".join(draw.choices(pieces, k=draw.randrange(9))),
            "prompt": draw.choice(["", "", "<think>\n", "<|channel>thought\n"]),
            "growing": True,
        }
        for _ in range(2000)
    ]
    for request, (*growing, whole) in zip(requests, ask(tmp_path, requests), strict=True):
        for field in ("content", "reasoning_content"):
            assert all(whole.get(field, "").startswith(m.get(field, "")) for m in growing), request
        if not request["prompt"] and not any(mark in request["parse"] for mark in marks):
            assert whole == {"role": "assistant", "content": request["parse"]}
