"""Translates TRL's and PEFT's settings into a job's.

What is neither translated nor dropped here goes into the job under its own name. The program then
takes it, or says what to use in its place.
"""

import dataclasses
import enum
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cohort._trainer import without_effect
from cohort._trainer.configs import Config, LoraConfig

Settings = dict[str, Any]

# At these values they ask for nothing that Cohort lacks.
_USUAL = {
    "cast_lm_head_to_fp32": False,
    "dataloader_drop_last": False,
    "eval_delay": 0,
    "full_determinism": False,
    "packing": False,
    "router_aux_loss_coef": 0,
    "vllm_importance_sampling_clip_max": 3,
    "vllm_importance_sampling_correction": True,
    "vllm_importance_sampling_mode": "sequence_mask",
}
# The parts of these that say more than how to spread the work.
_OF_LAUNCHERS = {
    "accelerator_config": ("split_batches", "gradient_accumulation_kwargs"),
    "deepspeed": ("optimizer", "scheduler"),
}
_NEVER_QUANTISED = ("lm_head", "embed", "visual", "vision", "projector")


def plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [plain(item) for item in (sorted(value) if isinstance(value, set) else value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    return value.item() if hasattr(value, "item") else str(value)


def assign(job: Settings, name: str, value: Any, source: str) -> None:
    """`source` is what the value comes from. It never takes the place of another in silence."""
    if job.setdefault(name, value) != value:
        raise ValueError(f"{name} is given, but {source} makes it another value. Remove one.")


def _check_launcher(name: str, config: Any) -> None:
    if isinstance(config, str | os.PathLike):
        try:
            is_text = str(config).startswith("{")
            config = json.loads(str(config) if is_text else Path(config).read_text())
        except (OSError, ValueError) as error:
            raise ValueError(f"{name} cannot be read ({error}). Cohort needs none.") from None
    parts = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
    for part in filter(parts.get, _OF_LAUNCHERS[name]):
        raise ValueError(f"{name} has {part}, which Cohort cannot use. Give settings in args.")


def given_settings(args: Config) -> Settings:
    if getattr(args, "max_completion_length", 1) is None:
        raise ValueError("max_completion_length is None. Give a limit, to plan the memory by.")
    job = args.defaults | without_effect.leave_out("", vars(args))
    for name in _OF_LAUNCHERS.keys() & job.keys():
        _check_launcher(name, job.pop(name))
    return without_effect.leave_out(without_effect.OF_A_CONFIG, job)


def _check_generation_batch(job: Settings, batch: int, completions: int) -> None:
    """`batch` is the completions of one of TRL's passes, and `completions` those of a step."""
    for name, unit in (("steps_per_generation", batch), ("generation_batch_size", 1)):
        if (value := job.pop(name, None)) is not None and value * unit != completions:
            raise ValueError(
                f"{name} is {value}, which samples {value * unit} completions at once, but Cohort"
                f" samples the {completions} of one optimizer step. Remove it. To sample ahead of"
                " learning, set max_staleness."
            )


def rows_in_a_step(job: Settings, processes: int, raises_batch: bool) -> int:
    """Takes the batch sizes out. With `raises_batch`, a small one grows as in Unsloth."""
    batch = job.pop("per_device_train_batch_size") * processes
    parts = job.pop("gradient_accumulation_steps")
    group = job.get("num_generations", 1)
    if group > 0 and batch * parts % group and "prompts_per_step" not in job:
        if not raises_batch:
            raise ValueError(
                f"an optimizer step has {batch * parts} completions, which is no multiple of"
                f" num_generations ({group}). Change gradient_accumulation_steps, or set"
                " prompts_per_step."
            )
        batch = group * processes
    rows = int(job.get("prompts_per_step", batch * parts // max(group, 1)))
    _check_generation_batch(job, batch, rows * group)
    return rows


def translate_schedule(job: Settings, rows: int | None, logging_steps: float) -> int | None:
    """Returns how often to evaluate, if at all. `rows` is None where it is not known."""
    # TRL counts each of a batch's updates as a step.
    updates = job.get("num_iterations", 1)
    if job["max_steps"] > 0:
        job["max_steps"] = math.ceil(job["max_steps"] / updates)

    def epoch() -> int:
        if rows is None:
            raise ValueError("an epoch's length is not known here. Give whole numbers of steps.")
        return max(1, math.ceil(rows / job["prompts_per_step"]))

    def interval(strategy: str, steps: float) -> int:
        if strategy == "epoch":
            return epoch()
        if steps >= 1:
            return math.ceil(float(steps / updates))
        total = job["max_steps"] if job["max_steps"] > 0 else epoch() * job["num_train_epochs"]
        return math.ceil(float(steps * total))

    if 0 < job["warmup_steps"] < 1:
        assign(job, "warmup_ratio", job.pop("warmup_steps"), "warmup_steps")
    else:
        job["warmup_steps"] = math.ceil(job["warmup_steps"] / updates)
    if job["lr_scheduler_type"] == "constant":
        job |= {"warmup_steps": 0, "warmup_ratio": 0}
    if job["lr_scheduler_type"] == "constant_with_warmup":
        job["lr_scheduler_type"] = "constant"

    saving, evaluating = job.pop("save_strategy"), job.pop("eval_strategy")
    for name, strategy in (("save_strategy", saving), ("eval_strategy", evaluating)):
        if strategy not in ("no", "steps", "epoch", "best"):
            raise ValueError(f"{name} is {strategy!r} but must be no, steps or epoch.")
    every = job.pop("eval_steps", logging_steps)
    if saving == "best":  # Each evaluated step may be the best.
        if evaluating == "no":
            raise ValueError("save_strategy is 'best', which needs an eval_strategy.")
        saving, job["save_steps"] = evaluating, every
    job["save_steps"] = 0 if saving == "no" else interval(saving, job["save_steps"])
    return None if evaluating == "no" else interval(evaluating, every)


def translate_optimizer(job: Settings) -> None:
    # Paging and 8-bit states only save memory, of which an adapter's states take little.
    if job.get("optim", "adamw").removeprefix("paged_").startswith("adamw"):
        job.pop("optim", None)
    if job.get("data_seed") == job["seed"]:
        del job["data_seed"]
    if not job.get("load_best_model_at_end"):  # Then early evaluations are only logged.
        job.pop("eval_delay", None)
    if job.get("vllm_importance_sampling_mode") == "token_truncate":
        mode = "vllm_importance_sampling_mode"
        cap = job.pop("vllm_importance_sampling_clip_max", 3.0)
        assign(job, "importance_cap", job.pop("vllm_importance_sampling_cap", cap), mode)
        assign(job, "ratio_baseline", "learner", mode)
        del job[mode]
    for name, usual in _USUAL.items():
        if job.get(name) == usual:
            del job[name]
    if not job.get("beta"):
        job.pop("use_bias_correction_kl", None)
    else:
        job.setdefault("use_bias_correction_kl", True)


def check_best_metric(job: Settings) -> None:
    has_reward = job.get("rewards") or "environment" in job
    metric = job.get("metric_for_best_model", "reward" if has_reward else "loss")
    greater = not str(metric).endswith("loss")
    if job.pop("greater_is_better", greater) != greater:
        raise ValueError(
            f"greater_is_better is {not greater}, but the best checkpoint has the"
            f" {'highest' if greater else 'lowest'} {metric}. Remove it."
        )


def _check_quantization(config: Any) -> None:
    given = config if isinstance(config, Mapping) else config.to_dict()
    if not given.get("load_in_4bit") or given.get("bnb_4bit_quant_type") != "nf4":
        raise ValueError('quantization_config needs load_in_4bit and bnb_4bit_quant_type="nf4"')
    for module in given.get("llm_int8_skip_modules") or ():
        if not any(word in module for word in _NEVER_QUANTISED):
            raise ValueError(
                f"llm_int8_skip_modules has {module}, but Cohort quantises all of the decoder's"
                " linear layers. Give a model object, or a quantised checkpoint."
            )


def translate_loading(job: Settings, options: Mapping[str, Any]) -> None:
    """`options` are the keywords of from_pretrained."""
    for name, value in without_effect.leave_out(without_effect.OF_LOADING, options).items():
        if name in ("dtype", "torch_dtype"):
            assign(job, "dtype", str(value).removeprefix("torch."), "model_init_kwargs")
        elif name == "revision":
            assign(job, "model_revision", value, "model_init_kwargs")
        elif name == "quantization_config":
            _check_quantization(value)
            assign(job, "load_in_4bit", True, name)
        else:
            raise ValueError(f"model_init_kwargs has {name}, which Cohort cannot pass on.")


def translate_lora(config: Any) -> Settings:
    if isinstance(config, LoraConfig):
        given = vars(config)
    elif type(config).__name__ == "LoraConfig":
        usual = type(config)()
        names = (field.name for field in dataclasses.fields(config))
        changed = (name for name in names if getattr(config, name) != getattr(usual, name))
        given = vars(LoraConfig(**{name: getattr(config, name) for name in changed}))
    else:
        raise ValueError(f"peft_config is a {type(config).__name__}, but Cohort trains only LoRA.")
    lora = without_effect.leave_out(without_effect.OF_PEFT, given)
    if lora.get("task_type") == "CAUSAL_LM":
        del lora["task_type"]
    return lora
