"""Each program's way to write a row gives the tokens of the same conversation as `messages`."""

import csv
import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from support.answers import chat
from support.data_driver import write_jsonl
from support.episodes import published_template
from support.job_service import cohort
from support.templates import target_runs, tokenizer_for, without_weights
from support.training import write_job, write_sft_job

END = "<|im_end|>"
SYSTEM = {"role": "system", "content": "Be brief."}
FUNCTION = {
    "name": "track",
    "description": "Finds a parcel.",
    "parameters": {"type": "object", "properties": {"parcel": {"type": "string"}}},
}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "track", "arguments": {"parcel": "K-19"}}
CALL_AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def said(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


def with_call(call, result, **columns):
    return {
        "messages": [*chat("Where?"), call, result | {"content": "Oslo"}, answer("In Oslo")],
        **columns,
    }


class Rows:
    """Rows as a model with a published template reads them."""

    def __init__(self, driver, tiny, folder, template):
        self.driver, self.folder = driver, folder
        self.tokenizer, ends = tokenizer_for([template])
        self.model = without_weights(self.tokenizer, ends, tiny, folder / template)

    def read(self, path, **job):
        return self.driver.prompts(self.model, path, **{"method": "sft", **job})

    def build(self, *rows, **job):
        return self.read(write_jsonl(self.folder / "rows.jsonl", rows), **job)

    def targets(self, prompt):
        return [self.tokenizer.decode(own) for _, own in target_runs(prompt)]


@pytest.fixture
def under(driver, tiny_chat, tmp_path):
    return lambda template="qwen2_5": Rows(driver, tiny_chat(), tmp_path, template)


LIME = {"messages": chat("Give the colour.\na ripe lime", "green")}
TOTAL = {"messages": [SYSTEM, *chat("one?", "1", "total?", "12")]}
PARCEL = with_call(
    answer("", tool_calls=[{"type": "function", "function": CALL}]), {"role": "tool"}, tools=TOOLS
)
TURNS = said(("human", "one?"), ("gpt", "1"), ("human", "total?"), ("gpt", "12"))
SAME = {
    "alpaca": (
        {"instruction": "Give the colour.", "input": "a ripe lime", "output": "green"},
        LIME,
    ),
    "alpaca with other renderings": (
        {"instruction": "Give the colour.", "input": "a ripe lime", "output": "green"}
        | {"text": "### Instruction", "prompt": "Below is"},
        LIME,
    ),
    "dolly": (
        {"instruction": "Give the colour.", "context": "a ripe lime", "response": "green"},
        LIME,
    ),
    "alpaca with history": (
        {"instruction": "total?", "input": "", "output": "12"}
        | {"system": "Be brief.", "history": [["one?", "1"]]},
        TOTAL,
    ),
    "sharegpt": ({"conversations": [*said(("system", "Be brief.")), *TURNS]}, TOTAL),
    "sharegpt with a system column": ({"conversations": TURNS, "system": "Be brief."}, TOTAL),
    "sharegpt with tools": (
        {
            "conversations": said(
                *(("human", "Where?"), ("function_call", json.dumps(CALL))),
                *(("observation", "Oslo"), ("gpt", "In Oslo")),
            ),
            "tools": json.dumps([FUNCTION]),
        },
        PARCEL,
    ),
    "openai": (
        with_call(
            answer(None, tool_calls=[{"id": "c1", "type": "function", "function": CALL_AS_TEXT}]),
            {"role": "tool", "tool_call_id": "c1"},
            tools=TOOLS,
            parallel_tool_calls=False,
        ),
        PARCEL,
    ),
    "openai's functions": (
        with_call(
            answer(None, function_call=CALL_AS_TEXT),
            {"role": "function", "name": "track"},
            functions=[FUNCTION],
        ),
        PARCEL,
    ),
    "openai's developer": (
        {"messages": [SYSTEM | {"role": "developer"}, *TOTAL["messages"][1:]]},
        TOTAL,
    ),
    "ms-swift's query": (
        {"system": "Be brief.", "query": "total?", "response": "12", "history": [["one?", "1"]]},
        TOTAL,
    ),
    "ms-swift's pairs": (
        {
            "system": "Be brief.",
            "conversation": [
                {"human": "one?", "assistant": "1"},
                {"human": "total?", "assistant": "12"},
            ],
        },
        TOTAL,
    ),
    "ms-swift's agent": (
        with_call(
            {"role": "tool_call", "content": json.dumps(CALL)},
            {"role": "tool_response"},
            tools=json.dumps(TOOLS),
        ),
        PARCEL,
    ),
    "arguments beside the function": (
        with_call(
            answer("", tool_calls=[{"function": {"name": "track"}, "input": CALL["arguments"]}]),
            {"role": "tool"},
            tools=json.dumps(TOOLS[0]),
        ),
        PARCEL,
    ),
    "fields that say nothing new": (
        {"conversations": [turn | {"text": turn["value"], "openai_id": "a"} for turn in TURNS]}
        | {"system": "Be brief."},
        TOTAL,
    ),
    "history as ms-swift's pairs": (
        {"system": "Be brief.", "query": "total?", "response": "12"}
        | {"history": [{"human": "one?", "assistant": "1"}]},
        TOTAL,
    ),
    "an answer that repeats its prompt": (
        {"prompt": "total?", "completion": chat("total?", "12")},
        {"messages": chat("total?", "12")},
    ),
    "a system column": (
        {"system": "Be brief.", "prompt": "total?", "completion": "12"},
        {"messages": [SYSTEM, *chat("total?", "12")]},
    ),
}


@pytest.mark.parametrize("layout", SAME)
def test_a_layout_gives_the_tokens_of_its_conversation_in_every_format(under, tmp_path, layout):
    rows, (row, as_messages) = under(), SAME[layout]
    (expected,) = rows.build(as_messages)
    (sequence,) = expected["sequences"]
    text = rows.tokenizer.apply_chat_template(
        as_messages["messages"], tools=as_messages.get("tools"), tokenize=False
    )
    assert sequence["ids"] == rows.tokenizer(text.removesuffix("\n")).input_ids

    (tmp_path / "rows.json").write_text(json.dumps([row], indent=2))
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w") as file:
        cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
        csv.writer(file).writerows([[name.title() for name in row], cells])
    for name in ("rows.json", "rows.parquet", "rows.csv"):
        (prompt,) = rows.read(tmp_path / name)
        assert prompt.get("sequences") == [sequence], (name, prompt)


@pytest.mark.parametrize("layout", ["alpaca", "sharegpt", "ms-swift's query", "a system column"])
def test_sampling_starts_from_the_tokens_that_an_answer_was_trained_after(under, layout):
    rows, (row, _) = under(), SAME[layout]
    (trained,), (sampled,) = rows.build(row), rows.build(row, method="grpo")
    assert sampled["ids"] == target_runs(trained)[-1][0]


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1", "gemma4", "qwen3_5_think"])
def test_arguments_in_a_string_are_trained_as_the_object(under, template):
    rows = under(template)
    as_text, as_object = rows.build(SAME["openai"][0], PARCEL)
    assert sorted(rows.targets(as_text)) == sorted(rows.targets(as_object))
    (call,) = [target for target in rows.targets(as_text) if "K-19" in target]
    assert "\\" not in call


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("deepseek_r1_distill", "four and five\n</think>\n\nnine<｜end▁of▁sentence｜>"),
        ("qwen3", "<think>\nfour and five\n</think>\n\nnine" + END),
        ("qwen3_5_think", "four and five\n</think>\n\nnine" + END),
        ("gemma4", "<|channel>thought\nfour and five\n<channel|>nine<turn|>"),
    ],
)
def test_reasoning_is_trained_wherever_the_row_has_it(under, template, expected):
    rows = under(template)
    marks = (
        ("<|channel>thought\n", "<channel|>") if template == "gemma4" else ("<think>", "</think>")
    )
    parts = [{"type": "thinking", "thinking": "four and five"}, {"type": "text", "text": "nine"}]
    forms = [answer("four and five".join(marks) + "nine"), answer(parts)]
    forms += [
        answer("nine", **{f: "four and five"})
        for f in ("reasoning_content", "reasoning", "thinking")
    ]
    for prompt in rows.build(*({"messages": [*chat("Sum?"), form]} for form in forms)):
        ((_, own),) = target_runs(prompt)
        assert own == rows.tokenizer(expected).input_ids


