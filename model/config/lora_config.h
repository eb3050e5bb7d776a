#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "model/config/layer_shape.h"

namespace cohort {

struct LoraConfig {
  int rank = 0;
  double alpha = 0;
  double dropout = 0;
  bool rank_stabilised = false;
  std::vector<std::string> targets;  // Names such as "q_proj". Empty means all.

  double Scale() const;
  bool Targets(const std::string& name) const;
  // Sums over a site's targeted modules: of their ranks, and of the values of their A and B.
  int Ranks(const LinearSite& site) const;
  int64_t Values(const LinearSite& site) const;
};

// Reads adapter_config.json, and refuses the PEFT features that change the maths. `targets` is left
// empty: PEFT may give it as a pattern, so the tensors are the better witness.
absl::StatusOr<LoraConfig> ReadPeftConfig(const std::filesystem::path& folder);

// The text of adapter_config.json.
std::string PeftConfigJson(const LoraConfig& lora, const ModelConfig& model,
                           const std::string& base_model);

}  // namespace cohort
