#include "services/export/trained_adapter.h"

#include <ranges>

#include "learner/output/checkpoints.h"
#include "runtime/base/json.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "services/spec/job_file.h"

namespace cohort {
namespace {

TrainedAdapter OfJob(const fs::path& folder, const v1::JobSpec& job) {
  TrainedAdapter adapter = {folder, job.model(), job.model_revision()};
  if (job.has_min_pixels()) adapter.min_pixels = job.min_pixels();
  if (job.has_max_pixels()) adapter.max_pixels = job.max_pixels();
  return adapter;
}

absl::StatusOr<TrainedAdapter> FromCheckpoint(const fs::path& folder) {
  ASSIGN_OR_RETURN(const v1::CheckpointState state, ReadCheckpoint(folder));
  return OfJob(folder, state.job());
}

absl::StatusOr<TrainedAdapter> FromPeftFolder(const fs::path& folder) {
  if (const fs::path file = folder.parent_path() / "job.yaml";
      folder.filename() == "adapter" && IsFile(file)) {
    ASSIGN_OR_RETURN(const v1::JobSpec job, LoadJob(file));
    return OfJob(folder, job);
  }
  ASSIGN_OR_RETURN(const Json config, ReadJsonFile(folder / "adapter_config.json"));
  const auto text = [&](const char* name) {
    return config.contains(name) && config[name].is_string() ? config[name].get<std::string>() : "";
  };
  return TrainedAdapter{folder, text("base_model_name_or_path"), text("revision")};
}

absl::StatusOr<TrainedAdapter> FromOutputFolder(const fs::path& run) {
  if (IsFile(run / "adapter" / "adapter_config.json")) return FromPeftFolder(run / "adapter");
  const Checkpoints checkpoints(run / "checkpoints");
  const std::set<int> steps = checkpoints.Steps();
  for (const int step : std::views::reverse(steps)) {
    absl::StatusOr<TrainedAdapter> adapter = FromCheckpoint(checkpoints.PathOf(step));
    if (!absl::IsDataLoss(adapter.status())) return adapter;
    LogWarning("passing over the damaged checkpoint ", checkpoints.PathOf(step).string(), ": ",
               adapter.status().message());
  }
  return InputError(run.string(),
                    " holds no adapter and no sound checkpoint. Give a job's output folder, one of "
                    "its checkpoints, or a PEFT folder.");
}

}  // namespace

absl::StatusOr<TrainedAdapter> FindTrainedAdapter(const fs::path& run) {
  if (!IsFolder(run)) return InputError(run.string(), " is not a folder");
  const fs::path folder = fs::canonical(run);
  if (IsFile(folder / "state.json") || IsFile(folder / "checksums.txt")) {
    absl::StatusOr<TrainedAdapter> adapter = FromCheckpoint(folder);
    if (!absl::IsDataLoss(adapter.status())) return adapter;
    return InputError("the checkpoint ", run.string(), " is damaged: ", adapter.status().message());
  }
  return IsFile(folder / "adapter_config.json") ? FromPeftFolder(folder) : FromOutputFolder(folder);
}

}  // namespace cohort
