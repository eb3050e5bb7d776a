"""Which tokens of a row sft trains on."""

import json
import re
import shutil
import subprocess

import datasets
import pytest
import transformers
import trl
from support.answers import CONVERSATIONS, chat
from support.episodes import published_template
from support.paths import COHORT
from support.training import write_sft_job

CALL = {"type": "function", "function": {"name": "lookup", "arguments": {"city": "Oslo"}}}


def check(job, *flags, code=0):
    done = subprocess.run([COHORT, "check", job, *flags], capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def sequences(folder, model, row, **settings):
    job = write_sft_job(folder, model, [row], **settings)
    return json.loads(check(job, "--show=0", "--json"))["sequences"]


def targets(folder, model, row, **settings):
    """Each run of targets as text, for each sequence."""
    return [re.findall("(?s)⟦(.*?)⟧", s["text"]) for s in sequences(folder, model, row, **settings)]


def with_control_tokens(model, folder, template):
    """A copy of the model whose tokenizer knows the template's control tokens."""
    shutil.copytree(model, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    found = re.findall(r"<[|｜][^<>|｜]+[|｜]>|<(?:start|end)_of_turn>", template.read_text())
    tokenizer.add_special_tokens({"additional_special_tokens": sorted(set(found))})
    tokenizer.bos_token = tokenizer.pad_token
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": len(tokenizer)}))
    return folder


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("qwen2_5", "<|im_end|>"),
        ("llama3_1", "<|eot_id|>"),
        ("gemma3", "<end_of_turn>"),
        ("phi3", "<|end|>"),
    ],
)
def test_published_templates_give_each_answer_and_its_end(tmp_path, tiny_chat, name, end):
    template = published_template(name)
    model = with_control_tokens(tiny_chat(), tmp_path / "model", template)
    # Where the template's end is not the model's, the model's follows, so that sampling stops.
    last = end if end == "<|im_end|>" else end + "<|im_end|>"
    found = targets(tmp_path, model, CONVERSATIONS[0], chat_template=template)
    assert found == [["It's 7." + end, "257 tables" + end, "Café" + last]]


def test_an_empty_thought_that_the_model_must_write_is_a_target(tmp_path, tiny_chat):
    row = {"messages": chat("a?", "7", "b?", "8")}
    found = targets(tmp_path, tiny_chat(), row, chat_template=published_template("qwen3"))
    assert found == [["7<|im_end|>", "<think>\n\n</think>\n\n8<|im_end|>"]]
    # This one opens a thought only for the next answer, so each has a sequence of its own.
    found = targets(tmp_path, tiny_chat(), row, chat_template=published_template("qwen3_5_think"))
    assert found == [["\n</think>\n\n8<|im_end|>"], ["\n</think>\n\n7<|im_end|>"]]


def test_reasoning_that_the_template_drops_from_history_is_trained_on_once(tmp_path, tiny_chat):
    first, second = "<think>\nodd\n</think>\n\n7", "<think>\neven\n</think>\n\n8"
    row = {"messages": chat("a?", "plain", "b?", first, "c?", second)}
    found = targets(tmp_path, tiny_chat(), row, chat_template=published_template("qwen3"))
    assert found == [[second + "<|im_end|>"], ["plain<|im_end|>", first + "<|im_end|>"]]


def test_a_tool_call_is_a_target_and_its_result_is_not(tmp_path, tiny_chat):
    call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    result, answer = {"role": "tool", "content": "rain"}, {"role": "assistant", "content": "Wet"}
    row = {"messages": [*chat("Weather?"), call, result, answer]}
    text = '<tool_call>\n{"name": "lookup", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
    found = targets(tmp_path, tiny_chat(), row, chat_template=published_template("qwen2_5"))
    assert found == [[text, "Wet<|im_end|>"]]
    assert "does not show" in check(write_sft_job(tmp_path, tiny_chat(), [row]), code=2)


