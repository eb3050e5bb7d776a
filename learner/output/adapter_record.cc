#include "learner/output/adapter_record.h"

#include <google/protobuf/util/field_mask_util.h>

#include "learner/batch/trend.h"
#include "learner/output/checkpoints.h"
#include "learner/output/ownership.h"
#include "model/hub/hub_dataset.h"
#include "runtime/base/proto_json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// An adapter travels, so this leaves out paths and the addresses of servers.
v1::JobSpec PartWorthKeeping(const v1::JobSpec& job) {
  v1::JobSpec part;
  for (const auto& path : job.dataset().path()) {
    if (IsHubDataset(path)) part.mutable_dataset()->add_path(path);
  }
  google::protobuf::FieldMask mask;
  google::protobuf::util::FieldMaskUtil::FromString(
      "method,temperature,top_p,top_k,stop_strings,chat_template_kwargs,dataset.system_prompt,"
      "dataset.prompt_template",
      &mask);
  google::protobuf::util::FieldMaskUtil::MergeMessageTo(job, mask, {}, &part);
  return part;
}

}  // namespace

v1::AdapterRecord RecordOf(const v1::CheckpointState& state, int step) {
  const v1::JobSpec& job = state.job();
  v1::AdapterRecord record;
  record.set_model(job.model());
  record.set_model_revision(job.model_revision());
  if (!job.benchmark().random_weights()) record.set_model_fingerprint(state.model_fingerprint());
  if (state.inputs().has_model()) *record.mutable_model_text() = state.inputs().model();
  if (job.has_min_pixels()) record.set_min_pixels(job.min_pixels());
  if (job.has_max_pixels()) record.set_max_pixels(job.max_pixels());
  if (job.has_chat_template_text()) record.set_chat_template(job.chat_template_text());
  record.set_load_in_4bit(job.load_in_4bit());
  *record.mutable_job() = PartWorthKeeping(job);
  record.set_step(step);
  record.set_last_step(state.step());
  record.set_warning(WarningOnAdapter(state, step));
  return record;
}

absl::StatusOr<std::optional<v1::AdapterRecord>> ReadAdapterRecord(const fs::path& folder) {
  if (IsCheckpoint(folder)) {
    const absl::StatusOr<v1::CheckpointState> state = ReadCheckpoint(folder);
    if (state.ok()) return RecordOf(*state, state->step());
    if (!absl::IsDataLoss(state.status())) return state.status();
    return InputError("the checkpoint ", folder.string(),
                      " is damaged: ", state.status().message());
  }
  const fs::path path = folder / kAdapterRecordFile;
  if (!IsFile(path)) return std::nullopt;
  ASSIGN_OR_RETURN(const std::string json, ReadFile(path, 1 << 20));
  v1::AdapterRecord record;
  if (!FromJson(json, record).ok()) {
    return InputError(path.string(), " is damaged. Copy it again, or delete it.");
  }
  return record;
}

int LastStepIn(const fs::path& run) {
  const std::set<int> steps = Checkpoints(run / kCheckpointsFolder).Steps();
  const auto record = ReadAdapterRecord(run / kAdapterFolder).value_or(std::nullopt);
  return std::max(steps.empty() ? 0 : *steps.rbegin(), record ? record->last_step() : 0);
}

}  // namespace cohort
