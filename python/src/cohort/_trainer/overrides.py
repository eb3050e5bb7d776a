"""Refuses what a script puts in the place of those parts of TRL's trainers that Cohort lacks."""

from typing import Any

from cohort._trainer.configs import Config

# Of GRPOTrainer, SFTTrainer and transformers' Trainer. The last two lines are of older releases.
_METHODS = frozenset(
    """
    _build_accelerator_args _calculate_rewards _clip_grad_norm _compute_loss
    _defer_fsdp_gradient_reduction _determine_best_metric _evaluate _finalize_training
    _finish_current_push _generate _generate_and_score_completions _generate_single_turn
    _get_collator_with_removed_columns _get_dataloader _get_eval_sampler _get_grad_norm
    _get_image_inputs _get_learning_rate _get_num_items_in_batch _get_output_dir
    _get_per_token_logps_and_entropies _get_tool_suffix_ids _get_train_sampler _has_mixed_mesh_grads
    _hp_search_setup _init_training_state _inner_training_loop _issue_warnings_after_load
    _load_best_model _load_callback_state _load_from_checkpoint _load_optimizer_and_scheduler
    _load_rng_state _load_scaler _log_completion_extra _log_metric _maybe_log_save_evaluate
    _mixed_mesh_grad_norm _move_model_to_device _prepare_context_parallel_inputs _prepare_dataset
    _prepare_for_training _prepare_input _prepare_inputs _push_from_checkpoint
    _reject_skip_prepare_without_labels _remove_unused_columns _report_to_hp_search _run_epoch _save
    _save_checkpoint _save_optimizer_and_scheduler _save_rng_state _save_scaler _send_telemetry
    _set_signature_columns_if_needed _sync_replicated_trainable_parameters _tokenize_prompts
    _tool_call_loop _track_num_input_tokens _tune_save_checkpoint _update_auto_batch_size
    _validate_args _wrap_model autocast_smart_context_manager call_model_init compute_loss
    compute_loss_context_manager create_accelerator_and_postprocess create_model_card
    create_optimizer create_optimizer_and_scheduler create_scheduler end evaluation_loop
    floating_point_ops get_batch_samples get_cp_size get_decay_parameter_names get_eval_dataloader
    get_gamma_weights get_high_entropy_mask get_learning_rates get_num_trainable_parameters
    get_off_policy_mask get_optimizer_cls_and_kwargs get_optimizer_group get_resumed_dataloader
    get_sp_size get_test_dataloader get_total_train_batch_size get_tp_size get_train_dataloader
    hyperparameter_search init_hf_repo is_local_process_zero log loss_is_scaled_for_ga
    metrics_format num_examples pop_callback predict prediction_step remove_callback
    set_initial_training_values store_flos training_step
    _get_last_hidden_state _get_per_token_logps _move_model_to_vllm _prepare_non_packed_dataloader
    _prepare_packed_dataloader compute_liger_loss prediction_loop
    """.split()  # noqa: SIM905
)
# What TRL's trainers set when they are made, and read as they train.
_ATTRIBUTES = frozenset(
    """
    _buffered_inputs _created_lr_scheduler _current_train_step_time _dist _entropy_bonus_enabled
    _entropy_window_stats _env_tools _environment_pool _formatting_func _has_async_funcs
    _is_vision_dataset _is_vlm _last_loaded_step _last_world_entropy _loggers_initialized _logs
    _loss_shifts_labels _memory_tracker _metrics _mixed_mesh_grads _multi_environment
    _pending_extra_logs _pending_metrics _signature_columns _skip_prepare_dataset _standalone_tools
    _step _tokenizer _total_train_tokens _tp_size _train_batch_size async_loop
    async_loop_ready_event async_loop_thread aux_loss_enabled beta callback_handler can_return_loss
    chat_template chat_template_kwargs commit_scheduler completion_only_loss compute_loss_func
    compute_metrics continuous_batching_config control current_flos data_collator deepspeed
    entropy_coef environment_factories environments eos_token_id eos_token_ids epsilon_high
    epsilon_low generation_config generation_kwargs hp_name hp_search_backend hub_model_id
    importance_sampling_level is_distributed_loading_by_transformers is_fsdp_xla_enabled
    is_fsdp_xla_v1_enabled is_fsdp_xla_v2_enabled is_in_train is_model_parallel label_names
    label_smoother log_completions log_multimodal log_unique_prompts loss_type lr_scheduler
    mask_truncated_completions max_completion_length max_prompt_length max_tool_calling_iterations
    maybe_activation_offload_context min_p model_accepts_loss_kwargs model_init model_wrapped
    multi_objective_aggregation neftune_noise_alpha num_completions_to_print num_generations
    num_generations_eval num_iterations off_policy_mask_threshold optimizer optimizer_cls_and_kwargs
    pad_to_multiple_of padding_free place_model_on_device preprocess_logits_for_metrics ref_model
    repetition_penalty reward_func_names reward_processing_classes reward_weights rollout_func
    router_aux_loss_coef scale_rewards shuffle_dataset temperature top_entropy_quantile top_k top_p
    use_adaptive_entropy use_transformers_continuous_batching use_vllm vllm_generation
    vllm_gpu_memory_utilization vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
    vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_mode
    vllm_tensor_parallel_size
    """.split()  # noqa: SIM905
)


def _never_called(names: list[str]) -> ValueError:
    return ValueError(
        f"the trainer overrides {', '.join(names)}, which Cohort never calls, since it trains in"
        " another process. Use settings, rewards and trainer.state.log_history instead."
    )


def check_attribute(name: str) -> None:
    """Before it is set on a trainer."""
    if name in _METHODS:
        raise _never_called([name])
    if name in _ATTRIBUTES:
        raise ValueError(f"Cohort would not read trainer.{name}. Change trainer.args instead.")


def check_trainer(trainer: type, base: type, evaluates: bool) -> None:
    """`base` is Cohort's own. With `evaluates`, TRL would call `evaluate` as it trains."""
    names = sorted(_METHODS.intersection(dir(trainer)))
    if evaluates and getattr(trainer, "evaluate") is not vars(base)["evaluate"]:  # noqa: B009
        names.append("evaluate during training")
    if names:
        raise _never_called(names)
    for name in sorted(_ATTRIBUTES.intersection(dir(trainer))):
        check_attribute(name)


def check_config(config: Any) -> None:
    """Only an object's own attributes are settings."""
    for name in sorted(set(dir(type(config))) - set(dir(Config))):
        value = getattr(type(config), name)
        if name == "__post_init__" or not (name.startswith("_") or callable(value)):
            raise ValueError(
                f"Cohort would not read {type(config).__name__}.{name}. Give settings as keywords."
            )
