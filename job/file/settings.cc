#include "job/file/settings.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/types/span.h"
#include "job/choice_settings.h"
#include "job/file/hints.h"
#include "job/file/method_settings.h"
#include "job/loss_types.h"
#include "job/methods.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "text/prompt_template.h"

namespace cohort {
namespace {

namespace pb = google::protobuf;

// The defaults that depend on no other setting.
constexpr const char* kDefaults = R"pb(
  method: "grpo"
  dtype: "auto"
  dataset { on_bad_row: "fail" }
  lora { lora_dropout: 0 }
  seed: 0
  prompts_per_step: 8
  num_generations: 8
  shuffle_dataset: true
  max_staleness: 1
  max_prompt_length: 0
  max_completion_length: 256
  temperature: 1
  top_p: 1
  top_k: 0
  loss_type: "dapo"
  beta: 0
  epsilon: 0.2
  importance_sampling_level: "token"
  ratio_baseline: "sampler"
  importance_cap: 2
  num_iterations: 1
  scale_rewards: "group"
  mask_truncated_completions: false
  dynamic_sampling: false
  dynamic_sampling_rounds: 3
  sapo_temperature_pos: 1
  sapo_temperature_neg: 1.05
  lr_scheduler_type: "constant"
  warmup_steps: 0
  warmup_ratio: 0
  weight_decay: 0
  max_grad_norm: 1
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_epsilon: 1e-8
  micro_batch_tokens: 0
  kv_cache_tokens: 0
  kv_cache_dtype: "auto"
  max_decode_batch: 0
  save_steps: 50
  save_total_limit: 0
  load_best_model_at_end: false
  log_completions: false
)pb";
constexpr const char* kEvalDefaults =
    "every_steps: 50 max_rows: 0 num_generations: 1 pass_threshold: 1";
constexpr const char* kNewLoraDefaults = "r: 16 lora_alpha: 32 use_rslora: false";

constexpr double kNoLimit = std::numeric_limits<double>::infinity();
constexpr int kMaxCompletionsPerStep = 1 << 20;

enum Ends { kClosed, kAboveLow, kBelowHigh };

struct Range {
  const char* paths;  // Separated by spaces.
  double low;
  double high = kNoLimit;
  Ends ends = kClosed;
};

// The upper limits are far beyond real use. They keep a slip of the finger from taking all memory.
constexpr Range kRanges[] = {
    {"max_steps min_pixels max_pixels", 1},
    {"max_prompt_length top_k beta epsilon epsilon_high learning_rate warmup_steps weight_decay "
     "max_grad_norm micro_batch_tokens kv_cache_tokens max_decode_batch save_steps "
     "save_total_limit eval.every_steps eval.max_rows eval.temperature eval.top_k",
     0},
    {"temperature delta importance_cap sapo_temperature_pos sapo_temperature_neg adam_epsilon "
     "lora.lora_alpha teacher.coefficient",
     0, kNoLimit, kAboveLow},
    {"num_train_epochs", 0, 1e6, kAboveLow},
    {"top_p eval.top_p", 0, 1, kAboveLow},
    {"adam_beta1 adam_beta2 lora.lora_dropout", 0, 1, kBelowHigh},
    {"warmup_ratio", 0, 1},
    {"num_generations eval.num_generations lora.r", 1, 4096},
    {"tensor_parallel_size", 1, 64},
    {"prompts_per_step", 1, 65536},
    {"max_completion_length eval.max_completion_length", 1, 1 << 20},
    {"num_iterations dynamic_sampling_rounds", 1, 1000},
    {"max_staleness max_tool_calling_iterations", 0, 1000},
    {"eval.pass_threshold", -kNoLimit},
};

// These divide or scale float32 values, which would overflow or vanish.
constexpr const char* kScales =
    "temperature top_p sapo_temperature_pos sapo_temperature_neg eval.temperature eval.top_p";
constexpr double kLeastScale = 1e-30, kMostScale = 1e30;

std::vector<std::string> Words(absl::string_view text) { return absl::StrSplit(text, ' '); }

template <typename Message>
Message FromText(const char* text) {
  Message message;
  COHORT_CHECK(pb::TextFormat::ParseFromString(text, &message));
  return message;
}

template <typename Message>
void FillFrom(Message defaults, Message& message) {
  defaults.MergeFrom(message);
  message = std::move(defaults);
}

// One string may list several. Only the model can tell which exist.
void NormalizeModules(v1::LoraSpec& lora) {
  const std::vector<std::string> given = absl::StrSplit(absl::StrJoin(lora.target_modules(), ","),
                                                        absl::ByAnyChar(", "), absl::SkipEmpty());
  lora.mutable_target_modules()->Assign(given.begin(), given.end());
}

void NormalizeTrackers(v1::JobSpec& job) {
  const std::set<std::string> names =
      absl::StrSplit(absl::AsciiStrToLower(absl::StrJoin(job.report_to(), ",")),
                     absl::ByAnyChar(", "), absl::SkipEmpty());
  job.clear_report_to();
  for (const std::string& name : names) {
    if (name != "none") job.add_report_to(name);
  }
}

void FillEvalDefaults(v1::JobSpec& job) {
  auto defaults = FromText<v1::EvalSpec>(kEvalDefaults);
  defaults.set_temperature(job.temperature());
  defaults.set_top_p(job.top_p());
  defaults.set_top_k(job.top_k());
  defaults.set_max_completion_length(job.max_completion_length());
  if (job.eval().path().empty() && job.eval().has_split()) {
    *defaults.mutable_path() = job.dataset().path();
  }
  if (job.eval().path().empty() || std::ranges::equal(job.eval().path(), job.dataset().path())) {
    if (job.dataset().has_name()) defaults.set_name(job.dataset().name());
    if (job.dataset().has_revision()) defaults.set_revision(job.dataset().revision());
  }
  FillFrom(std::move(defaults), *job.mutable_eval());
}

// The number at a path such as lora.r, if it is set.
std::optional<double> NumberAt(const pb::Message& message, absl::string_view path) {
  const size_t dot = path.find('.');
  const auto* const field =
      message.GetDescriptor()->FindFieldByName(std::string(path.substr(0, dot)));
  const pb::Reflection& reflection = *message.GetReflection();
  if (!reflection.HasField(message, field)) return std::nullopt;
  switch (field->cpp_type()) {
    case pb::FieldDescriptor::CPPTYPE_MESSAGE:
      return NumberAt(reflection.GetMessage(message, field), path.substr(dot + 1));
    case pb::FieldDescriptor::CPPTYPE_INT32:
      return reflection.GetInt32(message, field);
    case pb::FieldDescriptor::CPPTYPE_INT64:
      return static_cast<double>(reflection.GetInt64(message, field));
    default:
      return reflection.GetDouble(message, field);
  }
}

absl::Status CheckRange(absl::string_view path, double value, const Range& range) {
  const bool low_ok = range.ends == kAboveLow ? value > range.low : value >= range.low;
  const bool high_ok = range.ends == kBelowHigh ? value < range.high : value <= range.high;
  if (low_ok && high_ok && std::isfinite(value)) return absl::OkStatus();
  std::string rule = "finite";
  if (!low_ok && !std::isnan(value)) {
    rule = absl::StrCat(range.ends == kAboveLow ? "above " : "at least ", range.low);
  } else if (!high_ok && !std::isnan(value)) {
    rule = absl::StrCat(range.ends == kBelowHigh ? "below " : "at most ", WithCommas(range.high));
  }
  const std::string text = absl::StrFormat("%.12g", value);
  return InputError(path, " is ", text, " but must be ", rule, ".", HintOnValue(path, text));
}

absl::Status CheckChoice(absl::string_view path, const std::string& value,
                         absl::Span<const absl::string_view> words) {
  if (std::ranges::find(words, value) != words.end()) return absl::OkStatus();
  return InputError(path, " is \"", value, "\" but must be one of ", absl::StrJoin(words, ", "),
                    ".", HintOnValue(path, value));
}

std::vector<absl::string_view> NamesIn(const auto& table) {
  std::vector<absl::string_view> names;
  for (const auto& entry : table) names.push_back(entry.name);
  return names;
}

absl::Status CheckChoices(const v1::JobSpec& job) {
  RETURN_IF_ERROR(CheckChoice("dtype", job.dtype(), kDtypes));
  RETURN_IF_ERROR(CheckChoice("kv_cache_dtype", job.kv_cache_dtype(), kCacheDtypes));
  RETURN_IF_ERROR(CheckChoice("dataset.on_bad_row", job.dataset().on_bad_row(), {"fail", "skip"}));
  RETURN_IF_ERROR(CheckChoice("method", job.method(), NamesIn(kMethods)));
  RETURN_IF_ERROR(CheckChoice("metric_for_best_model", BestMetric(job), {"reward", "loss"}));
  RETURN_IF_ERROR(CheckChoice("loss_type", job.loss_type(), NamesIn(kLossTypes)));
  RETURN_IF_ERROR(
      CheckChoice("importance_sampling_level", job.importance_sampling_level(), kRatioLevels));
  RETURN_IF_ERROR(CheckChoice("ratio_baseline", job.ratio_baseline(), kRatioBaselines));
  RETURN_IF_ERROR(CheckChoice("scale_rewards", job.scale_rewards(), kRewardScales));
  for (const std::string& tracker : job.report_to())
    RETURN_IF_ERROR(CheckChoice("report_to", tracker, {"tensorboard", "wandb", "mlflow"}));
  return CheckChoice("lr_scheduler_type", job.lr_scheduler_type(), kRateSchedules);
}

absl::Status CheckTexts(const v1::JobSpec& job) {
  if (job.model().empty()) return InputError("model is missing. Give a hub id or a folder.");
  if (job.dataset().path().empty()) {
    return InputError("dataset has no path. Write dataset: {path: train.jsonl}.");
  }
  if (job.has_eval() && job.eval().path().empty()) {
    return InputError("eval has no path. Write eval: {path: test.jsonl}.");
  }
  const auto has_empty = [](const auto& list) { return std::ranges::count(list, "") > 0; };
  const v1::DatasetSpec& dataset = job.dataset();
  const std::pair<const char*, bool> empties[] = {
      {"model_revision", job.has_model_revision() && job.model_revision().empty()},
      {"dataset.path", has_empty(dataset.path())},
      {"dataset.prompt_column", dataset.has_prompt_column() && dataset.prompt_column().empty()},
      {"dataset.split", dataset.has_split() && dataset.split().empty()},
      {"eval.path", has_empty(job.eval().path())},
      {"eval.split", job.eval().has_split() && job.eval().split().empty()},
      {"lora.init_from", job.lora().has_init_from() && job.lora().init_from().empty()},
      {"stop_strings", has_empty(job.stop_strings())},
      {"dataset.completion_column",
       dataset.has_completion_column() && dataset.completion_column().empty()},
      {"chat_template", job.has_chat_template() && job.chat_template().empty()},
      {"teacher.model", job.teacher().has_model() && job.teacher().model().empty()},
      {"teacher.adapter", job.teacher().has_adapter() && job.teacher().adapter().empty()},
  };
  for (const auto& [path, empty] : empties) {
    if (empty) return InputError(path, " holds empty text. Give it a value or remove it.");
  }
  for (const auto* paths : {&dataset.path(), &job.eval().path()}) {
    for (const std::string& path : *paths) {
      if (!absl::StrContains(path, "://")) continue;
      return InputError(paths == &dataset.path() ? "dataset" : "eval", ".path is the URL ", path,
                        ". Give a hub id, or download it and give the file.");
    }
  }
  if (!dataset.has_prompt_template()) return absl::OkStatus();
  if (dataset.has_prompt_column())
    return InputError(
        "dataset.prompt_template and dataset.prompt_column are both set. Remove one.");
  return PromptTemplate::Parse(dataset.prompt_template()).status();
}

absl::Status CheckCombinations(const v1::JobSpec& job) {
  if (job.prompts_per_step() * job.num_generations() > kMaxCompletionsPerStep) {
    return InputError("prompts_per_step times num_generations must be at most ",
                      WithCommas(kMaxCompletionsPerStep), ".");
  }
  if (job.has_min_pixels() && job.has_max_pixels() && job.min_pixels() > job.max_pixels()) {
    return InputError("min_pixels is more than max_pixels.");
  }
  if (job.warmup_steps() > 0 && job.warmup_ratio() > 0) {
    return InputError("warmup_ratio and warmup_steps are both set. Remove one.");
  }
  const LossType::Bound bound = FindLossType(job.loss_type())->bound;
  if (job.has_delta() && bound != LossType::kClippedRatio) {
    return InputError("delta does nothing with loss_type: ", job.loss_type(), ". Remove it.");
  }
  if (bound == LossType::kCappedWeight && job.epsilon_high() == 0) {
    return InputError("epsilon_high caps the weight of cispo, so at 0 nothing would be learned.");
  }
  if (job.lora().allow_other_base() && !job.lora().has_init_from()) {
    return InputError("lora.allow_other_base does nothing without lora.init_from. Remove it.");
  }
  if (job.load_best_model_at_end() && !job.has_eval()) {
    return InputError("load_best_model_at_end needs held-out rows to judge by. Add eval.");
  }
  for (const std::string& name : job.allow_changes()) {
    if (name != "lora" && name != "model" &&
        v1::JobSpec::descriptor()->FindFieldByName(name) != nullptr)
      continue;
    return InputError("allow_changes holds \"", name,
                      "\" but takes top-level settings other than model and lora, ",
                      "such as learning_rate or dataset.");
  }
  for (const int k : job.eval().pass_at_k()) {
    if (k >= 1 && k <= job.eval().num_generations()) continue;
    return InputError("eval.pass_at_k holds ", k, " but must be from 1 to eval.num_generations, ",
                      "which is ", job.eval().num_generations(), ".");
  }
  const auto& lengths = job.benchmark().completion_lengths();
  if (!lengths.empty() && lengths.size() != job.num_generations()) {
    return InputError("benchmark.completion_lengths has ", lengths.size(),
                      " entries but num_generations is ", job.num_generations(), ".");
  }
  for (const int length : lengths) {
    if (length >= 1 && length <= job.max_completion_length()) continue;
    return InputError("benchmark.completion_lengths holds ", length, " but must be from 1 to ",
                      "max_completion_length, which is ", job.max_completion_length(), ".");
  }
  return absl::OkStatus();
}

}  // namespace

