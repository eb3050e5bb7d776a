#include "learner/output/resume.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/text_format.h>
#include <google/protobuf/util/message_differencer.h>

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

namespace pb = google::protobuf;

// Settings that change a run's length, speed, rounding or output, or only where a thing is found.
constexpr const char* kFree =
    "model model_revision dtype eval output_dir max_steps num_train_epochs micro_batch_tokens "
    "gradient_checkpointing kv_cache_tokens max_decode_batch save_steps save_total_limit "
    "load_best_model_at_end log_completions on_bad_row name timeout_seconds max_retries "
    "max_concurrency processes tls token_env token";

std::string FileName(const std::string& path) { return std::filesystem::path(path).filename(); }

v1::JobSpec WithoutPlaces(v1::JobSpec spec) {
  for (std::string& path : *spec.mutable_dataset()->mutable_path()) path = FileName(path);
  if (spec.lora().has_init_from()) spec.mutable_lora()->set_init_from("an adapter");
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
             std::vector<std::string>& differences) {
  const std::set<std::string> free = absl::StrSplit(kFree, ' ');
  const pb::Reflection& reflection = *before.GetReflection();
  for (int index = 0; index < before.GetDescriptor()->field_count(); ++index) {
    const pb::FieldDescriptor* const field = before.GetDescriptor()->field(index);
    const std::string name = path + field->name();
    if (free.contains(field->name())) continue;
    if (field->message_type() == nullptr || field->message_type() == pb::Struct::descriptor()) {
      if (pb::util::MessageDifferencer().CompareWithFields(before, now, {field}, {field})) continue;
      differences.push_back(
          absl::StrCat(name, " was ", Show(before, field), " and is now ", Show(now, field)));
    } else if (!field->is_repeated()) {
      Compare(reflection.GetMessage(before, field), reflection.GetMessage(now, field), name + ".",
              differences);
    } else if (const int count = reflection.FieldSize(before, field);
               count != reflection.FieldSize(now, field)) {
      differences.push_back(absl::StrCat(name, " had ", count, " entries and now has ",
                                         reflection.FieldSize(now, field)));
    } else {
      for (int i = 0; i < count; ++i) {
        Compare(reflection.GetRepeatedMessage(before, field, i),
                reflection.GetRepeatedMessage(now, field, i), absl::StrCat(name, "[", i, "]."),
                differences);
      }
    }
  }
}

}  // namespace

absl::Status CheckResumable(const v1::JobSpec& before, const v1::JobSpec& now) {
  std::vector<std::string> differences;
  Compare(WithoutPlaces(before), WithoutPlaces(now), "", differences);
  return differences.empty() ? absl::OkStatus() : InputError(absl::StrJoin(differences, "; "));
}

}  // namespace cohort
