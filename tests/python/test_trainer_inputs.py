"""How a script's rows and code reach the job, and where they are kept."""

import datetime
import decimal
import functools
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import cohort
import datasets
import numpy
import openai
import pytest
from support.answers import chat
from support.training import QUESTIONS, Run

pytestmark = pytest.mark.usefixtures("script_folder")
SMALL = {"max_steps": 1, "num_generations": 4, "max_completion_length": 4}
CLIENT = openai.OpenAI(api_key="unused")


def grpo(reward, rows=QUESTIONS, model="org/model", folder="out", **arguments):
    args = cohort.GRPOConfig(folder, **SMALL)
    return cohort.GRPOTrainer(
        model, reward, args, rows, peft_config=cohort.LoraConfig(), **arguments
    )


def files_with(folder, text):
    return [p for p in Path(folder).rglob("*") if p.is_file() and text.encode() in p.read_bytes()]


def test_no_key_or_row_lies_in_the_output_folder_or_is_open_to_others(tiny, monkeypatch):
    monkeypatch.setenv("COHORT_CACHE_DIR", "cache")
    key, rows = "sk-" + "private", [{"prompt": "The patient is Ann."}]
    trainer = grpo(lambda completions, **_: [len(key)] * len(completions), rows, tiny())
    trainer.train()
    trainer.save_model()
    assert trainer.state.log_history[0]["reward"] == len(key)
    for secret in (key, "patient"):
        assert not files_with("out", secret)
        (kept,) = files_with(".", secret)
        assert not kept.stat().st_mode & 0o077
    assert not Path("cache/inputs").stat().st_mode & 0o077

    grpo({"builtin": "random"}, folder="other")
    assert files_with(".", key)
    shutil.rmtree("out")
    grpo({"builtin": "random"}, folder="other")
    assert not files_with(".", key)


@pytest.mark.parametrize("cache", ["out/cache", "a file/cache"])
def test_a_cache_that_cannot_be_used_is_not(monkeypatch, cache):
    Path("a file").touch()
    monkeypatch.setenv("COHORT_CACHE_DIR", cache)
    rows = Path(grpo({"builtin": "random"}).job["dataset"]["path"])
    assert not rows.is_relative_to(Path.cwd())
    assert not rows.parents[2].stat().st_mode & 0o077


def test_dates_and_decimals_of_a_list_are_those_of_a_dataset(tiny):
    day = datetime.datetime(2024, 2, 29)
    row = {"prompt": "When?", "day": day.date(), "midnight": day, "at": day.replace(hour=9)}
    row |= {"clock": datetime.time(9, 30, 0, 500), "items": [{"price": decimal.Decimal("1.50")}]}
    seen = Path("seen.json").absolute()

    def note(completions, day, midnight, at, clock, items):
        seen.write_text(json.dumps([day[0], midnight[0], at[0], clock[0], items[0]]))
        return [0] * len(completions)

    expected = ["2024-02-29", "2024-02-29", "2024-02-29 09:00:00", "09:30:00.000500"]
    in_numpy = row | {"at": numpy.datetime64(row["at"], "ns")}
    for rows in ([in_numpy], datasets.Dataset.from_list([row])):
        grpo(note, rows, tiny()).train()
        assert json.loads(seen.read_text()) == [*expected, [{"price": "1.50"}]]
        seen.unlink()


def test_a_cell_that_no_file_can_hold_is_named():
    with pytest.raises(ValueError, match=r"column 'check' of row 1 .* a function"):
        grpo(len, [{"prompt": "a"}, {"prompt": "b", "check": [lambda: 0]}])


def test_what_cannot_be_copied_is_named():
    lock, options = threading.Lock(), {"pool": [1, threading.Lock()]}

    def ask(text):
        return CLIENT.responses.create(input=text)

    def judge(completions, **_):
        return [again(text) for text in completions]

    def again(text):
        return judge([]) or ask(text)

    class Room:
        def reset(self):
            self.options = options

    class Scorer:
        def __init__(self):
            self.lock = lock

        def __call__(self):
            pass

    for arguments, words in [
        ({"reward": [len, judge]}, "`CLIENT`, the OpenAI that judge refers to"),
        ({"reward": None, "environment_factory": Room}, r"`options\['pool'\]\[1\]`, the lock"),
        ({"reward": Scorer()}, r"`Scorer\.lock`"),
        ({"reward": functools.partial(ask, "a")}, "`CLIENT`"),
    ]:
        with pytest.raises(ValueError, match=words):
            grpo(**arguments)


def test_a_client_can_be_made_as_the_refusal_says(tiny):
    @functools.cache
    def client():
        return threading.Lock()

    def judge(completions, **_):
        return [float(client() is client())] * len(completions)

    client()
    trainer = grpo(judge, model=tiny())
    trainer.train()
    assert trainer.state.log_history[0]["reward"] == 1


