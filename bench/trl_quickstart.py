"""Trains the quickstart job with TRL: python trl_quickstart.py JOB.yaml FOLDER SEED

It leaves an adapter at each evaluation's step, and the time up to each in seconds.json.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
import yaml
from rapidfuzz.distance import Levenshtein


def edit_similarity(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    texts = [completion[0]["content"].strip() for completion in completions]
    return [Levenshtein.normalized_similarity(*pair) for pair in zip(texts, answer, strict=True)]


class Clock(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.began = 0.0
        self.seconds: list[tuple[int, float]] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self.seconds.append((state.global_step, time.perf_counter() - self.began))


def main() -> None:
    path, folder, seed = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    job = yaml.safe_load(path.read_text())
    system = {"role": "system", "content": job["dataset"]["system_prompt"]}
    rows = map(json.loads, (path.parent / job["dataset"]["path"]).read_text().splitlines())
    dataset = datasets.Dataset.from_list(
        [row | {"prompt": [system, *row["prompt"]]} for row in rows]
    )
    gpu = torch.cuda.is_available()
    transformers.set_seed(seed)
    config = trl.GRPOConfig(
        output_dir=str(folder),
        seed=seed,
        max_steps=job["max_steps"],
        num_generations=job["num_generations"],
        per_device_train_batch_size=job["num_generations"],
        gradient_accumulation_steps=job["prompts_per_step"],
        max_completion_length=job["max_completion_length"],
        learning_rate=float(job["learning_rate"]),
        lr_scheduler_type="constant",
        loss_type="dapo",
        save_steps=job["eval"]["every_steps"],
        save_only_model=True,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "bfloat16" if gpu else "float32"},
        bf16=gpu,
        use_cpu=not gpu,
        report_to="none",
    )
    lora = peft.LoraConfig(**job["lora"], target_modules="all-linear", task_type="CAUSAL_LM")
    clock = Clock()
    trainer = trl.GRPOTrainer(
        job["model"], edit_similarity, config, dataset, peft_config=lora, callbacks=[clock]
    )
    trainer.train()
    (folder / "seconds.json").write_text(json.dumps(clock.seconds))


if __name__ == "__main__":
    main()
