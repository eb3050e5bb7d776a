"""The settings of TRL, PEFT and Unsloth that a trainer accepts and leaves out of the job.

None of them can change what is trained by more than rounding.
"""

import fnmatch
import functools
from collections.abc import Mapping
from typing import Any

_SPEED_AND_MEMORY = """
    activation_checkpointing activation_checkpointing_kwargs activation_offloading
    auto_find_batch_size batch_eval_metrics bf16_full_eval cache_implementation
    dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers
    dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor
    dataset_num_proc ddp_* ds3_gather_for_generation eval_accumulation_steps
    eval_do_concat_batches eval_packing eval_use_gather_object fsdp fsdp_* gradient_checkpointing
    gradient_checkpointing_kwargs liger_kernel_config local_rank pad_to_multiple_of pad_token
    padding_free per_device_eval_batch_size remove_unused_columns tf32 torch_compile*
    torch_empty_cache_steps transformers_continuous_batching_config trust_remote_code unsloth_*
    use_cache use_liger_* use_transformers_* use_vllm vllm_enable_sleep_mode
    vllm_gpu_memory_utilization vllm_group_port vllm_max_model_length vllm_mode vllm_model_impl
    vllm_server_* vllm_tensor_parallel_size
"""
_LOGGING_AND_SAVING = """
    debug disable_tqdm do_eval do_predict do_train enable_jit_checkpoint eval_on_start
    include_for_metrics include_num_input_tokens_seen log_level* log_multimodal log_on_each_node
    log_unique_prompts logging_* num_completions_to_print overwrite_output_dir
    prediction_loss_only project restore_callback_states_from_checkpoint save_on_each_node
    save_only_model skip_memory_metrics trackio_*
"""
_PARTS_OF_WHAT_IS_REFUSED = """
    entropy_coef_* entropy_target hub_* length_column_name packing_strategy ref_model_*
    truncation_mode vespo_*
"""

OF_A_CONFIG = _SPEED_AND_MEMORY + _LOGGING_AND_SAVING + _PARTS_OF_WHAT_IS_REFUSED
OF_LOADING = "attn_implementation device_map low_cpu_mem_usage trust_remote_code use_cache"
OF_PEFT = "auto_mapping base_model_name_or_path peft_type peft_version revision runtime_config"
OF_UNSLOTH = """
    device_map fast_inference float8_kv_cache gpu_memory_utilization max_lora_rank
    offload_embedding temporary_location trust_remote_code unsloth_* use_exact_model_name
    use_gradient_checkpointing
"""


@functools.cache
def _matches(name: str, patterns: str) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns.split())


def leave_out(patterns: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are None go too."""
    return {k: v for k, v in settings.items() if v is not None and not _matches(k, patterns)}