void FillDefaults(v1::JobSpec& job) {
  FillFrom(FromText<v1::JobSpec>(kDefaults), job);
  for (std::string* choice : {job.mutable_method(), job.mutable_dtype(),
                              job.mutable_dataset()->mutable_on_bad_row(), job.mutable_loss_type(),
                              job.mutable_importance_sampling_level(), job.mutable_ratio_baseline(),
                              job.mutable_scale_rewards(), job.mutable_lr_scheduler_type()}) {
    // Python's None could mean the default as well as `none`, so it stays a mistake.
    if (*choice != "None") absl::AsciiStrToLower(choice);
  }
  if (job.has_metric_for_best_model()) {
    const std::string metric = absl::AsciiStrToLower(job.metric_for_best_model());
    job.set_metric_for_best_model(std::string(absl::StripPrefix(metric, "eval_")));
  }
  FillMethodDefaults(job);
  if (job.max_steps() == -1) job.clear_max_steps();
  if (!job.has_max_steps() && !job.has_num_train_epochs()) job.set_num_train_epochs(1);
  if (job.scale_rewards() == "true") job.set_scale_rewards("group");
  if (job.scale_rewards() == "false") job.set_scale_rewards("none");
  if (!job.has_epsilon_high()) {
    const LossType* const type = FindLossType(job.loss_type());
    job.set_epsilon_high(type && type->bound == LossType::kCappedWeight ? 5 : job.epsilon());
  }
  if (!job.lora().has_init_from()) {
    FillFrom(FromText<v1::LoraSpec>(kNewLoraDefaults), *job.mutable_lora());
  }
  NormalizeModules(*job.mutable_lora());
  NormalizeTrackers(job);
  if (job.has_eval()) FillEvalDefaults(job);
}

absl::Status Validate(const v1::JobSpec& job) {
  // The training's settings come first, since evaluation inherits their mistakes.
  for (const bool eval : {false, true}) {
    for (const Range& range : kRanges) {
      for (const std::string& path : Words(range.paths)) {
        const std::optional<double> value = NumberAt(job, path);
        if (!value || path.starts_with("eval.") != eval) continue;
        RETURN_IF_ERROR(CheckRange(path, *value, range));
      }
    }
  }
  for (const std::string& path : Words(kScales)) {
    const double value = NumberAt(job, path).value_or(0);
    if (value == 0 || (value >= kLeastScale && value <= kMostScale)) continue;
    return InputError(path, " is ", value, ", which is too ", value < 1 ? "small" : "large",
                      " for float32. It must be ", value < 1 ? "at least " : "at most ",
                      value < 1 ? kLeastScale : kMostScale, ".");
  }
  RETURN_IF_ERROR(CheckChoices(job));
  RETURN_IF_ERROR(CheckTexts(job));
  RETURN_IF_ERROR(CheckMethod(job));
  return CheckCombinations(job);
}

}  // namespace cohort
