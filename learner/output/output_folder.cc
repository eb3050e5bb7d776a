#include "learner/output/output_folder.h"

#include "job/methods.h"
#include "learner/output/adapter_record.h"
#include "learner/output/identity.h"
#include "runtime/base/proto_json.h"
#include "runtime/base/status.h"
#include "text/chat_template.h"

namespace cohort {

absl::StatusOr<std::unique_ptr<OutputFolder>> OutputFolder::Open(const v1::JobSpec& job,
                                                                 Warn warn) {
  const fs::path path = job.output_dir();
  std::vector<std::string> names = {kMetricsLog, kReportFile, kCheckpointsFolder, kAdapterFolder,
                                    kJobFile};
  if (job.has_eval()) names.insert(names.begin(), kEvaluationsLog);
  if (job.log_completions() && MethodOf(job).samples) names.emplace_back(kCompletionsLog);
  if (job.log_completions() && job.has_eval() && Generates(job))
    names.emplace_back(kHeldOutCompletionsLog);
  if (!job.report_to().empty()) names.emplace_back(kTrackersFolder);
  ASSIGN_OR_RETURN(Ownership ownership, Ownership::Take(path, names));
  std::unique_ptr<OutputFolder> folder(
      new OutputFolder(path, std::move(ownership), std::move(warn)));
  ASSIGN_OR_RETURN(folder->resumed_, folder->checkpoints_.Recover(folder->warn_));
  if (!folder->resumed_ && IsFile(path / kAdapterFolder / kAdapterFiles[1])) {
    return InputError(path.string(),
                      " holds a trained adapter, but no sound checkpoint to go on "
                      "from. Choose another output_dir, or move the adapter away.");
  }
  return folder;
}

fs::path OutputFolder::resumed_path() const {
  return resumed_ ? checkpoints_.PathOf(resumed_->step()) : fs::path();
}

absl::Status OutputFolder::Begin(const std::string& job_yaml) {
  ASSIGN_OR_RETURN(const bool written, ownership_.WriteJob(job_yaml));
  if (!written) warn_((path_ / kJobFile).string() + " has been edited, so it is left as it is");
  ASSIGN_OR_RETURN(logs_,
                   RunLogs::Open(path_, ownership_, resumed_.value_or(v1::CheckpointState())));
  return absl::OkStatus();
}

absl::Status OutputFolder::Save(v1::CheckpointState& state,
                                const std::function<absl::Status(const fs::path&)>& write_tensors) {
  RETURN_IF_ERROR(ownership_.Claim(kCheckpointsFolder));
  RETURN_IF_ERROR(logs_->Sync(state));
  RETURN_IF_ERROR(checkpoints_.Save(state, [&](const fs::path& scratch) {
    RETURN_IF_ERROR(write_tensors(scratch));
    return ownership_.CheckHeld();
  }));
  return ownership_.SetRemedies({});
}

void OutputFolder::Prune(const v1::CheckpointState& state) const {
  checkpoints_.Prune(state.job().save_total_limit(),
                     state.has_best_step() ? std::optional(state.best_step()) : std::nullopt);
}

void OutputFolder::ApplyLowerLimit(int limit) const {
  if (!resumed_) return;
  const int before = resumed_->job().save_total_limit();
  if (before > 0 && before <= limit) return;
  // The stored state says which is the best, even if this job would judge anew.
  v1::CheckpointState stored = *resumed_;
  stored.mutable_job()->set_save_total_limit(limit);
  Prune(stored);
}

absl::Status OutputFolder::Publish(const v1::AdapterRecord& record) {
  RETURN_IF_ERROR(ownership_.Claim(kAdapterFolder));
  RETURN_IF_ERROR(checkpoints_.CopyAdapter(record.step(), path_ / kAdapterFolder));
  if (record.has_chat_template())
    RETURN_IF_ERROR(
        WriteFileAtomically(path_ / kAdapterFolder / kChatTemplateFile, record.chat_template()));
  return WriteFileAtomically(path_ / kAdapterFolder / kAdapterRecordFile, ToJsonFile(record));
}

absl::StatusOr<fs::path> OutputFolder::ClaimTrackersFolder() {
  RETURN_IF_ERROR(ownership_.Claim(kTrackersFolder));
  RETURN_IF_ERROR(CreateFolders(path_ / kTrackersFolder));
  return path_ / kTrackersFolder;
}

absl::Status OutputFolder::WriteReport(const std::string& html) {
  if (!logs_) return absl::OkStatus();
  RETURN_IF_ERROR(ownership_.Claim(kReportFile));
  // It may show rows.
  return FillFileAtomically(
      path_ / kReportFile, [&](File& file) { return file.Write(html); }, 0600);
}

void OutputFolder::NoteFailure(const absl::Status& error) {
  if (absl::IsCancelled(error) || checkpoints_.Steps().empty()) return;
  std::set<std::string> settings = remedies();
  for (std::string& name : SettingsNamedIn(std::string(error.message())))
    settings.insert(std::move(name));
  // Without the note, the refusal to resume still says how to go on.
  ownership_.SetRemedies(std::move(settings)).IgnoreError();
}

}  // namespace cohort
