"""Times TRL's trainer on a folder that `cohort bench --keep` wrote. Prints a JSON line."""

import argparse
import itertools
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
import yaml

SAMPLERS: dict[str, dict[str, Any]] = {
    "generate": {},
    "continuous": {"use_transformers_continuous_batching": True},
    "vllm": {"use_vllm": True, "vllm_mode": "colocate"},
}


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class TimedTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """Notes when each step's generation begins and ends."""

    marks: list[tuple[float, float]]

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        began = now()
        batch = super()._generate_and_score_completions(inputs)
        self.marks.append((began, now()))
        # An end token that comes early would spare TRL work that Cohort does.
        assert batch["completion_mask"].float().mean() > 0.99
        return batch


class StepClock(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.marks.append(now())

    on_step_end = on_train_begin


def load_inputs(folder: Path, dtype: str) -> tuple[Any, Any, Any]:
    """The model with random weights, its tokenizer or processor, and the rows."""
    config = transformers.AutoConfig.from_pretrained(folder / "model")
    processor = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "model/tokenizer.json"),
        eos_token="<|end|>",
        pad_token="<|end|>",
    )
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().split("\n") if line]
    dataset = datasets.Dataset.from_list(rows)
    auto = transformers.AutoModelForCausalLM
    if hasattr(config, "vision_config"):
        auto = transformers.AutoModelForImageTextToText
        processor = transformers.Qwen3VLProcessor(
            image_processor=transformers.AutoImageProcessor.from_pretrained(folder / "model"),
            video_processor=transformers.Qwen3VLVideoProcessor(),
            tokenizer=processor,
            chat_template=(folder / "model/chat_template.jinja").read_text(),
        )
        dataset = dataset.map(lambda row: {"image": str(folder / row["image"])})
        dataset = dataset.cast_column("image", datasets.Image())
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = auto.from_config(config, dtype=getattr(torch, dtype))
    return model, processor, dataset


def random_reward(completions: list[Any], **_: Any) -> list[float]:
    return [random.random() for _ in completions]


def shared_settings(args: argparse.Namespace, scratch: Path, step_size: int) -> dict[str, Any]:
    return {
        "output_dir": str(scratch),
        "max_steps": args.warmup + args.steps,
        "per_device_train_batch_size": args.micro_batch,
        "gradient_accumulation_steps": step_size // args.micro_batch,
        "gradient_checkpointing": False,
        "use_liger_kernel": args.liger,
        "bf16": args.dtype == "bfloat16",
        "use_cpu": not torch.cuda.is_available(),
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }


def lora_of(job: dict[str, Any], model: Any) -> peft.LoraConfig:
    """On every linear module of the decoder's layers, as Cohort has it by default."""
    modules = model.get_decoder().layers.named_modules()
    names = {name.split(".")[-1] for name, module in modules if isinstance(module, torch.nn.Linear)}
    lora = job["lora"]
    return peft.LoraConfig(
        r=lora["r"], lora_alpha=lora["lora_alpha"], target_modules=names, task_type="CAUSAL_LM"
    )


def time_sft(args: argparse.Namespace, job: dict[str, Any], scratch: Path) -> dict[str, float]:
    model, processor, dataset = load_inputs(args.folder, args.dtype)
    settings = shared_settings(args, scratch, job["prompts_per_step"])
    # In order, so that each step has the rows that it has in Cohort.
    config = trl.SFTConfig(**settings, max_length=None, train_sampling_strategy="sequential")
    clock = StepClock()
    trl.SFTTrainer(
        model,
        config,
        train_dataset=dataset,
        processing_class=processor,
        peft_config=lora_of(job, model),
        callbacks=[clock],
    ).train()
    seconds = statistics.median([b - a for a, b in itertools.pairwise(clock.marks)][args.warmup :])
    return {"step_s": seconds, "rollout_s": 0, "learn_s": seconds}


def time_grpo(args: argparse.Namespace, job: dict[str, Any], scratch: Path) -> dict[str, float]:
    length = job["max_completion_length"]
    model, processor, dataset = load_inputs(args.folder, args.dtype)
    banned = [1, 2, 3, 4] if "image" in dataset.column_names else None
    forced: dict[str, Any] = {"min_new_tokens": length, "suppress_tokens": banned}
    if args.sampler == "vllm":  # It loads the model from a folder.
        model.save_pretrained(scratch)
        processor.save_pretrained(scratch)
        model.name_or_path = model.config._name_or_path = str(scratch)
        forced = {"ignore_eos": True, "logit_bias": dict.fromkeys(banned or [], -100)}
    config = trl.GRPOConfig(
        **shared_settings(args, scratch, job["prompts_per_step"] * job["num_generations"]),
        num_generations=job["num_generations"],
        max_completion_length=length,
        generation_kwargs=forced,
        **SAMPLERS[args.sampler],
    )
    trainer = TimedTrainer(
        model,
        random_reward,
        config,
        dataset,
        processing_class=processor,
        peft_config=lora_of(job, model),
    )
    trainer.marks = []
    trainer.train()
    ends = [*(began for began, _ in trainer.marks[1:]), now()]
    steps = list(zip(trainer.marks, ends, strict=True))[args.warmup :]
    return {
        "step_s": statistics.median(end - began for (began, _), end in steps),
        "rollout_s": statistics.median(sampled - began for (began, sampled), _ in steps),
        "learn_s": statistics.median(end - sampled for (_, sampled), end in steps),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sampler", choices=SAMPLERS, default="generate")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], required=True)
    parser.add_argument("--liger", action="store_true")
    parser.add_argument("--micro-batch", type=int, default=8, help="completions or rows at once")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--warmup", type=int, default=1)
    parser.add_argument("--threads", type=int, required=True)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    # cuDNN plans its attention anew for each length, which makes decoding far slower.
    torch.backends.cuda.enable_cudnn_sdp(False)
    job = yaml.safe_load((args.folder / "job.yaml").read_text())
    with tempfile.TemporaryDirectory() as scratch:
        times = (time_sft if job["method"] == "sft" else time_grpo)(args, job, Path(scratch))
    print(json.dumps(times | {"peak_gpu_gib": torch.cuda.max_memory_reserved() / 2**30}))


if __name__ == "__main__":
    main()
