#pragma once

#include "cohort/v1/job.pb.h"
#include "model/config/lora_config.h"

namespace cohort {

inline LoraConfig ToLoraConfig(const v1::LoraSpec& spec) {
  return {.rank = spec.r(),
          .alpha = spec.lora_alpha(),
          .dropout = spec.lora_dropout(),
          .rank_stabilised = spec.use_rslora(),
          .targets = {spec.target_modules().begin(), spec.target_modules().end()}};
}

}  // namespace cohort
