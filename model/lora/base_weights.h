#pragma once

#include <functional>
#include <optional>
#include <string>

#include "model/config/model_config.h"
#include "model/weights/weight_source.h"

// Which of a checkpoint's tensors make up the base model of an adapter.
namespace cohort {

// What stands before "layers" in the checkpoint. A model with a tower has two spellings.
std::string TensorPrefix(const ModelConfig& config, const WeightSource& weights);

// From the name that PEFT has for a tensor of the tower to the checkpoint's, and back for any
// tensor.
std::string StoredName(const ModelConfig& config, const WeightSource& weights,
                       const std::string& name);
std::string PeftName(const ModelConfig& config, const WeightSource& weights,
                     const std::string& stored);

// The output layer's tensor, or nothing if that is the embedding. As in transformers, a head that
// differs from the embedding is used even where the config ties the two.
absl::StatusOr<std::optional<std::string>> OwnHead(const ModelConfig& config,
                                                   const WeightSource& weights);

// Call it after loading. Fails if a tensor that could change the output has not been read.
absl::Status CheckAllRead(const ModelConfig& config, const WeightSource& weights,
                          const fs::path& folder);

// Call it after loading. A checksum of the tensors in use, config.json and tokenizer.json. Those
// of a model's shards add up to the whole model's.
absl::StatusOr<uint64_t> FingerprintOf(const ModelConfig& config, const WeightSource& weights,
                                       const fs::path& folder);

// The same value without loading the model. Holds two tensors at most.
absl::StatusOr<uint64_t> ReadFingerprint(const fs::path& folder, std::function<bool()> cancelled);

}  // namespace cohort
