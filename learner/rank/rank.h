#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "cohort/v1/rank.pb.h"
#include "job/device/job_device.h"
#include "learner/rank/adapter_sender.h"
#include "runtime/comm/collective.h"

namespace cohort {

// One learner rank. It holds the tensors and does as the leader says, on one thread.
class Rank {
 public:
  struct Options {
    Collective::Options place;
    std::optional<Rendezvous> rendezvous;  // Where there are several ranks.
  };

  // `device` must outlive the rank.
  Rank(Options options, JobDevice& device);
  ~Rank();

  absl::StatusOr<v1::RankResult> Execute(v1::RankCommand command,
                                         const std::function<bool()>& interrupted);

 private:
  struct Job;

  absl::Status Obey(v1::RankCommand& command, const std::function<bool()>& interrupted,
                    v1::RankResult& result);
  absl::Status Start(uint64_t id, const v1::StartLearning& start,
                     const std::function<bool()>& interrupted, v1::RankResult& result);
  absl::Status Compute(Job& job, v1::ComputeGradient work, const std::function<bool()>& interrupted,
                       v1::RankResult& result);

  const Options options_;
  JobDevice& device_;
  std::unique_ptr<Collective> ranks_;
  std::map<uint64_t, std::unique_ptr<Job>> jobs_;
  AdapterSender sender_;
};

}  // namespace cohort
