"""The scripts of TRL's README under Cohort, and their updates against TRL's own trainers.

The scripts have no peft_config, so they get a job's rate for LoRA, which TRL is given too.
"""

import importlib.metadata
import re
import subprocess
import sys

import datasets
import peft
import pytest
import torch
import transformers
import trl
import trl.rewards
from support.answers import CONVERSATIONS
from support.episodes import scripted_model
from support.job_service import cohort
from support.reference import relative_error, saved_adapter
from support.training import Run, write_rows

pytestmark = pytest.mark.filterwarnings("ignore")
ON_A_CPU = {"use_cpu": True, "bf16": False, "output_dir": "trl", "save_steps": 1}


def run_script(trainer, model, rows, folder):
    """Returns the run once more, with every step saved and every sample logged."""
    readme = importlib.metadata.metadata("trl").get_payload()
    script = next(s for s in re.findall(r"```python\n(.*?)```", readme, re.S) if trainer in s)
    (folder / "data").mkdir()
    write_rows(folder / "data/train.jsonl", rows)
    script = script.replace("from trl", "from cohort")
    script = re.sub(r'"trl-lib/.*?"', '"data"', re.sub(r'"Qwen/.*?"', f'"{model}"', script))
    (folder / "train.py").write_text(script)
    result = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "3/3" in result.stderr

    changes = ["output_dir=" + str(folder / "again"), "save_steps=1", "log_completions=true"]
    cohort("train", folder / "trainer_output/job.yaml", *(f"--set={text}" for text in changes))
    run = Run(folder / "again")
    assert run.adapter_bytes == Run(folder / "trainer_output").adapter_bytes
    return run


def untrained(model, run):
    """B starts at zero, so the first update leaves A as it was."""
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    adapted = peft.PeftModel.from_pretrained(base, run.checkpoint(1), is_trainable=True)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.zeros_(parameter)
    return adapted


def assert_same_updates(run, folder):
    for step in (1, 3):
        ours = saved_adapter(run.checkpoint(step))
        theirs = saved_adapter(folder / f"trl/checkpoint-{step}")
        ours, theirs = ({k: v for k, v in t.items() if "lora_B" in k} for t in (ours, theirs))
        assert relative_error(ours, theirs) < 1e-3, step


def test_grpo(script_folder):
    model = scripted_model("qwen3", script_folder / "model", ["\\boxed{1}"], letters="")
    rows = [{"prompt": [{"role": "user", "content": "What is 3 - 2?"}], "solution": "$1$"}]
    run = run_script("GRPOTrainer", model, rows, script_folder)
    assert run.metrics[0]["reward_std"] > 0

    def same_samples(prompts, trainer):
        lines = run.completions(trainer.state.global_step + 1)
        text = trainer.processing_class.apply_chat_template(prompts[0], add_generation_prompt=True)
        assert lines[0]["prompt_ids"] == text["input_ids"]
        return {
            k: [line[k] for line in lines] for k in ("prompt_ids", "completion_ids", "logprobs")
        }

    trl.GRPOTrainer(
        model=untrained(model, run),
        reward_funcs=trl.rewards.accuracy_reward,
        train_dataset=datasets.Dataset.from_list(rows),
        args=trl.GRPOConfig(**ON_A_CPU, learning_rate=2e-5),
        rollout_func=same_samples,
    ).train()
    assert_same_updates(run, script_folder)


def test_sft(script_folder, tiny_chat):
    rows = CONVERSATIONS * 2
    run = run_script("SFTTrainer", tiny_chat(), rows, script_folder)
    trl.SFTTrainer(
        model=untrained(tiny_chat(), run),
        train_dataset=datasets.Dataset.from_list(rows),
        args=trl.SFTConfig(**ON_A_CPU, learning_rate=1e-4),
    ).train()
    assert_same_updates(run, script_folder)
