#include "learner/batch/schedule.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <numbers>

#include "job/choice_settings.h"

namespace cohort {

int TotalSteps(const v1::JobSpec& spec, int64_t rows, int64_t extra_rows) {
  if (spec.has_max_steps()) return spec.max_steps();
  const double steps =
      (spec.num_train_epochs() * static_cast<double>(rows) - static_cast<double>(extra_rows)) /
      spec.prompts_per_step();
  // The margin keeps 1.1 epochs of 100 rows from being 110.00000000000001 of them.
  return static_cast<int>(std::clamp<double>(std::ceil(steps - 1e-9), 1, INT_MAX));
}

double LearningRate(const v1::JobSpec& spec, int steps_done, int total_steps) {
  const double warmup =
      spec.warmup_steps() > 0 ? spec.warmup_steps() : std::ceil(spec.warmup_ratio() * total_steps);
  if (steps_done < warmup) return spec.learning_rate() * steps_done / warmup;
  const double progress = (steps_done - warmup) / std::max(1.0, total_steps - warmup);
  const RateSchedule schedule = RateScheduleOf(spec);
  if (schedule == RateSchedule::kLinear) return spec.learning_rate() * (1 - progress);
  if (schedule == RateSchedule::kConstant) return spec.learning_rate();
  return spec.learning_rate() * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

}  // namespace cohort
