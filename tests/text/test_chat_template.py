"""Cohort's chat templates against transformers."""

import importlib.metadata
import json
import shutil
from pathlib import Path

import pytest
from support.paths import shared
from support.text_probe import AWKWARD_TEXTS, ask, gsm8k, published
from support.tiny_tokenizers import tiny_tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

# TRL ships the published templates of Llama, Gemma, Qwen and many more.
TRL_TEMPLATES = Path(importlib.metadata.distribution("trl").locate_file("trl/chat_templates"))


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


HELLO = [turn("user", "Hello")]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": [2.5, "é"]}}}
TOOL = {
    "type": "function",
    "function": {
        "name": "add",
        "description": 'Adds "two" numbers.',
        "parameters": {
            "type": "object",
            "properties": {
                "a": {"type": "integer", "description": "The first", "default": 0},
                "b": {"type": "array", "description": "The rest", "items": {"type": "number"}},
            },
            "required": ["a"],
        },
    },
}
CHATS = [
    HELLO,
    [turn("system", " Be brief.\n"), turn("user", "\tWhat is 2 + 2? ")],
    [*HELLO, turn("assistant", "<think>\nhm\n</think>\n\nHi"), turn("user", "Again")],
    [*HELLO, turn("assistant", "Hi", reasoning_content="\nshort\n")],
    [*HELLO, *HELLO],
    [*HELLO, turn("assistant", "", tool_calls=[CALL]), turn("tool", "3"), turn("tool", "4")],
    [turn("user", [{"type": "image"}, {"type": "text", "text": " It's? "}, {"type": "image"}])],
    [turn("system", [{"type": "text", "text": "Look."}]), turn("user", [{"type": "image"}])],
    [turn("user", None)],
    [turn("user", "".join(AWKWARD_TEXTS))],
]
KWARGS = [{}, {"enable_thinking": False, "add_vision_id": True}, {"tools": [TOOL]}]


def assert_renders_alike(source):
    requests, expected = [], []
    for messages in CHATS:
        for kwargs in KWARGS:
            for generate in (True, False):
                variables = {
                    "bos_token": "<s>",
                    "eos_token": "</s>",
                    "date_string": "1 May",
                    **kwargs,
                }
                requests.append(
                    {
                        "template": source,
                        "messages": messages,
                        "kwargs": variables,
                        "add_generation_prompt": generate,
                    }
                )
                try:
                    texts, _ = render_jinja_template(
                        [messages],
                        chat_template=source,
                        add_generation_prompt=generate,
                        **variables,
                    )
                except Exception:
                    texts = [None]
                expected += texts
    assert any(expected)
    for request, ours, right in zip(requests, ask(".", requests), expected, strict=True):
        refused = isinstance(ours, dict)
        assert (None if refused else ours) == right, (ours, request["messages"], request["kwargs"])


@pytest.mark.parametrize("path", sorted(TRL_TEMPLATES.glob("*.jinja")), ids=lambda path: path.stem)
def test_the_templates_in_trl_render_or_refuse_as_in_transformers(path):
    assert_renders_alike(path.read_text())


@pytest.mark.parametrize(
    "file",
    [
        "Qwen2.5-0.5B-Instruct/tokenizer_config.json",
        "Qwen3-0.6B/tokenizer_config.json",
        "Qwen3-VL-2B-Instruct/chat_template.json",
        "Qwen3-VL-8B-Instruct/chat_template.json",
    ],
)
def test_the_published_templates_render_or_refuse_as_in_transformers(file):
    assert_renders_alike(json.loads(shared(f"models/{file}").read_text())["chat_template"])


@pytest.mark.parametrize("name", ["SmolLM2", "Qwen3-0.6B"])
def test_all_of_gsm8k_gives_the_prompts_and_ids_of_transformers(name):
    folder = published(name)
    chats = [[turn("user", text)] for text in [row["question"] for row in gsm8k()] + AWKWARD_TEXTS]
    # For SmolLM2, transformers 5's AutoTokenizer leaves out the Digits step of tokenizer.json.
    theirs = (PreTrainedTokenizerFast if name == "SmolLM2" else AutoTokenizer).from_pretrained(
        folder
    )
    prompts = ask(folder, [{"messages": chat} for chat in chats])
    assert prompts == theirs.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    ids = ask(folder, [{"encode": prompt} for prompt in prompts])
    expected = theirs(prompts, add_special_tokens=False).input_ids
    assert [p for p, ours, right in zip(prompts, ids, expected, strict=True) if ours != right] == []