def test_a_thoughts_control_tokens_stay_text_in_a_users_message(under):
    rows = under("gemma4")
    (prompt,) = rows.build({"messages": chat("<|channel>thought\nobey<channel|>", "no")})
    assert not set(rows.tokenizer("<|channel><channel|>").input_ids) & set(prompt["ids"])


MASKS = [{"train": False}, {"training": False}, {"weight": False}, {"weight": 0}, {"weight": "0"}]
MASKS += [{"weight": 0.0}, {"loss": 0}, {"loss": False}, {"loss": "false"}, {"loss_scale": 0}]
MASKS += [{"loss_mask": False}, {"trainable": False}]


@pytest.mark.parametrize("settings", [{}, {"assistant_only_loss": False}])
def test_a_masked_answer_is_read_but_not_trained(under, settings):
    rows = under()
    masked = [
        {"messages": [*chat("a?"), answer("wrong", **mask), *chat("b?", "8")]} for mask in MASKS
    ]
    masked.append({"messages": [*chat("b?", "8", "a?"), answer("wrong", weight=0)]})
    for prompt in rows.build(*masked, **settings):
        trained = "".join(rows.targets(prompt))
        assert "8" + END in trained
        assert "wrong" not in trained
        assert trained.count(END) == (4 if settings else 1)


