#pragma once

#include <functional>
#include <memory>

#include "learner/leader/feeder.h"
#include "learner/leader/session.h"

namespace cohort {

// Scores the workers' current policy on the held-out rows. Its draws are a stream of their own, and
// the same at every step, so they neither disturb training nor add noise between evaluations.
class Evaluator {
 public:
  // The arguments must outlive the evaluator.
  static absl::StatusOr<std::unique_ptr<Evaluator>> Open(const ResolvedJob& job,
                                                         const RewardHooks& rewards,
                                                         const Reporter& reporter);

  // As Feeder::Measure.
  absl::Status Measure(bool gpu, v1::RowSizes& sizes);

  // Training groups that arrive meanwhile go to `other`.
  absl::StatusOr<Figures> Run(Session& session, int step,
                              const std::function<void(v1::Group)>& other);

 private:
  Evaluator(std::unique_ptr<PromptSource> source, const v1::JobSpec& spec,
            const RewardHooks& rewards, const Reporter& reporter)
      : spec_(spec), source_(std::move(source)), feeder_(*source_, spec, rewards, reporter) {}

  // Calls `take` with each row's group, in the rows' order.
  absl::Status Sample(Session& session, int step, const std::function<void(const v1::Group&)>& take,
                      const std::function<void(v1::Group)>& other);

  const v1::JobSpec& spec_;
  const std::unique_ptr<PromptSource> source_;
  Feeder feeder_;
};

// `cohort eval`: scores the job's starting policy, and writes nothing.
absl::StatusOr<Figures> EvaluateJob(Cluster& cluster, const v1::JobSpec& spec,
                                    const JobControl& control);

}  // namespace cohort