def test_kwargs_reach_a_thinking_template_and_its_tags_survive_decoding():
    folder = published("Qwen3-0.6B")
    requests = [{"messages": HELLO, "kwargs": {"enable_thinking": on}} for on in (True, False)]
    thinking, direct = ask(folder, requests)
    assert direct == thinking + "<think>\n\n</think>\n\n"
    ids = ask(folder, [{"encode": "<think>a</think>b<|im_end|>"}])[0]
    assert ask(folder, [{"decode": ids}]) == ["<think>a</think>b"]


@pytest.mark.parametrize("family", ["llama3", "gemma3"])
def test_chat_and_raw_prompts_have_exactly_one_begin_token(family, tmp_path):
    theirs, _ = tiny_tokenizer(family)
    theirs.save_pretrained(tmp_path)
    (prompt,) = ask(tmp_path, [{"messages": HELLO}])
    for ids in ask(tmp_path, [{"encode": prompt}, {"encode": "Hello", "special": True}]):
        assert ids[0] == theirs.bos_token_id
        assert ids.count(theirs.bos_token_id) == 1


def put_in_json(path, **fields):
    old = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(old | fields))


def test_the_template_gives_the_same_ids_wherever_it_is(tmp_path):
    theirs, _ = tiny_tokenizer("llama3")
    theirs.save_pretrained(tmp_path)
    expected = theirs.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    (tmp_path / "chat_template.jinja").unlink()
    (refusal,) = ask(tmp_path, [{"messages": HELLO}])
    assert refusal["error"].startswith(f"NOT_FOUND: {tmp_path} has no chat template")

    def place(name, source):
        if name.endswith(".jinja"):
            (tmp_path / name).write_text(source)
        else:
            put_in_json(tmp_path / name, chat_template=source)

    # Each place wins over those before it.
    for name in ("tokenizer_config.json", "chat_template.json", "chat_template.jinja"):
        place(name, theirs.chat_template)
        (prompt,) = ask(tmp_path, [{"messages": HELLO}])
        assert ask(tmp_path, [{"encode": prompt}]) == [expected]
        place(name, "outdated")


@pytest.mark.parametrize("as_files", [True, False])
def test_named_templates_are_chosen_as_in_transformers(as_files, tmp_path):
    theirs, _ = tiny_tokenizer("llama3")
    named = {"rag": "R", "tool_use": "{{ tools | length }} tool", "default": "D{{ eos_token }}"}
    theirs.chat_template = named
    theirs.save_pretrained(tmp_path)
    if not as_files:
        (tmp_path / "chat_template.jinja").unlink()
        shutil.rmtree(tmp_path / "additional_chat_templates")
        listed = [{"name": name, "template": text} for name, text in named.items()]
        put_in_json(tmp_path / "tokenizer_config.json", chat_template=listed)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    cases = [{}, {"tools": [TOOL]}, {"eos_token": "!"}]
    expected = [theirs.apply_chat_template(HELLO, tokenize=False, **kwargs) for kwargs in cases]
    assert expected == ["D<|eot_id|>", "1 tool", "D!"]
    assert ask(tmp_path, [{"messages": HELLO, "kwargs": kwargs} for kwargs in cases]) == expected


def test_special_tokens_may_be_objects_in_the_older_file(tmp_path):
    tiny_tokenizer("gemma3")[0].save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }} {{ eos_token }} {{ sep_token }}")
    put_in_json(tmp_path / "special_tokens_map.json", eos_token={"content": "<end_of_turn>"})
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(HELLO, tokenize=False)
    assert ask(tmp_path, [{"messages": HELLO}]) == [expected] == ["<bos> <end_of_turn> "]


def test_a_broken_template_is_reported_with_its_file_and_line(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("a\n{% if x %}\n{{ 1 + }}")
    error = ask(tmp_path, [{"messages": HELLO}])[0]["error"]
    assert f"{tmp_path}/chat_template.jinja: chat template line 3: expected an expression" in error
