#pragma once

#include "cohort/v1/event.pb.h"

namespace cohort {

inline void AddUsage(const v1::Usage& more, v1::Usage& total) {
  total.set_generated_tokens(total.generated_tokens() + more.generated_tokens());
  total.set_trained_tokens(total.trained_tokens() + more.trained_tokens());
  total.set_gpu_seconds(total.gpu_seconds() + more.gpu_seconds());
  total.set_rollout_gpu_seconds(total.rollout_gpu_seconds() + more.rollout_gpu_seconds());
  total.set_run_seconds(total.run_seconds() + more.run_seconds());
}

}  // namespace cohort