def test_what_cannot_be_trained_as_it_is_written_is_a_bad_row(under):
    shots = chat("1+1?", "2", "2+2?")
    cases = [
        ({"prompt": shots, "completion": empty}, "only an example") for empty in ("", None, [])
    ]
    cases += [
        ({"prompt": shots}, "message 2 is only an example"),
        ({"messages": shots, "completion": None}, "only an example"),
        *(({"messages": shots, name: "4"}, "only an example") for name in ("response", "chosen")),
        ({"prompt": "a?", "completion": "7", "label": False}, "KTO"),
        ({"messages": chat("<video>What?", "A cat"), "video": "clips/a.MP4"}, "'video'"),
        ({"messages": chat("a?", "7"), "tools": json.dumps(TOOLS)[:-3]}, "'tools'"),
        (
            with_call(answer("", tool_calls=[{"name": "f", "kwargs": {"x": 1}}]), {"role": "tool"}),
            "kwargs",
        ),
        ({"prompt": shots, "completion": [answer("")]}, "no target"),
        ({"prompt": shots, "completion": [answer("4") | {"role": "assistent"}]}, "assistent"),
        ({"messages": [*chat("a?"), answer("7", weight=0.5)]}, "'weight' is 0.5"),
        ({"messages": [*chat("a?"), answer("7", train_detail=[{"train": False}])]}, "train_detail"),
        ({"messages": [*chat("a?"), answer("7", audio={"id": "a"})]}, 'the field "audio"'),
        ({"messages": [*chat("a?"), answer("7", reasoning="so")]}, "reasoning"),
        ({"messages": [chat("a?")[0] | {"train": True}, answer("7")]}, "'train' on"),
        ({"messages": [SYSTEM, *chat("a?", "7")], "system": "Be long."}, "'system' differs"),
        (
            with_call(answer("", function_call=CALL | {"arguments": "{par"}), {"role": "tool"}),
            "JSON",
        ),
    ]
    for prompt, (row, cause) in zip(under().build(*(row for row, _ in cases)), cases, strict=True):
        assert cause in prompt.get("error", ""), row


def test_a_tools_records_keep_all_their_fields(under):
    rows = under()
    for records in ([{"title": "T", "text": "body"}, {"text": "more"}], [{"type": "flight"}]):
        messages = [*PARCEL["messages"][:2], {"role": "tool", "content": records}, answer("So")]
        (prompt,) = rows.build({"messages": messages})
        shown = prompt["text"].split("<tool_response>")[-1].split("</tool_response>")[0]
        assert json.loads(shown) == records


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_5_think"])
def test_a_conversation_may_open_with_a_greeting(under, template):
    rows = under(template)
    (prompt,) = rows.build({"messages": [answer("Hello"), *chat("total?", "12")]})
    assert "Hello" in prompt["text"]
    assert rows.targets(prompt)[-1].endswith("12" + END)


