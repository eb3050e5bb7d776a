"""A user's training script: python -m features.script trl|cohort JOB.json

Its last line is the seconds that it took after its imports.
"""

import importlib
import json
import sys
import time
from pathlib import Path

import datasets

from features.user_code import reward


def main() -> None:
    library, path = importlib.import_module(sys.argv[1]), Path(sys.argv[2])
    job = json.loads(path.read_text())
    kind = {"grpo": "GRPO", "sft": "SFT", "distill": "Distillation"}[job["method"]]
    trainer, config = getattr(library, f"{kind}Trainer"), getattr(library, f"{kind}Config")
    lora = importlib.import_module("peft" if sys.argv[1] == "trl" else "cohort").LoraConfig
    began = time.perf_counter()

    rows = datasets.Dataset.from_json(job["dataset"]["path"], cache_dir=str(path.parent))
    if "image" in rows.column_names:
        rows = rows.cast_column("image", datasets.Image())
    settings = {key: job[key] for key in ("max_steps", "max_completion_length") if key in job}
    arguments = {}
    if kind == "GRPO":
        settings["num_generations"] = job["num_generations"]
        arguments["reward_funcs"] = reward
    if kind == "Distillation":
        settings["teacher_model_init_kwargs"] = {"dtype": job["dtype"]}
        arguments["teacher_model"] = job["teacher"]["model"]
    args = config(
        str(path.parent / "out"),
        per_device_train_batch_size=job["prompts_per_step"] * job.get("num_generations", 1),
        model_init_kwargs={"dtype": job["dtype"]},
        bf16=job["dtype"] == "bfloat16",
        use_cpu=True,
        gradient_checkpointing=False,
        report_to="none",
        **settings,
    )
    modules = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    adapter = lora(r=16, lora_alpha=32, target_modules=modules)
    trainer(job["model"], args=args, train_dataset=rows, peft_config=adapter, **arguments).train()
    print(time.perf_counter() - began)


if __name__ == "__main__":
    main()
