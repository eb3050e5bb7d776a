#include "cli/export/trained_adapter.h"

#include "job/file/job_file.h"
#include "job/identity/base_model.h"
#include "learner/output/adapter_record.h"
#include "learner/output/checkpoints.h"
#include "learner/output/ownership.h"
#include "model/hub/hub.h"
#include "runtime/base/json.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

absl::StatusOr<std::optional<v1::CheckpointState>> NewestCheckpoint(const fs::path& run) {
  return Checkpoints(run / kCheckpointsFolder).Newest([](const std::string& text) {
    LogWarning(text);
  });
}

// A run of checkpoint format 1 kept the record of its result beside the adapter's folder.
absl::StatusOr<std::optional<v1::AdapterRecord>> RecordInRun(const fs::path& run) {
  ASSIGN_OR_RETURN(const auto state, NewestCheckpoint(run));
  if (state) {
    const bool best = state->job().load_best_model_at_end() && state->has_best_step();
    return RecordOf(*state, best ? state->best_step() : state->step());
  }
  if (!IsFile(run / kJobFile)) return std::nullopt;
  v1::CheckpointState unknown;
  ASSIGN_OR_RETURN(*unknown.mutable_job(), LoadJob(run / kJobFile));
  v1::AdapterRecord record = RecordOf(unknown, 0);
  record.clear_model_fingerprint();
  record.clear_warning();
  return record;
}

absl::StatusOr<TrainedAdapter> FromAdapterFolder(const fs::path& folder) {
  ASSIGN_OR_RETURN(std::optional<v1::AdapterRecord> record, ReadAdapterRecord(folder));
  if (!record && folder.filename() == kAdapterFolder) {
    ASSIGN_OR_RETURN(record, RecordInRun(folder.parent_path()));
  }
  if (record) return TrainedAdapter{folder, *std::move(record)};
  ASSIGN_OR_RETURN(const Json config, ReadJsonFile(folder / kAdapterFiles[0]));
  const auto text = [&](const char* name) {
    return config.contains(name) && config[name].is_string() ? config[name].get<std::string>() : "";
  };
  TrainedAdapter adapter = {folder};
  adapter.record.set_model(text("base_model_name_or_path"));
  adapter.record.set_model_revision(text("revision"));
  return adapter;
}

absl::StatusOr<TrainedAdapter> FromOutputFolder(const fs::path& run) {
  const Checkpoints checkpoints(run / kCheckpointsFolder);
  std::optional<TrainedAdapter> result;
  if (IsFile(run / kAdapterFolder / kAdapterFiles[0])) {
    ASSIGN_OR_RETURN(result, FromAdapterFolder(run / kAdapterFolder));
    // A finished run may have been made longer since.
    const std::set<int> steps = checkpoints.Steps();
    if (steps.empty() || *steps.rbegin() <= result->record.last_step()) return *result;
  }
  ASSIGN_OR_RETURN(const auto state, NewestCheckpoint(run));
  if (result && (!state || state->step() <= result->record.last_step())) return *result;
  if (state) {
    LogInfo("the run has not finished, so this uses its checkpoint of step ", state->step());
    return TrainedAdapter{checkpoints.PathOf(state->step()), RecordOf(*state, state->step())};
  }
  return InputError(run.string(),
                    " holds no adapter and no sound checkpoint. Give a job's output folder, one of "
                    "its checkpoints, or a PEFT folder.");
}

}  // namespace

absl::StatusOr<TrainedAdapter> FindTrainedAdapter(const fs::path& run) {
  if (!IsFolder(run)) return InputError(run.string(), " is not a folder");
  const fs::path folder = fs::canonical(run);
  // An adapter that was saved into an output folder may be older than the run's own.
  const bool is_run = !Checkpoints(folder / kCheckpointsFolder).Steps().empty();
  const bool is_adapter = IsCheckpoint(folder) || (IsFile(folder / kAdapterFiles[0]) && !is_run);
  return is_adapter ? FromAdapterFolder(folder) : FromOutputFolder(folder);
}

absl::StatusOr<fs::path> FindBase(v1::AdapterRecord& adapter, const std::string& given,
                                  bool weights, const std::function<bool()>& cancelled) {
  if (!given.empty() && given != adapter.model()) {
    adapter.set_model(given);
    adapter.clear_model_revision();
  }
  const absl::StatusOr<ModelFolder> found =
      FindModel(adapter.model(), {adapter.model_revision(), weights, cancelled});
  if (absl::IsNotFound(found.status()) && given.empty()) {
    return WithContext(found.status(),
                       "give the adapter's base with --base, because it is missing");
  }
  RETURN_IF_ERROR(found.status());
  adapter.set_model_revision(found->commit);
  if (found->commit.empty()) adapter.set_model(found->path);
  return found->path;
}

absl::Status CheckBase(const TrainedAdapter& adapter, const fs::path& base,
                       const std::function<bool()>& cancelled) {
  ASSIGN_OR_RETURN(const std::string change, BaseChange(adapter.record, base, cancelled));
  if (change.empty()) return absl::OkStatus();
  return InputError("the adapter was trained on another model than ", base.string(),
                    ", which differs in its ", change,
                    ". Give the right base, or pass --allow-other-base.");
}

}  // namespace cohort
