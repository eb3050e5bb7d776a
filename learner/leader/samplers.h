#pragma once

#include <memory>
#include <vector>

#include "learner/cluster/adapter_sync.h"
#include "learner/cluster/cluster_job.h"
#include "learner/leader/reporter.h"

namespace cohort {

// The workers, for as long as they take part in one job. One that joins late gets the model and the
// current adapter while groups are collected.
class Samplers {
 public:
  // The arguments must outlive this.
  Samplers(ClusterJob& cluster, const Reporter& reporter);
  ~Samplers();

  // Workers in other processes begin to load.
  void Begin(const v1::JobSpec& job, const v1::StartLearning& learning, int total_steps,
             int vocabulary, int64_t start_time);
  // Waits until the expected workers hold this model and adapter.
  absl::Status AwaitWorkers(uint64_t model_fingerprint, AdapterVersion adapter);
  // Returns once every worker samples from `adapter`, or is dropped.
  absl::Status SetAdapter(AdapterVersion adapter);

  std::shared_ptr<const v1::Assignment> NewAssignment(v1::Prompt prompt,
                                                      const v1::Sampling& sampling,
                                                      uint64_t random_key, int step);
  // For groups that will all be back before the learners next compute.
  void Submit(const Assignments& assignments);
  // For those that need not be. `due` names the ones, of these or earlier, that now will be.
  void SubmitAhead(const Assignments& assignments, std::span<const uint64_t> due);
  // Waits briefly for groups.
  absl::StatusOr<std::vector<v1::Group>> Collect();

  // How many groups the workers take at once.
  int capacity() const { return workers_->capacity(); }
  auto kernel_winners() const { return workers_->KernelWinners(); }

 private:
  // Fails once the ranks are broken, or the job is asked to stop.
  absl::Status Check() const;
  absl::Status WaitWithoutWorkers();

  ClusterJob& cluster_;
  const Reporter& reporter_;
  const Deadlines& deadlines_;
  RunWorkers* workers_ = nullptr;  // Both are there from Begin on.
  std::optional<AdapterSync> sync_;
  AdapterVersion adapter_;
  uint64_t last_assignment_ = 0;
  absl::Time last_worker_seen_;
  int shards_ = 1;
  bool told_of_waiting_ = false;
};

}  // namespace cohort
