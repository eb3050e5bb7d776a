"""Times TRL's GRPOTrainer on a folder that `cohort bench --keep` wrote. Prints a JSON line."""

import argparse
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


def load_inputs(folder: Path, dtype: torch.dtype) -> tuple[Any, Any, Any]:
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
        return auto.from_config(config, dtype=dtype), processor, dataset


def random_reward(completions: list[Any], **_: Any) -> list[float]:
    return [random.random() for _ in completions]


def time_steps(args: argparse.Namespace, scratch: Path) -> dict[str, float]:
    job = yaml.safe_load((args.folder / "job.yaml").read_text())
    gpu, length = torch.cuda.is_available(), job["max_completion_length"]
    model, processor, dataset = load_inputs(args.folder, torch.bfloat16 if gpu else torch.float32)
    banned = [1, 2, 3, 4] if "image" in dataset.column_names else None
    forced: dict[str, Any] = {"min_new_tokens": length, "suppress_tokens": banned}
    if args.sampler == "vllm":  # It loads the model from a folder.
        model.save_pretrained(scratch)
        processor.save_pretrained(scratch)
        model.name_or_path = model.config._name_or_path = str(scratch)
        forced = {"ignore_eos": True, "logit_bias": dict.fromkeys(banned or [], -100)}
    config = trl.GRPOConfig(
        output_dir=str(scratch),
        max_steps=args.warmup + args.steps,
        num_generations=job["num_generations"],
        max_completion_length=length,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=job["prompts_per_step"]
        * job["num_generations"]
        // args.micro_batch,
        generation_kwargs=forced,
        gradient_checkpointing=False,
        use_liger_kernel=args.liger,
        bf16=gpu,
        use_cpu=not gpu,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        **SAMPLERS[args.sampler],
    )
    lora = peft.LoraConfig(**{k: job["lora"][k] for k in ("r", "lora_alpha", "target_modules")})
    trainer = TimedTrainer(
        model, random_reward, config, dataset, processing_class=processor, peft_config=lora
    )
    trainer.marks = []
    trainer.train()
    ends = [*(began for began, _ in trainer.marks[1:]), now()]
    steps = list(zip(trainer.marks, ends, strict=True))[args.warmup :]
    return {
        "step_s": statistics.median(end - began for (began, _), end in steps),
        "rollout_s": statistics.median(sampled - began for (began, sampled), _ in steps),
        "learn_s": statistics.median(end - sampled for (_, sampled), end in steps),
        "peak_gpu_gib": torch.cuda.max_memory_reserved() / 2**30 if gpu else 0,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sampler", choices=SAMPLERS, default="generate")
    parser.add_argument("--liger", action="store_true")
    parser.add_argument("--micro-batch", type=int, default=8, help="completions at once")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--warmup", type=int, default=1)
    parser.add_argument("--threads", type=int, required=True)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    # cuDNN plans its attention anew for each length, which makes decoding far slower.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(time_steps(args, Path(scratch))))


if __name__ == "__main__":
    main()
