#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "rewards/remote/balancer.h"
#include "rewards/remote/endpoint.h"
#include "rewards/reward.h"

namespace cohort {

// A gRPC or HTTP reward: deadlines, retries and balancing over its addresses, and distrust of what
// they answer.
class RemoteReward : public Reward {
 public:
  // `spec` is one of the job's normalised rewards.
  RemoteReward(const v1::JobSpec& job, const v1::RewardSpec& spec);

  absl::StatusOr<v1::RewardOutcome> Score(const RewardGroup& group) override;
  void Cancel() override;

  // Succeeds once an address answers, and warns of those that do not. It retries as Score does.
  absl::Status Probe();

 private:
  absl::StatusOr<v1::RewardOutcome> Send(const RewardGroup& group, int retries);
  // Errors start with the address.
  absl::StatusOr<v1::RewardOutcome> Call(int address, const RewardGroup& group,
                                         absl::Duration timeout);
  // Returns false if the wait was cancelled.
  bool WaitToRetry(int retry);

  const v1::RewardSpec spec_;
  const std::vector<std::string> addresses_;
  std::vector<std::unique_ptr<Endpoint>> endpoints_;
  absl::Notification cancelled_;
  absl::Mutex mutex_;
  Balancer balancer_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort
