#include "learner/output/identity.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/text_format.h>
#include <google/protobuf/util/message_differencer.h>

#include <algorithm>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "job/methods.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

namespace pb = google::protobuf;

// Settings that change a run's length, speed, rounding or output, or only where a thing is found.
constexpr const char* kFree =
    "model model_revision dtype eval output_dir max_steps num_train_epochs micro_batch_tokens "
    "gradient_checkpointing kv_cache_tokens kv_cache_dtype max_decode_batch save_steps "
    "save_total_limit load_best_model_at_end log_completions on_bad_row name timeout_seconds "
    "max_retries max_concurrency processes tls tls_certificate token_env token run_name "
    "allow_changes max_prompt_length chat_template chat_template_text metric_for_best_model "
    "tool_schemas revision report_to tensor_parallel_size allow_other_base";

std::string FileName(const std::string& path) { return std::filesystem::path(path).filename(); }

v1::JobSpec WithoutPlaces(v1::JobSpec spec) {
  spec.set_method(std::string(MethodOf(spec).name));
  spec.mutable_dataset()->clear_path();
  spec.set_use_bias_correction_kl(spec.use_bias_correction_kl());
  if (spec.assistant_only_loss()) spec.clear_assistant_only_loss();  // It trains the same tokens.
  if (spec.teacher().has_adapter()) spec.mutable_teacher()->set_adapter("an adapter");
  if (spec.lora().has_init_from()) spec.mutable_lora()->set_init_from("an adapter");
  for (std::string& tool : *spec.mutable_tools()) tool = FileName(tool);
  if (spec.environment().has_python())
    spec.mutable_environment()->set_python(FileName(spec.environment().python()));
  if (spec.environment().has_grpc()) spec.mutable_environment()->set_grpc("a server");
  if (spec.has_agent()) spec.mutable_agent()->set_python(FileName(spec.agent().python()));
  for (v1::RewardSpec& reward : *spec.mutable_rewards()) {
    if (reward.has_python()) reward.set_python(FileName(reward.python()));
    if (reward.has_grpc()) reward.set_grpc("a server");
    if (reward.has_http()) reward.set_http("a server");
  }
  return spec;
}

std::string Show(const pb::Message& message, const pb::FieldDescriptor* field) {
  pb::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  printer.SetUseUtf8StringEscaping(true);
  const auto value = [&](int index) {
    std::string text;
    printer.PrintFieldValueToString(message, field, index, &text);
    return std::string(absl::StripAsciiWhitespace(text));
  };
  const pb::Reflection& reflection = *message.GetReflection();
  if (!field->is_repeated()) return reflection.HasField(message, field) ? value(-1) : "unset";
  std::vector<std::string> values(reflection.FieldSize(message, field));
  for (int i = 0; i < std::ssize(values); ++i) values[i] = value(i);
  return absl::StrCat("[", absl::StrJoin(values, ", "), "]");
}

void Compare(const pb::Message& before, const pb::Message& now, const std::string& path,
             std::vector<Change>& changes) {
  const std::set<std::string> free = absl::StrSplit(kFree, ' ');
  const pb::Reflection& reflection = *before.GetReflection();
  for (int index = 0; index < before.GetDescriptor()->field_count(); ++index) {
    const pb::FieldDescriptor* const field = before.GetDescriptor()->field(index);
    const std::string name = path + field->name();
    if (free.contains(field->name())) continue;
    const auto add = [&](const auto&... text) {
      changes.push_back({name.substr(0, name.find_first_of(".[")), absl::StrCat(name, text...)});
    };
    if (field->message_type() == nullptr || field->message_type() == pb::Struct::descriptor()) {
      if (pb::util::MessageDifferencer().CompareWithFields(before, now, {field}, {field})) continue;
      add(" was ", Show(before, field), " and is now ", Show(now, field));
    } else if (!field->is_repeated()) {
      Compare(reflection.GetMessage(before, field), reflection.GetMessage(now, field), name + ".",
              changes);
    } else if (const int count = reflection.FieldSize(before, field);
               count != reflection.FieldSize(now, field)) {
      add(" had ", count, " entries and now has ", reflection.FieldSize(now, field));
    } else {
      for (int i = 0; i < count; ++i) {
        Compare(reflection.GetRepeatedMessage(before, field, i),
                reflection.GetRepeatedMessage(now, field, i), absl::StrCat(name, "[", i, "]."),
                changes);
      }
    }
  }
}

using Paths = pb::RepeatedPtrField<std::string>;
using Files = pb::RepeatedPtrField<v1::DataFile>;

bool SameNames(const Paths& before, const Paths& now) {
  return std::ranges::equal(before, now, {}, FileName, FileName);
}

