#pragma once

#include <array>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "model/config/model_config.h"

namespace cohort {

// The linear layers of a block. Those that read the same input are joined into one product.
enum Projection { kQkv, kAttentionOutput, kGateUp, kDown, kProjections };

struct LinearModule {
  const char* parent;
  const char* name;
  Projection projection;
  int inputs;
  int outputs;
};

// In the order of their columns within each projection.
std::array<LinearModule, 7> LinearModules(const ModelConfig& config);

struct LoraConfig {
  int rank = 0;
  double alpha = 0;
  double dropout = 0;
  bool rank_stabilised = false;
  std::vector<std::string> targets;  // Names such as "q_proj". Empty means all.

  double Scale() const;
  bool Targets(const std::string& name) const;
};

// Reads adapter_config.json, and refuses the PEFT features that change the maths. `targets` is left
// empty: PEFT may give it as a pattern, so the tensors are the better witness.
absl::StatusOr<LoraConfig> ReadPeftConfig(const std::filesystem::path& folder);

// The text of adapter_config.json.
std::string PeftConfigJson(const LoraConfig& lora, const ModelConfig& model,
                           const std::string& base_model);

}  // namespace cohort
