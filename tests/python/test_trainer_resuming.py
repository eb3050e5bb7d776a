"""A resumed trainer goes on if its script is unchanged, and only then."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import fractions
import json
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import cohort
import datasets
import numpy
import pandas
import pytest
import torch
import trl.rewards
from cohort._trainer import program, resuming
from cohort._trainer.references import fingerprint
from PIL import Image
from support.training import QUESTIONS

pytestmark = pytest.mark.usefixtures("script_folder")


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    weight: int


def linear(weight):
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, weight)
    return layer


def referring_to(value):
    return fingerprint(lambda completions: value)


VALUES = {
    "overlong": lambda n: trl.rewards.get_soft_overlong_punishment(100 * n, 2),
    "cosine": lambda n: trl.rewards.get_cosine_scaled_reward(max_len=n),
    "repetition": lambda n: trl.rewards.get_repetition_penalty_reward(ngram_size=n),
    "arguments": lambda n: argparse.Namespace(sign=n),
    "an attribute's name": lambda n: types.SimpleNamespace(**{f"a{n}": 1}),
    "array": lambda n: numpy.array([0] * 2000 + [n] + [0] * 2000),
    "array of objects": lambda n: numpy.array([Slotted(n)]),
    "scalar": numpy.float32,
    "tensor": lambda n: torch.full((2, 3), n, dtype=torch.bfloat16)[:, 1],
    "scalar tensor": torch.tensor,
    "layer": linear,
    "decimal": decimal.Decimal,
    "fraction": fractions.Fraction,
    "duration": datetime.timedelta,
    "slots": Slotted,
    "set of objects": lambda n: {Slotted(n)},
    "object as a key": lambda n: {Slotted(n): 0},
    "deque": lambda n: collections.deque([n]),
    "default": lambda n: collections.defaultdict(lambda: n),
    "order": lambda n: collections.OrderedDict.fromkeys([n, 3 - n]),
    "view": lambda n: {"a": n}.values(),
    "proxy": lambda n: types.MappingProxyType({"a": n}),
    "method": lambda n: re.compile("a" * n).search,
    "which of two": lambda n: [*(both := [[1], [2]]), both[n - 1]],
    "table": lambda n: pandas.DataFrame({"a": [n], "b": ["x"]}),
    "dataset": lambda n: datasets.Dataset.from_dict({"a": [n]}),
    "image": lambda n: Image.new("L", (1, 1), n),
}


@pytest.mark.parametrize("name", VALUES)
def test_a_fingerprint_follows_each_value_that_a_reward_refers_to(name):
    first, same, other = (referring_to(VALUES[name](n)) for n in (1, 1, 2))
    assert first == same != other


@pytest.mark.parametrize("kind", [dict, collections.Counter, types.MappingProxyType])
def test_equal_dicts_have_one_fingerprint(kind):
    shared = [1]
    one, other = {"a": shared, 2: shared, None: 3}, {None: 3, 2: [1], "a": [1]}
    assert referring_to(kind(one)) == referring_to(kind(other))
    assert referring_to(kind(one)) != referring_to(kind(one | {"a": 3, None: [1]}))


SCRIPT = """
import collections, enum, logging, os, random, re, sys
import huggingface_hub, numpy, pydantic, requests, tokenizers
from cohort._trainer.references import fingerprint

class Answer(pydantic.BaseModel):
    total: int = 1

tokenizer = tokenizers.Tokenizer.from_file(sys.argv[1])
words, session = {"aa", "bb", "cc", "dd", "ee"}, requests.Session()
session.headers["Request-Id"] = str(os.getpid())
for value in (
    tokenizer, tokenizer.get_vocab(), tokenizer.get_vocab().keys(), {w: 1 for w in words},
    collections.Counter(words), re.compile("a"), logging.getLogger("a"), session,
    huggingface_hub.InferenceClient("org/judge"), random.random, random.choice, os.environ,
    numpy.random.default_rng(), numpy.random.rand, numpy.arange(3), Answer, Answer(),
    enum.Enum("Grade", "good bad"), sys.stderr,
):
    print(type(value), fingerprint(lambda: value))
