#pragma once

#include <optional>

#include "job/choice_settings.h"
#include "job/loss_types.h"
#include "job/methods.h"
#include "rewards/spec/episode_spec.h"

namespace cohort {

// What the loss takes from a job. The formulas are in docs/algorithm.md.
struct LossOptions {
  bool supervised = false;
  LossType::Bound bound = LossType::kClippedRatio;
  RatioBaseline baseline = RatioBaseline::kSampler;
  RatioLevel level = RatioLevel::kToken;
  double epsilon = 0, epsilon_high = 0;
  std::optional<double> delta;
  double importance_cap = 0;
  double sapo_temperature_pos = 0, sapo_temperature_neg = 0;
  double beta = 0;
  bool weighs_kl = false;  // By the token's ratio.
  double teacher_coefficient = 0;
  // Which episodes decode together depends on their tools' timing, and so does the rounding of the
  // sampler's log-probs. On-policy in float32 that is all that sets them apart from the learner's.
  bool first_pass_is_sampler = false;
};

// `job` is resolved.
inline LossOptions ToLossOptions(const v1::JobSpec& job) {
  const bool float32 = Chosen<Dtype>(kDtypes, job.dtype()) == Dtype::kFloat32;
  return {.supervised = !MethodOf(job).samples,
          .bound = FindLossType(job.loss_type())->bound,
          .baseline = Chosen<RatioBaseline>(kRatioBaselines, job.ratio_baseline()),
          .level = Chosen<RatioLevel>(kRatioLevels, job.importance_sampling_level()),
          .epsilon = job.epsilon(),
          .epsilon_high = job.epsilon_high(),
          .delta = job.has_delta() ? std::optional(job.delta()) : std::nullopt,
          .importance_cap = job.importance_cap(),
          .sapo_temperature_pos = job.sapo_temperature_pos(),
          .sapo_temperature_neg = job.sapo_temperature_neg(),
          .beta = job.beta(),
          .weighs_kl = job.use_bias_correction_kl(),
          .teacher_coefficient = job.teacher().coefficient(),
          .first_pass_is_sampler = HasEpisodes(job) && job.max_staleness() == 0 && float32};
}

}  // namespace cohort
