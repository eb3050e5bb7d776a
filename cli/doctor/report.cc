#include "cli/doctor/report.h"

#include <google/protobuf/util/json_util.h>

#include <numeric>

#include "absl/strings/str_format.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

namespace protobuf = google::protobuf::util;

double MeanCompletion(const Lengths& lengths) {
  return std::accumulate(lengths.completions.begin(), lengths.completions.end(), 0.0) /
         lengths.completions.size();
}

std::string ForecastTable(const Forecast& forecast) {
  std::string text = absl::StrFormat(
      "\nA prediction, not a measurement, of seconds a step on %s,\nwith prompts of %.0f tokens "
      "and completions of %.0f on average:\n"
      "  GPUs  learners  workers      step   rollout     learn",
      forecast.card, forecast.lengths.prompt, MeanCompletion(forecast.lengths));
  for (const auto& [gpus, split, time] : forecast.rows) {
    absl::StrAppendFormat(&text, "\n%6d%10d%9s%10.3f%10.3f%10.3f", gpus, split.learners,
                          split.workers == 0 ? "shared" : absl::StrCat(split.workers), time.step,
                          time.rollout, time.learn);
  }
  return text;
}

Json ForecastJson(const Forecast& forecast) {
  Json rows = Json::array();
  for (const auto& [gpus, split, time] : forecast.rows) {
    rows.push_back({{"gpus", gpus},
                    {"learners", split.learners},
                    {"workers", split.workers},
                    {"step_s", time.step},
                    {"rollout_s", time.rollout},
                    {"learn_s", time.learn}});
  }
  return {{"card", forecast.card},
          {"prompt_tokens", forecast.lengths.prompt},
          {"image_tokens", forecast.lengths.image},
          {"completion_tokens", MeanCompletion(forecast.lengths)},
          {"placements", std::move(rows)}};
}

}  // namespace

std::string DoctorReport::ToText() const {
  std::string text = absl::StrCat("Checks of ", machine.host().name(), ":");
  for (const Check& check : checks) {
    absl::StrAppendFormat(&text, "\n%-8s %-15s %s", VerdictName(check.verdict), check.name,
                          check.detail);
    if (!check.remedy.empty()) absl::StrAppendFormat(&text, "\n%25s%s", "-> ", check.remedy);
  }
  if (forecast && !forecast->rows.empty()) absl::StrAppend(&text, "\n", ForecastTable(*forecast));
  return text;
}

std::string DoctorReport::ToJson() const {
  Json result = {{"checks", Json::array()}};
  for (const Check& check : checks) {
    result["checks"].push_back({{"name", check.name},
                                {"status", std::string(VerdictName(check.verdict))},
                                {"detail", check.detail},
                                {"remedy", check.remedy}});
  }
  if (forecast) result["prediction"] = ForecastJson(*forecast);
  protobuf::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  std::string readings;
  if (protobuf::MessageToJsonString(machine, &readings, options).ok()) {
    result["readings"] = ParseJson(readings).value_or(Json());
  }
  return DumpJson(result, /*indent=*/2);
}

absl::StatusOr<v1::MachineReadings> LoadReadings(const std::filesystem::path& file) {
  ASSIGN_OR_RETURN(const Json report, ReadJsonFile(file));
  if (!report.contains("readings")) {
    return InputError(file.string(), " has no readings. Make it with `cohort doctor --json`.");
  }
  v1::MachineReadings machine;
  const auto parsed = protobuf::JsonStringToMessage(DumpJson(report["readings"]), &machine);
  if (!parsed.ok()) return InputError(file.string(), ": ", parsed.message().ToString());
  return machine;
}

}  // namespace cohort