"""


def test_an_unchanged_script_has_its_fingerprint_in_each_process(tiny):
    command = [sys.executable, "-c", SCRIPT, Path(tiny(), "tokenizer.json")]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}, text=True)
        for seed in "12"
    )
    assert first.splitlines() == second.splitlines()


def grpo(model, reward, steps, **settings):
    small = {"num_generations": 4, "max_completion_length": 4, "lr_scheduler_type": "constant"}
    args = cohort.GRPOConfig("out", max_steps=steps, **small | settings)
    return cohort.GRPOTrainer(model, reward, args, QUESTIONS, peft_config=cohort.LoraConfig())


def test_a_librarys_reward_with_other_arguments_needs_allow_changes(tiny):
    punish = trl.rewards.get_soft_overlong_punishment

    def reward(punishment):  # The processes that run it need not import TRL.
        options = types.SimpleNamespace(**vars(punishment))
        return lambda completions, **_: [len(vars(options))] * len(completions)

    grpo(tiny(), reward(punish(4, 2)), 1).train()
    with pytest.raises(cohort.TrainingError, match=r"allow_changes: \[rewards\]"):
        grpo(tiny(), reward(punish(100, 50)), 2).train(True)


def test_a_run_of_an_earlier_release_keeps_its_settings_through_each_resume(tiny, monkeypatch):
    reward, mode = {"builtin": "random"}, {"vllm_importance_sampling_mode": "token_truncate"}
    grpo(tiny(), reward, 1).train()
    with pytest.raises(cohort.TrainingError, match="ratio_baseline was"):
        grpo(tiny(), reward, 2, **mode).train(True)
    state = json.loads(Path("out/checkpoints/step-1/state.json").read_text())
    for steps, later in ((2, 1), (3, 0)):  # Only the first checkpoint counts as an earlier one.
        monkeypatch.setattr(resuming, "_FORMAT", state["format_version"] + later)
        with pytest.warns(UserWarning, match="ratio_baseline='sampler', importance_cap=2"):
            assert grpo(tiny(), reward, steps, **mode).train(True).global_step == steps
    grpo(tiny(), reward, 1).train()
    with pytest.raises(cohort.TrainingError, match="ratio_baseline was"):
        grpo(tiny(), reward, 2, **mode).train(True)


@pytest.mark.parametrize(
    ("kind", "settings", "adapter", "stored", "kept"),
    [
        ("SFT", {"seed": 3407}, {"random_state": 42}, {"seed": "3407"}, {"seed": 3407}),
        ("SFT", {"seed": 5}, {"random_state": 42}, {"seed": "3407"}, {}),
        ("SFT", {"allow_changes": "seed"}, {"random_state": 1}, {"seed": "42"}, {}),
        ("SFT", {"completion_only_loss": True}, {}, *[{"assistant_only_loss": False}] * 2),
        ("SFT", {}, None, *[{"learning_rate": 2e-5}] * 2),
        ("GRPO", {"beta": 0.1}, {}, {"beta": 0.1}, {"use_bias_correction_kl": False}),
        (
            "GRPO",
            {"train_sampling_strategy": "random", "shuffle_dataset": False},
            {},
            *[{"shuffle_dataset": True}] * 2,
        ),
        (
            "SFT",
            {},
            {"target_modules": ["q_proj", "up_proj"], "finetune_mlp_modules": False},
            {"seed": "42"},
            {"lora": {"r": 16, "lora_alpha": 16, "target_modules": ["q_proj", "up_proj"]}},
        ),
    ],
)
def test_only_what_this_release_derives_otherwise_is_kept(
    tiny, monkeypatch, recwarn, kind, settings, adapter, stored, kept
):
    monkeypatch.setattr(program, "run", lambda *_, **__: None)
    state = Path("out/checkpoints/step-1/state.json")
    state.parent.mkdir(parents=True)
    state.write_text(json.dumps({"format_version": 2, "job": stored}))
    model, _ = cohort.FastModel.from_pretrained(str(tiny()))
    if adapter is not None:
        model = cohort.FastModel.get_peft_model(model, **adapter)
    args = getattr(cohort, f"{kind}Config")("out", **settings)
    rows = [{"instruction": "Total?", "output": "12"}]
    trainer = getattr(cohort, f"{kind}Trainer")(model, args=args, train_dataset=rows)
    fresh = trainer.job | {"allow_changes": None}
    trainer.train(True)
    assert trainer.job | {"allow_changes": None} == fresh | kept
    said = [str(w.message) for w in recwarn if "earlier release" in str(w.message)]
    assert len(said) == len(kept)
    assert all(name in said[0] for name in kept)
