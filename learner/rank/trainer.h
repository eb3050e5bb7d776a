#pragma once

#include <memory>
#include <optional>

#include "job/device/job_device.h"
#include "learner/rank/gradient.h"
#include "learner/rank/optimizer.h"
#include "runtime/comm/collective.h"

namespace cohort {

// One rank's adapter and optimizer for one job. It may throw what LibTorch throws.
class Trainer {
 public:
  Trainer(const JobDevice::Loaded& loaded, const v1::StartLearning& start);

  // From a checkpoint, or without one from the job's init_from or its seed.
  absl::Status Initialise(const fs::path& checkpoint);
  // Gives every rank the first's state. `ranks` is null where there is only one.
  absl::Status ShareState(Collective* ranks);
  // Writes the state after the last whole step.
  absl::Status Save(const fs::path& folder) const;

  absl::StatusOr<v1::LossSums> ComputeGradient(v1::ComputeGradient work,
                                               const std::function<bool()>& interrupted);
  // Sums the gradient over the ranks and steps. Returns its norm.
  absl::StatusOr<double> Update(const v1::Update& update, Collective* ranks);

  const at::Tensor& adapter() const { return state_.adapter; }
  // Null without a teacher.
  const Model* teacher() const { return teacher_.get(); }
  // Undefined without one.
  const at::Tensor& teacher_adapter() const { return teacher_flat_; }

 private:
  const std::shared_ptr<const Model> model_;
  const v1::JobSpec spec_;
  const MemoryPlan plan_;
  const std::shared_ptr<const PromptCache> prompts_;
  AdapterWeights policy_;
  TrainingState state_;
  at::Tensor gradient_;
  // The adapter that the job started from, if it has one and KL needs it.
  at::Tensor reference_flat_;
  std::optional<AdapterWeights> reference_;
  std::shared_ptr<const Model> teacher_;
  at::Tensor teacher_flat_;
  std::optional<AdapterWeights> teacher_adapter_;

  int iteration_ = 0;
  std::unique_ptr<GradientPass> pass_;
  std::optional<TrainingState> before_step_;  // Between a step's iterations.
};

}  // namespace cohort