SCRIPT = """
import dataclasses, random, cohort, helper

@dataclasses.dataclass
class Rule:
    weight: float = 0.5

RULE, WORDS, DICE = Rule(), {"one", "two", "three"}, random.Random()

class Room:
    def reset(self, **row):
        self.rule = RULE

    def get_reward(self):
        return self.rule.weight + DICE.random()

def score(completions, **_):
    return [helper.bonus(text) + (text in WORDS) + (text in {"a", "b"}) for text in completions]

trainer = cohort.GRPOTrainer(
    "org/model", score, None, [{"prompt": "a"}], environment_factory=Room,
    peft_config=cohort.LoraConfig())
print(open(trainer.job["rewards"][0]["python"].rpartition(":")[0]).read())
"""


def test_a_resumed_job_sees_a_change_only_if_the_scripts_code_has_one():
    """A job knows code by the text of its file."""

    def file_of(script=SCRIPT, bonus="1", seed="1"):
        Path("train.py").write_text(script)
        Path("helper.py").write_text(f"def bonus(text): return {bonus}")
        env = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-B", "train.py"], env=env)

    first = file_of()
    assert file_of("import sys; sys.path.append('more')\n\n" + SCRIPT, seed="2") == first
    changes = [("0.5", "0.7"), ('"two"', '"2"'), ("+ DICE", "- DICE")]
    others = {file_of(SCRIPT.replace(*change)) for change in changes} | {file_of(bonus="2")}
    assert len(others - {first}) == 4


MESSAGES = {"messages": chat("Total?", "12")}
SHAREGPT = {"conversations": [{"from": "human", "value": "Total?"}, {"from": "gpt", "value": "12"}]}
ALPACA = {"instruction": "Total?", "input": "", "output": "12"}
PAIR = {"prompt": "Total?", "completion": "12"}
TEXT = {"text": "Q: Total? A: 12"}


def sft(row, settings, model="org/model", **arguments):
    args = cohort.SFTConfig(lora={}, **settings)
    return cohort.SFTTrainer(model, args, train_dataset=[row], **arguments)


def written(trainer):
    return json.loads(Path(trainer.job["dataset"]["path"]).read_text())


@pytest.mark.parametrize(
    ("row", "settings", "expected", "assistant_only_loss"),
    [
        (TEXT | SHAREGPT, {}, TEXT, False),
        (TEXT | ALPACA, {}, TEXT, False),
        (ALPACA | {"shown": TEXT["text"]}, {"dataset_text_field": "shown"}, TEXT, False),
        (TEXT | MESSAGES, {}, TEXT | MESSAGES, False),
        (MESSAGES, {"assistant_only_loss": True}, MESSAGES, True),
        (ALPACA, {}, ALPACA, False),
        (ALPACA, {"completion_only_loss": True}, ALPACA, None),
        (PAIR | TEXT, {}, PAIR | TEXT, None),
        (PAIR, {"completion_only_loss": False}, PAIR, False),
    ],
)
def test_sft_hands_over_the_columns_that_trl_trains(row, settings, expected, assistant_only_loss):
    trainer = sft(row, settings)
    assert written(trainer) == expected
    assert trainer.job.get("assistant_only_loss") is assistant_only_loss


def test_a_formatting_func_and_unsloth_train_the_text_alone(tiny_chat):
    row = MESSAGES | ALPACA | TEXT
    assert written(sft(row, {}, formatting_func=lambda row: row["output"])) == {"text": "12"}
    model, _ = cohort.FastLanguageModel.from_pretrained(str(tiny_chat()), load_in_4bit=False)
    trainer = sft(row, {"max_steps": 1}, model)
    assert written(trainer) == TEXT
    trainer.train()
    assert Run("trainer_output").checkpoints == [1]


@pytest.mark.parametrize(
    ("row", "settings", "words"),
    [
        (TEXT | SHAREGPT, {"assistant_only_loss": True}, "assistant_only_loss"),
        (TEXT, {"completion_only_loss": True}, "completion_only_loss"),
        (TEXT, {"dataset_text_field": "body"}, "'body'"),
        (MESSAGES | {"body": "a"}, {"dataset_text_field": "body"}, "have messages"),
        (TEXT | {"input_ids": [1, 2], "labels": [-100, 2]}, {}, "input_ids"),
        (TEXT | {"image": "a.png"}, {}, "image"),
    ],
)
def test_sft_refuses_what_would_not_be_trained_as_written(row, settings, words):
    with pytest.raises(ValueError, match=words):
        sft(row, settings)
