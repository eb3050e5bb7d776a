#pragma once

#include <functional>
#include <optional>

#include "absl/status/statusor.h"
#include "cohort/v1/job.pb.h"
#include "cohort/v1/rank.pb.h"
#include "job/memory/footprint.h"
#include "model/config/model_config.h"
#include "model/hub/hub.h"
#include "runtime/base/status.h"

namespace cohort {

struct ResolvedJob {
  // For the ranks. The row sizes are left to fill in.
  v1::StartLearning StartCommand() const;
  // Fails if lora.init_from belongs to other weights than those that the learners have loaded.
  absl::Status CheckInitFromsBase(uint64_t loaded_fingerprint) const;
  // Takes the schemas that prompts show from the job as its servers have completed it.
  void AdoptTools(const v1::JobSpec& started) {
    if (started.has_tool_schemas()) spec.set_tool_schemas(started.tool_schemas());
  }

  v1::JobSpec spec;
  std::filesystem::path model_folder;  // Its weights may not be there yet.
  ModelConfig config;
  // The base that lora.init_from was trained on, if it says and a new run must be on that one.
  std::optional<uint64_t> init_from_fingerprint;
  TeacherShape teacher;
  std::optional<uint64_t> teacher_base_fingerprint;  // The same for teacher.adapter.
};

// Decides what a job leaves open, so that all processes agree: the hub commits, the type, the
// chat template and the settings of an init_from adapter. A run that resumes keeps those of
// `before`, which may be null.
absl::StatusOr<ResolvedJob> ResolveJob(v1::JobSpec spec, const v1::JobSpec* before, bool gpu,
                                       const std::function<bool()>& cancelled);

// Finds the model that a job or its teacher names, without its weights, and fixes its hub commit.
template <typename Named>
absl::StatusOr<std::filesystem::path> PinModel(Named& named, const Named* before,
                                               const std::function<bool()>& cancelled) {
  if (before != nullptr && before->model() == named.model() && before->has_model_revision() &&
      !named.has_model_revision()) {
    named.set_model_revision(before->model_revision());
  }
  ASSIGN_OR_RETURN(
      const ModelFolder folder,
      FindModel(named.model(), {named.model_revision(), /*weights=*/false, cancelled}));
  if (!folder.commit.empty()) named.set_model_revision(folder.commit);
  return folder.path;
}

}  // namespace cohort
