#include "job/file/hints.h"

#include <fnmatch.h>
#include <google/protobuf/descriptor.h>

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "cohort/v1/job.pb.h"

namespace cohort {
namespace {

namespace pb = google::protobuf;

struct Hint {
  const char* patterns;  // Globs, separated by spaces. The first entry that matches is used.
  const char* text;
};

// GRPOConfig and SFTConfig with the TrainingArguments that they inherit, and the arguments of TRL's
// scripts.
constexpr Hint kTrlHints[] = {
    {"model_name_or_path model_name", "Use model."},
    {"dataset_name train_dataset", "Use dataset.path, with a hub id or files."},
    {"dataset_config", "Use dataset.name."},
    {"eval_dataset do_eval", "Use eval.path."},
    {"reward_funcs", "Use rewards, with an item such as {python: \"rewards.py:my_reward\"}."},
    {"reward_weights", "Give each item of rewards a weight."},
    {"use_peft peft_config lora_r lora_target_modules", "Cohort always trains LoRA. Use lora."},
    {"per_device_train_batch_size gradient_accumulation_steps generation_batch_size "
     "steps_per_generation",
     "Use prompts_per_step, which is the completions of one optimizer step over all devices, "
     "divided by num_generations."},
    {"auto_find_batch_size pad_to_multiple_of torch_empty_cache_steps",
     "Micro-batches are packed to fit the free memory. Use micro_batch_tokens to set their size."},
    {"per_device_eval_batch_size eval_accumulation_steps",
     "Evaluation is batched as generation is. Use max_decode_batch to limit that."},
    {"num_generations_eval", "Use eval.num_generations."},
    {"eval_steps eval_strategy eval_delay eval_on_start",
     "Use eval.every_steps. Evaluation also runs before the first step and after the last."},
    {"eval_do_concat_batches eval_use_gather_object prediction_loss_only include_for_metrics "
     "batch_eval_metrics greater_is_better do_predict",
     "Use metric_for_best_model: the best checkpoint has the highest reward or the lowest loss."},
    {"bf16 fp16 bf16_full_eval fp16_full_eval tf32 torch_dtype model_init_kwargs "
     "cast_lm_head_to_fp32",
     "Use dtype: bfloat16 or float32."},
    {"load_in_8bit quantization_config bnb_4bit_* use_bnb_nested_quant",
     "Use load_in_4bit: true, which is NF4, or a quantised checkpoint."},
    {"trust_remote_code", "Cohort never runs a model's code. Remove it."},
    {"router_aux_loss_coef", "Routers are frozen, so there is no load to balance. Remove it."},
    {"disable_dropout", "Use lora.lora_dropout, which is 0 by default."},
    {"vllm_importance_sampling_* off_policy_mask_threshold",
     "Use ratio_baseline and importance_cap to correct for the sampler, and max_staleness to "
     "bound how far off-policy it is."},
    {"vllm_gpu_memory_utilization", "Use kv_cache_tokens, or leave it to be chosen."},
    {"vllm_tensor_parallel_size", "Use tensor_parallel_size, or leave it to be chosen."},
    {"vllm_max_model_length", "Use max_prompt_length and max_completion_length."},
    {"vllm_structured_outputs_regex",
     "Sampling cannot be constrained. Use a reward such as {builtin: regex, pattern: ...}."},
    {"use_vllm vllm_* use_transformers_* transformers_continuous_batching_config "
     "cache_implementation use_cache",
     "Cohort has its own sampler. Use --rollout-gpus to choose its GPUs."},
    {"min_p repetition_penalty generation_kwargs",
     "Use temperature, top_p, top_k and stop_strings, which are all that the sampler has."},
    {"environment_factory", "Use environment: {python: \"env.py:MyEnv\"}."},
    {"rollout_func", "Use agent: {python: \"agent.py:run\"}."},
    {"vespo_*", "The vespo loss is not supported. Use loss_type: sapo or cispo for a soft bound."},
    {"multi_objective_aggregation",
     "Rewards are summed by weight and then scaled. Use their weights and scale_rewards."},
    {"sync_ref_model ref_model_*",
     "The reference stays the starting policy. Use a new job with lora.init_from to move it."},
    {"top_entropy_quantile entropy_* use_adaptive_entropy",
     "The loss has no entropy term. Use a higher epsilon_high or temperature to keep exploring."},
    {"label_smoothing_factor neftune_noise_alpha label_names",
     "The loss of method: sft is the plain negative log-likelihood. Remove it."},
    {"max_length max_seq_length truncation_mode",
     "No row is cut. Use max_prompt_length, with dataset.on_bad_row: skip to leave longer ones "
     "out."},
    {"packing packing_strategy eval_packing padding_free pad_token",
     "Rows are always packed, without padding. Use prompts_per_step for the rows in a step."},
    {"completion_only_loss", "Use assistant_only_loss, which covers completions too."},
    {"dataset_text_field dataset_kwargs",
     "Use dataset.prompt_column and dataset.completion_column."},
    {"activation_offloading", "Activations are recomputed when memory is short. Remove it."},
    {"chat_template_path", "Use chat_template."},
    {"eos_token", "An answer ends as the chat template ends it. Use chat_template to change that."},
    {"teacher_model teacher_model_name_or_path teacher_model_revision", "Use teacher.model."},
    {"optim optim_*",
     "The optimizer is AdamW. Use adam_beta1, adam_beta2, adam_epsilon and weight_decay."},
    {"lr_scheduler_kwargs", "Use lr_scheduler_type with warmup_steps or warmup_ratio."},
    {"average_tokens_across_devices", "The loss is always averaged over all ranks. Remove it."},
    {"gradient_checkpointing_kwargs activation_checkpointing*",
     "Use gradient_checkpointing alone."},
    {"use_liger_* liger_kernel_config torch_compile* attn_implementation",
     "Fused kernels and CUDA graphs are always on. Remove it."},
    {"log_multimodal num_completions_to_print log_unique_prompts log_completions_hub_repo",
     "Use log_completions, which writes completions.jsonl."},
    {"logging_* log_level* log_on_each_node include_num_input_tokens_seen disable_tqdm debug "
     "skip_memory_metrics trackio_* project",
     "Every step goes to metrics.jsonl, to /metrics and to the trackers in report_to. Remove it."},
    {"save_strategy save_only_model save_on_each_node enable_jit_checkpoint",
     "Use save_steps. A checkpoint is also saved at the end, and on Ctrl-C or SIGTERM."},
    {"resume_from_checkpoint ignore_data_skip restore_callback_states_from_checkpoint "
     "overwrite_output_dir do_train",
     "Running a job again resumes it. Use another output_dir to start afresh."},
    {"push_to_hub hub_*", "Use `hf upload` on the adapter folder in output_dir."},
    {"full_determinism", "Use max_staleness: 0 and dtype: float32."},
    {"data_seed", "Use seed."},
    {"train_sampling_strategy length_column_name", "Use shuffle_dataset."},
    {"remove_unused_columns", "Every column reaches the rewards. Remove it."},
    {"dataloader_* dataset_num_proc",
     "Rows are read on demand, and epochs run on to fill each step. Remove it."},
    {"use_cpu", "Use --device cpu."},
    {"ddp_* fsdp* deepspeed ds3_gather_for_generation accelerator_config parallelism_config "
     "local_rank",
     "Each learner rank holds the whole model. Use --learner-gpus to choose their GPUs."},
};

// LoraConfig.
constexpr Hint kPeftHints[] = {
    {"base_model_name_or_path", "Use model."},
    {"revision", "Use model_revision."},
    {"task_type peft_type peft_version auto_mapping inference_mode fan_in_fan_out runtime_config "
     "megatron_*",
     "Cohort works that out itself. Remove it."},
    {"exclude_modules layers_to_transform layers_pattern target_parameters layer_replication",
     "Use lora.target_modules, which applies to every layer."},
    {"finetune_vision_layers finetune_language_layers finetune_attention_modules "
     "finetune_mlp_modules",
     "Use lora.target_modules. With all-linear it also has the vision tower."},
    {"rank_pattern alpha_pattern", "Use lora.r and lora.lora_alpha, which apply to every module."},
    {"bias lora_bias modules_to_save trainable_token_indices ensure_weight_tying",
     "Only the two LoRA matrices of each module are trained. Remove it."},
    {"init_lora_weights loftq_config eva_config corda_config astra_config lora_ga_config",
     "A new adapter starts as PEFT's default does. Use lora.init_from to start from another."},
    {"use_dora use_qalora qalora_group_size use_bdlora alora_invocation_tokens velora_config "
     "monteclora_config arrow_config kasa_config",
     "Only plain LoRA and lora.use_rslora are supported. Remove it."},
};

// Matched against path=value.
constexpr Hint kValueHints[] = {
    {"loss_type=bnpo", "dapo is bnpo averaged over the whole step."},
    {"loss_type=gspo loss_type=luspo", "For GSPO, set importance_sampling_level: sequence."},
    {"lr_scheduler_type=constant_with_warmup", "constant takes warmup_steps too."},
    {"warmup_steps=0.*", "For a share of the steps, use warmup_ratio."},
    {"*top_k=-1", "0 means no limit."},
    {"temperature=0", "Greedy samples are all the same, so none is better than its group."},
    {"method=gkd method=*distil*", "For on-policy distillation, set method: distill."},
};

// Also matched against path=value. PEFT's may stand under lora or, as TRL's scripts have them, not.
constexpr Hint kTrueOfTrl[] = {
    {"fp16=false fp16_full_eval=false load_in_8bit=false bnb_4bit_quant_type=nf4 "
     "trust_remote_code=false use_peft=true "
     "use_vllm=false push_to_hub=false remove_unused_columns=false "
     "sync_ref_model=false torch_compile=false do_train=true overwrite_output_dir=false "
     "optim=adamw_torch optim=adamw_torch_fused average_tokens_across_devices=true logging_steps=1 "
     "logging_strategy=steps save_strategy=steps save_only_model=false eval_strategy=steps "
     "eval_on_start=true greater_is_better=true repetition_penalty=1 min_p=0 "
     "top_entropy_quantile=1 "
     "label_smoothing_factor=0 entropy_coef=0 use_adaptive_entropy=false "
     "multi_objective_aggregation=sum_then_normalize use_cpu=false ignore_data_skip=false",
     ""}};
constexpr Hint kTrueOfPeft[] = {
    {"bias=none lora_bias=false task_type=causal_lm peft_type=lora inference_mode=false "
     "fan_in_fan_out=false init_lora_weights=true use_dora=false use_qalora=false "
     "ensure_weight_tying=false",
     ""}};

const char* FindHint(std::span<const Hint> table, absl::string_view text) {
  for (const Hint& hint : table) {
    for (const absl::string_view pattern : absl::StrSplit(hint.patterns, ' ')) {
      if (fnmatch(std::string(pattern).c_str(), std::string(text).c_str(), 0) == 0) {
        return hint.text;
      }
    }
  }
  return nullptr;
}

int EditDistance(absl::string_view a, absl::string_view b) {
  std::vector<int> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    int diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const int replace = diagonal + (absl::ascii_tolower(c) != b[j - 1]);
      diagonal = std::exchange(row[j], std::min({replace, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

// The field that is a few edits from `key`, or else one that holds it as a word. Empty if none.
std::string NearestKey(absl::string_view key, const pb::Descriptor& message) {
  for (const auto& [shorthand, name] : {std::pair("lr", "learning_rate"), std::pair("rank", "r")}) {
    if (key == shorthand && message.FindFieldByName(name) != nullptr) return name;
  }
  std::string nearest;
  int least = 1 << 20;
  for (int i = 0; i < message.field_count(); ++i) {
    const std::string& name = message.field(i)->name();
    int distance = EditDistance(key, name);
    if (distance > std::max<int>(2, key.size() / 3) || distance >= key.size()) {
      if (!absl::StrContains(absl::StrCat("_", name, "_"), absl::StrCat("_", key, "_"))) continue;
      distance += 100;
    }
    if (distance >= least) continue;
    least = distance;
    nearest = name;
  }
  return nearest;
}

// Where a job does have a field named `key`, as in "under lora". Empty if nowhere.
std::string RightPlace(const std::string& key) {
  const pb::Descriptor& job = *v1::JobSpec::descriptor();
  if (job.FindFieldByName(key) != nullptr) return "at the top level";
  for (int i = 0; i < job.field_count(); ++i) {
    const pb::Descriptor* const type = job.field(i)->message_type();
    if (type != nullptr && type->file() == job.file() && type->FindFieldByName(key) != nullptr) {
      return "under " + job.field(i)->name();
    }
  }
  return "";
}

}  // namespace

std::string ExplainUnknownKey(absl::string_view prefix, absl::string_view key,
                              const pb::Descriptor& message) {
  const bool in_lora = prefix == "lora.";
  const char* const hint = in_lora          ? FindHint(kPeftHints, key)
                           : prefix.empty() ? FindHint(kTrlHints, key)
                                            : nullptr;
  if (hint != nullptr) {
    return absl::StrCat(prefix, key, " is a setting of ", in_lora ? "PEFT" : "TRL",
                        " that Cohort does not have. ", hint);
  }
  const std::string unknown = absl::StrCat("unknown key ", prefix, key, ". ");
  if (const std::string place = RightPlace(std::string(key)); !place.empty()) {
    return absl::StrCat(unknown, "It belongs ", place, ".");
  }
  if (const size_t dot = key.find('.'); dot != absl::string_view::npos) {
    return absl::StrCat(unknown, "Write ", key.substr(0, dot), ": {", key.substr(dot + 1),
                        ": ...}.");
  }
  if (absl::StrContains(key, ':')) return absl::StrCat(unknown, "Put a space after the colon.");
  if (const std::string nearest = NearestKey(key, message); !nearest.empty()) {
    return absl::StrCat(unknown, "Did you mean ", nearest, "?");
  }
  return absl::StrCat(unknown, "docs/job-file.md lists the keys.");
}

bool SaysWhatCohortDoes(absl::string_view path, absl::string_view value) {
  const bool in_lora = absl::ConsumePrefix(&path, "lora.");
  const std::string setting = absl::StrCat(path, "=", value);
  // A null leaves a feature off.
  if (value == "null" &&
      FindHint(in_lora ? std::span<const Hint>(kPeftHints) : kTrlHints, path) != nullptr) {
    return true;
  }
  return FindHint(kTrueOfPeft, setting) != nullptr ||
         (!in_lora && FindHint(kTrueOfTrl, setting) != nullptr);
}

std::string HintOnValue(absl::string_view path, absl::string_view value) {
  const char* const hint = FindHint(kValueHints, absl::StrCat(path, "=", value));
  return hint == nullptr ? "" : absl::StrCat(" ", hint);
}

}  // namespace cohort
