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

// Without the dropout, which is a matter of training and not of the weights.
inline v1::LoraSpec ToLoraSpec(const LoraConfig& config) {
  v1::LoraSpec spec;
  spec.set_r(config.rank);
  spec.set_lora_alpha(config.alpha);
  spec.set_use_rslora(config.rank_stabilised);
  spec.mutable_target_modules()->Add(config.targets.begin(), config.targets.end());
  return spec;
}

}  // namespace cohort