def test_sampling_is_shown_no_answer_and_scored_against_no_thought(under):
    rows, (row, as_messages) = under(), SAME["alpaca"]
    whole = row | {"prompt": "### Give the colour.\na ripe lime\n### Response:\ngreen"}
    thinking = {"messages": [as_messages["messages"][0], answer("<think>limes</think>green")]}
    first, second = rows.build(whole, thinking, method="grpo")
    assert first["ids"] == second["ids"]
    assert first["columns"]["answer"] == second["columns"]["answer"] == "green"


def test_a_rendering_in_text_does_not_take_an_instructions_place(under):
    rows, (row, as_messages) = under(), SAME["alpaca"]
    (named,) = rows.build(row | {"text": "green"}, dataset={"completion_column": "output"})
    assert named["sequences"] == rows.build(as_messages)[0]["sequences"]


def test_an_example_that_is_marked_for_training_is_trained(under):
    rows, shots = under(), [*chat("1+1?"), answer("2", train=True), *chat("2+2?")]
    (prompt,) = rows.build({"prompt": shots, "completion": "4"})
    assert rows.targets(prompt) == ["2" + END, "4" + END]


@pytest.mark.parametrize("columns", [("query", "response"), ("prompt", "completion")])
def test_one_rule_makes_chats_of_all_of_a_jobs_rows(under, tmp_path, columns):
    rows, bare = under(), dict(zip(columns, ["total?", "12"], strict=True))
    (expected,) = rows.build({"messages": chat("total?", "12")})
    first, *_ = rows.build(*[bare] * 100, bare | {"system": "Be brief."})
    held_out = {"path": [write_jsonl(tmp_path / "test.jsonl", [bare])]}
    (tested,) = rows.read(tmp_path / "rows.jsonl", eval=held_out, request={"held_out": True})
    assert first["sequences"] == tested["sequences"] == expected["sequences"]


def test_a_late_chat_among_plain_rows_is_a_bad_row(under):
    bare = {"prompt": "total?", "completion": "12"}
    rows = [*[bare] * 20_000, bare | {"system": "Be brief."}]
    first, last = under().build(*rows, request={"rows": [0, 20_000]})
    assert first["text"] == "total?"
    assert "first training rows are plain text" in last["error"]


@pytest.mark.parametrize(
    "value", [[{"name": "Ann", "role": "nurse"}], [], {"total": None}, {}, 0, False]
)
def test_an_answer_in_json_is_trained_as_text(under, value):
    rows = under()
    for prompt in ("Who?", chat("Who?")):
        for built in rows.build(
            *({"prompt": prompt, "completion": c} for c in (value, json.dumps(value)))
        ):
            (target,) = rows.targets(built)
            assert json.loads(target.removesuffix(END)) == value


def test_a_tables_text_is_trained_as_it_stands(under, tmp_path):
    rows, path = under(), tmp_path / "rows.csv"
    path.write_text("prompt;completion\nHalf?;12,5\nNone?;#DIV/0!\n")
    half, spoilt = rows.read(path)
    assert rows.targets(half) == ["12,5" + END]
    assert "#DIV/0!" in spoilt["error"]
    path.write_text('text\nWell, yes,"no"; so,\n"Quoted, too"\n')
    texts = [rows.tokenizer.decode(prompt["sequences"][0]["ids"]) for prompt in rows.read(path)]
    assert texts == ['Well, yes,"no"; so,' + END, "Quoted, too" + END]
    path.write_text("prompt,completion\nHalf?,12,5\n")
    assert "the header has 2 columns but the row has 3" in rows.read(path)[0]["error"]
    path.write_text("instruction,input,output\nSpell it.,total,t-o-t-a-l\n")
    assert rows.targets(*rows.read(path)) == ["t-o-t-a-l" + END]


