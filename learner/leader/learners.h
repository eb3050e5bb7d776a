#pragma once

#include <span>

#include "cohort/v1/checkpoint.pb.h"
#include "learner/batch/batch.h"
#include "learner/cluster/adapter_sync.h"
#include "learner/cluster/cluster_job.h"
#include "learner/leader/reporter.h"

namespace cohort {

struct StepResult {
  Metrics metrics;
  std::vector<std::vector<double>> advantages;
  int64_t updates = 0;  // Those of the step's iterations that were not skipped.
};

// The ranks, for as long as they hold one job's policy.
class Learners {
 public:
  // The arguments must outlive this.
  Learners(ClusterJob& cluster, const Reporter& reporter)
      : cluster_(cluster), ranks_(cluster.ranks()), reporter_(reporter) {}
  ~Learners();

  // Returns once every rank holds the starting policy, which is called `version`.
  absl::Status Load(const v1::StartLearning& start, int version);
  // Takes the step after `state`. The job must have the turn.
  absl::StatusOr<StepResult> Learn(const v1::CheckpointState& state,
                                   std::span<const Rollout> rollouts, double learning_rate);
  // Adds each target's held-out loss to `sums`, as `loss` and `tokens`. Changes no weight.
  absl::Status Score(const v1::JobSpec& spec, std::span<const Rollout> rollouts,
                     v1::LossSums& sums);
  // Writes the adapter and the optimizer's state.
  absl::Status Save(const std::filesystem::path& folder);

  AdapterVersion adapter() const { return adapter_; }
  // How many copies of the model there are.
  int size() const { return static_cast<int>(sizes_.size()); }
  uint64_t model_fingerprint() const { return loaded_.fingerprint(); }
  uint64_t teacher_base_fingerprint() const { return loaded_.teacher_fingerprint(); }
  // Of its base and its adapter. 0 without a teacher.
  uint64_t teacher_fingerprint() const {
    return loaded_.teacher_fingerprint() + loaded_.teacher_adapter_checksum();
  }
  const auto& kernel_winners() const { return loaded_.kernel_winners(); }
  // False after an update that rank 0 may or may not have made: there is nothing safe to save.
  bool can_save() const { return !updating_; }

 private:
  // Gives each learner's work to all its shards, and returns the first's result.
  absl::StatusOr<std::vector<v1::RankResult>> Compute(std::vector<v1::ComputeGradient> work);
  void Charge(const std::vector<v1::RankResult>& results, int64_t tokens) const;
  // Returns the gradient's norm.
  absl::StatusOr<double> Update(const v1::JobSpec& spec, double learning_rate, int64_t number,
                                int version);
  // Takes the ranks' answers to a command that changed the adapter. Fails if they disagree.
  absl::Status Adopt(const std::vector<v1::RankResult>& results, int version);

  ClusterJob& cluster_;
  const RankGroup& ranks_;
  const Reporter& reporter_;
  v1::RankResult loaded_;  // The first learner's, with the others' kernels.
  bool started_ = false;
  int shards_ = 1;
  std::vector<LearnerSize> sizes_;
  AdapterVersion adapter_;
  bool updating_ = false;
};

}  // namespace cohort
