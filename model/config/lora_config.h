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
  std::vector<std::string> targets;  // As LinearSite::Target. Empty means all of the decoder.

  double Scale() const;
  bool Targets(const LinearSite& site, const LinearSite::Module& module) const;
  bool TargetsTower() const;
  // Sums over a site's targeted modules: of their ranks, and of the values of their A and B.
  int Ranks(const LinearSite& site) const;
  int64_t Values(const LinearSite& site) const;
};

// Each module's name once, in the model's order, for a job's lora.target_modules. That may also
// name a group of modules, or all-linear.
absl::StatusOr<std::vector<std::string>> ResolveTargets(const std::vector<std::string>& given,
                                                        const ModelConfig& model);

// Reads adapter_config.json, and refuses the PEFT features that change the maths. `targets` is left
// empty: PEFT may give it as a pattern, so the tensors are the better witness.
absl::StatusOr<LoraConfig> ReadPeftConfig(const std::filesystem::path& folder);

// The text of adapter_config.json.
std::string PeftConfigJson(const LoraConfig& lora, const ModelConfig& model,
                           const std::string& base_model);

}  // namespace cohort