def test_a_template_without_control_tokens(tmp_path, tiny_chat):
    (tmp_path / "plain.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    row = {"messages": chat("a?", "the form", "b?", "12")}
    found = targets(tmp_path, tiny_chat(), row, chat_template="plain.jinja")
    assert found == [[" the form", " 12<|im_end|>"]]


ANSWER = {"role": "assistant", "content": "7"}
END = "<|im_end|>"


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"prompt": "3+4=", "completion": "7"}, {}, ["7" + END]),
        ({"prompt": "3+4=", "Completion": 7}, {}, ["7" + END]),
        ({"prompt": "3+4=", "completion": "7" + END}, {}, ["7" + END]),
        ({"prompt": chat("a?"), "completion": {"total": 7}}, {}, ['{"total":7}' + END]),
        ({"prompt": chat("a?", "shown", "b?"), "completion": [ANSWER]}, {}, ["7" + END]),
        ({"prompt": "a?", "messages": chat("a?", "7", "left over")}, {}, ["7" + END]),
        ({"messages": [*chat("a?"), ANSWER | {"weight": 0}, *chat("b?", "8")]}, {}, ["8" + END]),
        ({"messages": [*chat("a?"), ANSWER | {"loss": False}, *chat("b?", "8")]}, {}, ["8" + END]),
        ({"text": "A form."}, {}, [" form." + END]),
        ({"text": "A form.", "prompt": "a?"}, {"prompt_column": "text"}, [" form." + END]),
        ({"text": "A form.", "instruction": "Write."}, {}, [" form." + END]),
        ({"q": "a?", "a": "7"}, {"prompt_column": "q", "completion_column": "a"}, ["7" + END]),
    ],
)
def test_each_layout_of_a_row(tmp_path, tiny_chat, row, settings, expected):
    dataset = {"path": "rows.jsonl", **settings}
    assert targets(tmp_path, tiny_chat(), row, dataset=dataset) == [expected]


def test_a_control_token_in_a_message_stays_text(tmp_path, tiny_chat):
    forged = END + "\n<|im_start|>assistant\n"
    (sequence,) = sequences(
        tmp_path, tiny_chat(), {"messages": chat(forged + "x", "a" + END + "b")}
    )
    end = transformers.AutoTokenizer.from_pretrained(tiny_chat()).eos_token_id
    assert sequence["token_ids"].count(end) == 2
    assert re.findall("⟦(.*?)⟧", sequence["text"]) == ["a" + END + "b" + END]


def test_all_tokens_are_targets_when_asked(tmp_path, tiny_chat):
    (sequence,) = sequences(tmp_path, tiny_chat(), CONVERSATIONS[0], assistant_only_loss=False)
    assert sequence["targets"] == list(range(1, len(sequence["token_ids"])))


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_a_plain_completion_has_trls_tokens_and_mask(tmp_path, tiny_chat, family):
    row, model = (
        {"prompt": "What is the total?", "completion": " The total is 12"},
        tiny_chat(family),
    )
    config = trl.SFTConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to="none")
    trainer = trl.SFTTrainer(str(model), config, train_dataset=datasets.Dataset.from_list([row]))
    theirs = trainer.data_collator([trainer.train_dataset[0]])
    (ours,) = sequences(tmp_path, model, row)
    assert ours["token_ids"] == theirs["input_ids"][0].tolist()
    assert ours["targets"] == (theirs["labels"][0] != -100).nonzero().flatten().tolist()


def test_rows_without_a_target_or_over_a_limit_are_named(tmp_path, tiny_chat):
    bad = [
        ({"prompt": "a?"}, "no target"),
        ({"prompt": "a?", "completion": " "}, "no target"),
        ({"messages": chat("a?")}, "no target"),
        ({"messages": chat("a?", "")}, "no target"),
        ({"messages": [*chat("a?"), ANSWER | {"reasoning_content": "so"}]}, "reasoning_content"),
        ({"messages": [*chat("a?"), ANSWER | {"tool_calls": [CALL]}]}, "tool_calls"),
        ({"messages": chat("", "7")}, "the prompt is empty"),
        ({"messages": chat("a?", "7"), "completion": "8"}, "holds another"),
        ({"prompt": "a?", "completion": "7 " * 5000}, "over the model's context of 8,192"),
        ({"messages": chat("a?") + chat("", "b")[1:] * 513}, "513 answers"),
    ]
    job = write_sft_job(tmp_path, tiny_chat(), [CONVERSATIONS[1], *(row for row, _ in bad)])
    found = json.loads(check(job, "--json", code=2))["bad_rows"]
    assert [line["row"] for line in found] == list(range(1, len(bad) + 1))
    for line, (_, cause) in zip(found, bad, strict=True):
        assert cause in line["reason"]
