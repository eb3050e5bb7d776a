#pragma once

#include "model/config/model_config.h"

// Tensor parallelism. A shard is a narrower model, each of whose parts gives a term of a sum.
namespace cohort {

// An input error that lists the sizes that do work, unless the model can be split `count` ways.
absl::Status CheckSplits(const ModelConfig& config, int count);

// The count must pass CheckSplits.
ModelConfig ShardOf(const ModelConfig& config, Shard shard);

}  // namespace cohort
