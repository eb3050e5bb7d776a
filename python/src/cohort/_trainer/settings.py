"""Translates TRL's and PEFT's settings into a job's.

What is neither translated nor dropped here goes into the job under its own name. The program then
takes it, or says what to use in its place.
"""

import dataclasses
import enum
import fnmatch
import math
import os
import warnings
from collections.abc import Mapping
from typing import Any

from cohort._trainer.configs import Config, LoraConfig

Settings = dict[str, Any]

# These change only TRL's speed, memory or logging, or refine a feature that is refused.
_WITHOUT_EFFECT = """
    accelerator_config activation_offloading auto_find_batch_size batch_eval_metrics
    bf16_full_eval cache_implementation dataloader_* dataset_num_proc ddp_* debug deepspeed
    disable_tqdm do_eval do_predict do_train ds3_gather_for_generation enable_jit_checkpoint
    entropy_coef_* entropy_target eval_accumulation_steps eval_delay eval_do_concat_batches
    eval_on_start eval_packing eval_use_gather_object fsdp* generation_batch_size
    gradient_checkpointing* greater_is_better hub_* include_for_metrics
    include_num_input_tokens_seen length_column_name liger_kernel_config local_rank log_level*
    log_multimodal log_on_each_node log_unique_prompts logging_* num_completions_to_print
    overwrite_output_dir packing_strategy pad_to_multiple_of pad_token padding_free
    per_device_eval_batch_size prediction_loss_only project ref_model_* remove_unused_columns
    restore_callback_states_from_checkpoint router_aux_loss_coef save_on_each_node
    save_only_model skip_memory_metrics steps_per_generation tf32 torch_compile*
    torch_empty_cache_steps trackio_* transformers_continuous_batching_config truncation_mode
    trust_remote_code unsloth_* use_cache use_liger_* use_transformers_* use_vllm vespo_*
    vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_group_port vllm_importance_sampling_*
    vllm_max_model_length vllm_mode* vllm_server_* vllm_tensor_parallel_size
""".split()  # noqa: SIM905
_LOADING_WITHOUT_EFFECT = {"attn_implementation", "device_map", "low_cpu_mem_usage", "use_cache"}
_LOADING_WITHOUT_EFFECT |= {"trust_remote_code"}
_PEFT_WITHOUT_EFFECT = {"peft_type", "peft_version", "task_type", "base_model_name_or_path"}
_PEFT_WITHOUT_EFFECT |= {"revision", "runtime_config", "inference_mode", "auto_mapping"}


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


def given_settings(args: Config) -> Settings:
    def matters(name: str) -> bool:
        return not any(fnmatch.fnmatch(name, pattern) for pattern in _WITHOUT_EFFECT)

    if getattr(args, "max_completion_length", 1) is None:
        raise ValueError("max_completion_length is None. Give a limit, to plan the memory by.")
    return {k: v for k, v in vars(args).items() if v is not None and matters(k)}


def rows_in_a_step(job: Settings, processes: int, raises_batch: bool) -> int:
    """Takes the batch sizes out. With `raises_batch`, a small one grows as in Unsloth."""
    batch = job.pop("per_device_train_batch_size")
    parts = job.pop("gradient_accumulation_steps") * processes
    group = job.get("num_generations", 1)
    if "prompts_per_step" in job:
        return int(job["prompts_per_step"])
    if batch * parts % group and not raises_batch:
        raise ValueError(
            f"an optimizer step has {batch * parts} completions, which is no multiple of"
            f" num_generations ({group}). Change gradient_accumulation_steps, or set"
            " prompts_per_step."
        )
    return int(parts if batch * parts % group else batch * parts // group)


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
        job["warmup_ratio"] = job.pop("warmup_steps")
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
    job["save_steps"] = 0 if saving in ("no", "best") else interval(saving, job["save_steps"])
    every = job.pop("eval_steps", logging_steps)
    return None if evaluating == "no" else interval(evaluating, every)


def translate_optimizer(job: Settings) -> None:
    # Paging and 8-bit states only save memory, of which an adapter's states take little.
    if job.get("optim", "adamw").removeprefix("paged_").startswith("adamw"):
        job.pop("optim", None)
    if job.get("data_seed") == job["seed"]:
        del job["data_seed"]
    if job.get("train_sampling_strategy") in ("random", "sequential"):
        job["shuffle_dataset"] = job.pop("train_sampling_strategy") == "random"
    for name in ("disable_dropout", "full_determinism", "cast_lm_head_to_fp32", "packing"):
        if job.get(name) is False:
            del job[name]
    if not job.get("beta"):
        job.pop("use_bias_correction_kl", None)
    elif "use_bias_correction_kl" not in job:
        warnings.warn("the KL term is TRL's with use_bias_correction_kl=False", stacklevel=2)


def translate_loading(job: Settings, options: Mapping[str, Any]) -> None:
    """`options` are the keywords of from_pretrained."""
    if job.pop("bf16", True) is False and not job.get("fp16"):
        job.setdefault("dtype", "float32")
    for name, value in options.items():
        if value is None or name in _LOADING_WITHOUT_EFFECT:
            continue
        if name in ("dtype", "torch_dtype"):
            job["dtype"] = str(value).removeprefix("torch.")
        elif name == "revision":
            job["model_revision"] = value
        elif name != "quantization_config":
            raise ValueError(f"model_init_kwargs has {name}, which Cohort cannot pass on.")
        elif getattr(value, "load_in_4bit", False) and value.bnb_4bit_quant_type == "nf4":
            job["load_in_4bit"] = True
        else:
            raise ValueError('quantization_config needs load_in_4bit and bnb_4bit_quant_type="nf4"')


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
    return {k: v for k, v in given.items() if v is not None and k not in _PEFT_WITHOUT_EFFECT}
