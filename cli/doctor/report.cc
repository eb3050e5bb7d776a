#include "cli/doctor/report.h"

#include <cmath>
#include <numeric>

#include "absl/strings/str_format.h"
#include "runtime/base/proto_json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

double MeanCompletion(const Lengths& lengths) {
  return std::accumulate(lengths.completions.begin(), lengths.completions.end(), 0.0) /
         lengths.completions.size();
}

std::string SplitColumns(Split split) {
  const std::string workers = split.colocated      ? "colocated"
                              : split.workers == 0 ? "shared"
                                                   : absl::StrCat(split.workers);
  return absl::StrFormat("%10d%11s%8d", split.learners, workers, split.shards);
}

std::string TimeColumns(const Prediction& time) {
  return absl::StrFormat("%10.3f%10.3f%10.3f", time.step, time.rollout, time.learn);
}

std::string ForecastTable(const Forecast& forecast) {
  constexpr const char* kHeads = "  learners    workers  shards      step   rollout     learn";
  std::string text = absl::StrFormat(
      "\nA prediction, not a measurement, of seconds a step on %s,\nwith prompts of %.0f tokens "
      "and completions of %.0f on average:\n  GPUs%s",
      forecast.card, forecast.lengths.prompt, MeanCompletion(forecast.lengths), kHeads);
  for (const auto& [gpus, split, time] : forecast.rows)
    absl::StrAppendFormat(&text, "\n%6d%s%s", gpus, SplitColumns(split), TimeColumns(time));
  if (forecast.decision.empty()) return text;
  absl::StrAppend(&text, "\n\nThe choices on this machine, with the least GiB on a GPU:\n   GiB",
                  kHeads);
  for (const Choice& choice : forecast.choices) {
    absl::StrAppendFormat(&text, "\n%6.1f%s%s", std::ldexp(choice.least_bytes, -30),
                          SplitColumns(choice.split),
                          choice.fits.ok() ? TimeColumns(choice.time) : "  does not fit");
  }
  return absl::StrCat(text, "\n`cohort train` takes ", forecast.decision, ".");
}

Json PlacementJson(Split split, const Prediction& time) {
  return {{"learners", split.learners},   {"workers", split.workers}, {"shards", split.shards},
          {"colocated", split.colocated}, {"step_s", time.step},      {"rollout_s", time.rollout},
          {"learn_s", time.learn}};
}

Json ForecastJson(const Forecast& forecast) {
  Json rows = Json::array(), choices = Json::array();
  for (const auto& [gpus, split, time] : forecast.rows) {
    rows.push_back({{"gpus", gpus}});
    rows.back().update(PlacementJson(split, time));
  }
  for (const Choice& choice : forecast.choices) {
    choices.push_back({{"fits", choice.fits.ok()}, {"least_bytes", choice.least_bytes}});
    choices.back().update(PlacementJson(choice.split, choice.time));
  }
  return {{"card", forecast.card},
          {"prompt_tokens", forecast.lengths.prompt},
          {"image_tokens", forecast.lengths.image},
          {"completion_tokens", MeanCompletion(forecast.lengths)},
          {"placements", std::move(rows)},
          {"choices", std::move(choices)}};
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
  result["readings"] = cohort::ToJson(machine);
  return DumpJson(result, /*indent=*/2);
}

absl::StatusOr<v1::MachineReadings> LoadReadings(const std::filesystem::path& file) {
  ASSIGN_OR_RETURN(const Json report, ReadJsonFile(file));
  if (!report.contains("readings")) {
    return InputError(file.string(), " has no readings. Make it with `cohort doctor --json`.");
  }
  v1::MachineReadings machine;
  RETURN_IF_ERROR(
      WithContext(FromJson(DumpJson(report["readings"]), machine, /*strict=*/true), file.string()));
  return machine;
}

}  // namespace cohort
