"""What a script gets back from a trainer, against TRL where it has the same."""

import io
import json
import sys
from pathlib import Path

import cohort
import datasets
import pytest
import torch
import trl
import yaml
from safetensors.torch import load_file
from support.job_service import cohort as run_cohort
from support.training import QUESTIONS, Run, write_job, write_sft_job

pytestmark = [pytest.mark.usefixtures("script_folder"), pytest.mark.filterwarnings("ignore")]
TEXTS = [{"text": f"One, two, {n}."} for n in range(8)]
SMALL = {"max_steps": 1, "num_generations": 4, "max_completion_length": 4}


def make(kind, model, reward=None, **settings):
    if kind == "SFT":
        return cohort.SFTTrainer(model, cohort.SFTConfig("out", **settings), None, TEXTS, TEXTS)
    args = cohort.GRPOConfig("out", **SMALL | settings)
    return cohort.GRPOTrainer(model, reward or {"builtin": "random"}, args, QUESTIONS)


@pytest.mark.parametrize("kind", ["GRPO", "SFT"])
def test_without_a_peft_config_the_rate_is_a_jobs_for_lora(tiny, script_folder, kind):
    write = write_job if kind == "GRPO" else write_sft_job
    rows = QUESTIONS if kind == "GRPO" else TEXTS
    job = write(script_folder / "job", tiny(), rows, learning_rate=None, max_steps=1)
    run_cohort("train", job)
    (step,) = Run("job/out").metrics
    with pytest.warns(UserWarning, match="no peft_config"):
        assert make(kind, tiny()).job["learning_rate"] == step["learning_rate"]
    assert make(kind, tiny(), learning_rate=3e-4).job["learning_rate"] == 3e-4
    for_all_weights = getattr(trl, f"{kind}Config").learning_rate
    assert getattr(cohort, f"{kind}Config")().learning_rate == for_all_weights
    with pytest.raises(ValueError, match=r"add: peft_config=LoraConfig\("):
        make(kind, tiny(), learning_rate=for_all_weights)


def test_cispos_cap_is_trls(tiny):
    make("GRPO", tiny(), loss_type="cispo").train()
    theirs = trl.GRPOConfig(loss_type="cispo", use_cpu=True, bf16=False)
    assert yaml.safe_load(Path("out/job.yaml").read_text())["epsilon_high"] == theirs.epsilon_high


def test_the_history_ends_with_trls_summary_and_holds_a_resumed_runs_steps(tiny_chat, monkeypatch):
    settings = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    rows = datasets.Dataset.from_list(TEXTS)
    args = trl.SFTConfig("trl", use_cpu=True, bf16=False, **settings)
    theirs = trl.SFTTrainer(str(tiny_chat()), args, train_dataset=rows, eval_dataset=rows)
    theirs.train()
    expected = theirs.state.log_history[-1]

    trainer = make("SFT", tiny_chat(), lora={}, **settings)
    result = trainer.train()
    summary, losses = trainer.state.log_history[-1], [m["loss"] for m in Run("out").metrics]
    assert summary == result.metrics | {"step": 2}
    assert summary.keys() == expected.keys() - {"total_flos"}
    assert summary["epoch"] == expected["epoch"] == trainer.state.epoch
    assert summary["train_loss"] == pytest.approx(sum(losses) / 2)
    assert summary["train_samples_per_second"] == pytest.approx(16 / summary["train_runtime"])

    # An earlier release's run keeps its rate, though a new one without a peft_config gets another.
    monkeypatch.setattr("cohort._trainer.resuming._FORMAT", float("inf"))
    trainer = make("SFT", tiny_chat(), **settings | {"max_steps": 3})
    trainer.train(resume_from_checkpoint=True)
    history, metrics = trainer.state.log_history, Run("out").metrics
    assert [entry["loss"] for entry in history if "loss" in entry] == [m["loss"] for m in metrics]
    assert [entry["step"] for entry in history if "eval_loss" in entry] == [0, 2, 3]
    assert history[-1]["train_loss"] == metrics[2]["loss"]
    assert metrics[2]["learning_rate"] < args.learning_rate


LINES = [
    '{"level": "info", "message": {}}',
    '{"level": "error", "message": "mine"}',
    '{"time":1,"level":"info","source":"","message":null}',
    '{"time":' + "[" * 5000,
    "[1, 2]",
    "",
    "naïve",
]


def test_whatever_a_reward_prints_is_passed_on(tiny, monkeypatch):
    def loud(completions, **_):
        print("\n".join([*LINES, "x" * 100_000]))
        return [0] * len(completions)

    trainer = make("GRPO", tiny(), loud, disable_tqdm=True, prompts_per_step=1)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
        trainer.train()
        stream.seek(0)
        assert "\n".join(LINES).replace("ï", "\\xef") in stream.read()
        stream.close()
        assert trainer.train().global_step == 1


def test_a_failure_keeps_its_cause_after_half_a_line(tiny):
    def broken(**_):
        print("scoring ", end="")
        raise ZeroDivisionError

    with pytest.raises(cohort.TrainingError, match="ZeroDivisionError"):
        make("GRPO", tiny(), broken, max_steps=20).train()


@pytest.mark.parametrize("load_in_4bit", [False, True])
def test_merged_16bit_has_16_bits_and_says_what_they_lose(tiny_chat, capsys, load_in_4bit):
    model, _ = cohort.FastModel.from_pretrained(str(tiny_chat()), load_in_4bit=load_in_4bit)
    model = cohort.FastModel.get_peft_model(model, r=2)
    make("SFT", model, max_steps=1).train()
    model.save_pretrained_merged("merged", save_method="merged_16bit")
    tensors = [t for file in Path("merged").glob("*.safetensors") for t in load_file(file).values()]
    assert {tensor.dtype for tensor in tensors} == {torch.bfloat16}
    assert json.loads(Path("merged/config.json").read_text())["dtype"] == "bfloat16"
    assert "changes the adapter's update by" in capsys.readouterr().err
