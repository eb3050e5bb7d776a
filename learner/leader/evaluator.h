#pragma once

#include <functional>
#include <memory>

#include "learner/leader/learners.h"
#include "learner/leader/prompt_loader.h"
#include "learner/leader/samplers.h"

namespace cohort {

struct Evaluation {
  Metrics metrics;
  // Only with log_completions.
  std::string completions;  // As JSON lines.
  v1::Examples worst;
};

// Scores the current policy on the held-out rows. Its draws are a stream of their own, and
// the same at every step, so they neither disturb training nor add noise between evaluations.
class Evaluator {
 public:
  // The arguments must outlive the evaluator.
  Evaluator(const PromptSource& source, const v1::JobSpec& spec, const RewardServers& rewards,
            const Reporter& reporter)
      : source_(source),
        spec_(spec),
        reporter_(reporter),
        loader_(source, spec, rewards, reporter) {}

  // As PromptLoader::Measure.
  absl::Status Measure(bool gpu, v1::RowSizes& sizes);

  // Training groups that arrive meanwhile go to `other`.
  absl::StatusOr<Evaluation> Run(Samplers& samplers, Learners& learners, int step,
                                 const std::function<void(v1::Group)>& other);

 private:
  using Take = std::function<absl::Status(std::span<const Rollout>)>;

  // Calls `take` with the rows' groups, in the rows' order. With a teacher, it does so only while
  // no group is being sampled, since a learner may need the sampler's memory.
  absl::Status Sample(Samplers& samplers, int step, const Take& take,
                      const std::function<void(v1::Group)>& other);
  absl::StatusOr<Evaluation> ScoreSamples(Samplers& samplers, Learners& learners, int step,
                                          const std::function<void(v1::Group)>& other);
  absl::Status ScoreAnswers(Learners& learners, Metrics& metrics);

  const PromptSource& source_;
  const v1::JobSpec& spec_;
  const Reporter& reporter_;
  PromptLoader loader_;
};

// `cohort eval`: scores the job's starting policy, and writes nothing. Rewards are told `step`.
absl::StatusOr<Evaluation> EvaluateJob(Cluster& cluster, const v1::JobSpec& spec, int step,
                                       const JobControl& control);

}  // namespace cohort