// Empty if they hold the same.
std::string FileChange(const Files& before, const Files& now) {
  if (before.size() != now.size()) {
    return absl::StrCat("the dataset had ", Counted(before.size(), "file"), " and now has ",
                        now.size());
  }
  for (int i = 0; i < now.size(); ++i) {
    if (before[i].checksum() == now[i].checksum()) continue;
    return before[i].name() == now[i].name()
               ? now[i].name() + " has changed"
               : now[i].name() + " is not the same as " + before[i].name();
  }
  return "";
}

v1::EvalSpec HowMeasured(v1::EvalSpec eval) {
  eval.clear_path();
  eval.clear_revision();
  eval.clear_every_steps();
  eval.clear_pass_at_k();
  eval.clear_pass_threshold();
  return eval;
}

}  // namespace

std::vector<Change> SettingChanges(const v1::JobSpec& before, const v1::JobSpec& now) {
  std::vector<Change> changes;
  Compare(WithoutPlaces(before), WithoutPlaces(now), "", changes);
  if (absl::StripTrailingAsciiWhitespace(before.chat_template_text()) !=
      absl::StripTrailingAsciiWhitespace(now.chat_template_text())) {
    changes.push_back({"chat_template", "the chat template has changed"});
  }
  return changes;
}

std::vector<Change> RowChanges(const v1::CheckpointState& before, const v1::CheckpointState& now) {
  std::vector<Change> changes;
  const Paths& paths = before.job().dataset().path();
  if (before.has_inputs()) {
    const std::string text = FileChange(before.inputs().rows(), now.inputs().rows());
    if (!text.empty()) changes.push_back({"dataset", text});
  } else if (!SameNames(paths, now.job().dataset().path())) {
    changes.push_back({"dataset", "dataset.path was " + absl::StrJoin(paths, ", ")});
  }
  if (changes.empty() && before.inputs().has_images() &&
      before.inputs().images() != now.inputs().images()) {
    changes.push_back({"dataset", "an image file that the rows name has changed"});
  }
  if (before.dataset_rows() != now.dataset_rows()) {
    changes.push_back({"dataset", absl::StrCat("the dataset had ", before.dataset_rows(),
                                               " rows and now has ", now.dataset_rows())});
  }
  return changes;
}

std::vector<Change> CodeChanges(const v1::CheckpointState& before, const v1::CheckpointState& now) {
  const auto differs = [&](const std::string& old_name, const std::string& name) {
    const auto &earlier = before.inputs().reward_code(), &present = now.inputs().reward_code();
    return earlier.contains(old_name) && present.contains(name) &&
           earlier.at(old_name) != present.at(name);
  };
  std::vector<Change> changes;
  const v1::JobSpec& job = now.job();
  // By their places, since a reward may be renamed.
  for (int i = 0; i < std::min(before.job().rewards_size(), job.rewards_size()); ++i) {
    const std::string& name = job.rewards(i).name();
    if (differs(before.job().rewards(i).name(), name))
      changes.push_back({"rewards", "the code of the reward " + name + " has changed"});
  }
  if (differs("", "")) {
    const std::string setting = job.has_agent()                  ? "agent"
                                : job.environment().has_python() ? "environment"
                                                                 : "tools";
    changes.push_back({setting, "the code of the " + setting + " has changed"});
  }
  return changes;
}

bool SameHeldOutMeasure(const v1::CheckpointState& before, const v1::CheckpointState& now) {
  const std::set<std::string> shared = {"rewards",
                                        "dataset",
                                        "chat_template_kwargs",
                                        "min_pixels",
                                        "max_pixels",
                                        "stop_strings",
                                        "seed",
                                        "chat_template",
                                        "method",
                                        "teacher",
                                        "assistant_only_loss",
                                        "load_in_4bit",
                                        "tools",
                                        "environment",
                                        "agent",
                                        "max_tool_calling_iterations"};
  const auto is_shared = [&](const Change& change) { return shared.contains(change.setting); };
  const v1::EvalSpec& eval = before.job().eval();
  return BestMetric(before.job()) == BestMetric(now.job()) &&
         std::ranges::none_of(SettingChanges(before.job(), now.job()), is_shared) &&
         pb::util::MessageDifferencer::Equals(HowMeasured(eval), HowMeasured(now.job().eval())) &&
         CodeChanges(before, now).empty() &&
         (!before.inputs().has_held_out_images() ||
          before.inputs().held_out_images() == now.inputs().held_out_images()) &&
         (before.has_inputs()
              ? FileChange(before.inputs().held_out_rows(), now.inputs().held_out_rows()).empty()
              : SameNames(eval.path(), now.job().eval().path()));
}

std::vector<std::string> SettingsNamedIn(const std::string& message) {
  std::vector<std::string> settings;
  for (const absl::string_view word : absl::StrSplit(message, absl::ByAnyChar(" .,:;'`\n"))) {
    if (word == "episodes") settings.insert(settings.end(), {"tools", "environment", "agent"});
    const std::string name(word == "reward" ? "rewards" : word);
    if (v1::JobSpec::descriptor()->FindFieldByName(name) != nullptr) settings.push_back(name);
  }
  return settings;
}

}  // namespace cohort