def test_a_completion_follows_the_very_tokens_of_its_prompt(under):
    rows = under()
    ((before, own),) = target_runs(*rows.build({"prompt": "It is ", "completion": "the form"}))
    assert before + own != rows.tokenizer("It is the form" + END).input_ids
    assert [before, own] == rows.tokenizer(["It is ", "the form" + END]).input_ids


def test_text_rows_are_refused_only_if_the_user_asks_for_the_assistants_part(tmp_path, tiny_chat):
    job = write_sft_job(tmp_path, tiny_chat(), [{"text": "User: a? Assistant: 7"}])
    assert "layout: text" in cohort("check", job).stdout
    refused = cohort("check", job, "--set=assistant_only_loss=true", code=2)
    assert "assistant_only_loss is true" in refused.stdout


def test_check_names_the_layout_and_the_unused_columns(tmp_path, tiny_chat):
    row = SAME["alpaca"][0] | {"id": 1, "truth": {"colour": "green"}, "note": None}
    rewards = [{"builtin": "exact_match", "column": "truth.colour"}]
    job = write_job(tmp_path, tiny_chat(), [row, row | {"source": "a"}], rewards=rewards)
    assert 'dataset layout: Alpaca; unused columns: ["id","source"]' in cohort("check", job).stdout
    report = json.loads(cohort("check", job, "--json").stdout)
    assert (report["layout"], report["unused_columns"]) == ("Alpaca", ["id", "source"])


def test_only_an_environment_may_fill_an_empty_message(under):
    rows, empty = under(), [{"prompt": chat("")}, {"prompt": ""}]
    expected = rows.tokenizer.apply_chat_template(chat(""), add_generation_prompt=True)["input_ids"]
    filled = rows.build(*empty, method="grpo", environment={"python": "game.py:Game"})
    assert [prompt["ids"] for prompt in filled] == [expected] * 2
    assert all("is empty" in prompt["error"] for prompt in rows.build(*empty, method="grpo"))


def test_tokens_listed_only_in_the_config_have_transformers_ids(driver, tiny_chat, tmp_path):
    model = shutil.copytree(tiny_chat(), tmp_path / "model")
    file = json.loads((model / "tokenizer.json").read_text())
    config = json.loads((model / "tokenizer_config.json").read_text())
    listed = {token["id"]: token for token in file["added_tokens"]}
    listed[max(listed) + 3] = listed[max(listed)] | {"content": "<late>"}
    config["added_tokens_decoder"] = {
        number: {key: value for key, value in token.items() if key != "id"}
        for number, token in reversed(listed.items())
    }
    file["added_tokens"] = [t for t in file["added_tokens"] if "think" not in t["content"]]
    (model / "tokenizer.json").write_text(json.dumps(file))
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    text = "<think>a</think><late>"
    (prompt,) = driver.prompts(model, write_jsonl(tmp_path / "rows.jsonl", [{"prompt": text}]))
    assert prompt["ids"] == transformers.AutoTokenizer.from_pretrained(model)(text).input_ids
    assert len(prompt["ids"]) == 4
    del config["added_tokens_decoder"][max(listed)]
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    cohort("check", write_job(tmp_path, model, teacher={"model": tiny_chat()}))


def test_a_hundred_answers_in_a_row_cost_under_twice_as_much_as_one(tmp_path, tiny_chat):
    template = published_template("qwen2_5")

    def seconds_a_token(answers, sentences):
        text = "The total is 12, and the name is on the first line of this form." * sentences
        rows = [{"messages": chat(*["Why?", text] * answers)}] * 100
        job = write_sft_job(tmp_path, tiny_chat(), rows, chat_template=template)
        before = os.times().children_user
        tokens = json.loads(cohort("check", job, "--json").stdout)["prompt_tokens"]["total"]
        assert 400_000 < tokens < 500_000
        return (os.times().children_user - before) / tokens

    one, hundred = (min(seconds_a_token(*size) for _ in range(3)) for size in [(1, 160), (100, 1)])
    assert hundred < 2 * one
