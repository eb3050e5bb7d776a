"""Trains a GRPO job with TRL: python trl_job.py JOB.yaml FOLDER

The job is the job.yaml that a run wrote, which has every setting. Its reward is edit_similarity.
"""

import json
import sys
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
import yaml
from rapidfuzz.distance import Levenshtein

SHARED = (
    "seed max_steps num_generations max_completion_length temperature learning_rate "
    "lr_scheduler_type max_grad_norm loss_type beta epsilon scale_rewards save_steps"
)


def edit_similarity(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    texts = [(c if isinstance(c, str) else c[0]["content"]).strip() for c in completions]
    return [Levenshtein.normalized_similarity(*pair) for pair in zip(texts, answer, strict=True)]


def read_rows(dataset: dict[str, Any]) -> Any:
    rows = [json.loads(line) for line in Path(dataset["path"][0]).read_text().splitlines()]
    if "system_prompt" in dataset:
        system = {"role": "system", "content": dataset["system_prompt"]}
        rows = [row | {"prompt": [system, *row["prompt"]]} for row in rows]
    return datasets.Dataset.from_list(rows)


def load_policy(job: dict[str, Any], dtype: torch.dtype) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype)
    lora = job["lora"]
    if "init_from" in lora:
        return peft.PeftModel.from_pretrained(model, lora["init_from"], is_trainable=True)
    return peft.get_peft_model(model, peft.LoraConfig(**lora, task_type="CAUSAL_LM"))


def main() -> None:
    job = yaml.safe_load(Path(sys.argv[1]).read_text())
    gpu = torch.cuda.is_available()
    transformers.set_seed(job["seed"])
    # Where TRL is fastest on a CPU: a whole step at once if its rows are short.
    at_once = job["prompts_per_step"] if job["max_completion_length"] < 8 else 1
    config = trl.GRPOConfig(
        **{name: job[name] for name in SHARED.split()},
        output_dir=sys.argv[2],
        per_device_train_batch_size=job["num_generations"] * at_once,
        gradient_accumulation_steps=job["prompts_per_step"] // at_once,
        save_only_model=True,
        gradient_checkpointing=False,
        bf16=gpu,
        use_cpu=not gpu,
        report_to="none",
    )
    policy = load_policy(job, torch.bfloat16 if gpu else torch.float32)
    trl.GRPOTrainer(policy, edit_similarity, config, read_rows(job["dataset"])).train()


if __name__ == "__main__":
    main()
