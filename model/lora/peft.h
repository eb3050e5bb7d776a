#pragma once

#include <map>
#include <string>

#include "model/lora/adapter.h"
#include "model/weights/safetensors.h"

// Adapters as PEFT stores them.
namespace cohort {

inline constexpr const char* kPeftWeightsFile = "adapter_model.safetensors";
// What stands before a module's name in that file.
inline constexpr const char* kPeftPrefix = "base_model.model.";

// Views of a flat buffer, named `prefix` + module + ".lora_A.weight" and ".lora_B.weight".
std::map<std::string, at::Tensor> NamedFactors(const AdapterLayout& layout, const at::Tensor& flat,
                                               const std::string& prefix);

// The inverse: a flat buffer on the CPU.
absl::StatusOr<at::Tensor> ReadFactors(const AdapterLayout& layout, const SafetensorsFile& file,
                                       const std::string& prefix);

// A PEFT folder's settings, with the modules that its tensors cover.
absl::StatusOr<LoraConfig> InspectPeftAdapter(const fs::path& folder, const ModelConfig& model);

// A flat buffer on the CPU. Fails on a tensor that is missing or that matches no module.
absl::StatusOr<at::Tensor> ReadPeftAdapter(const fs::path& folder, const AdapterLayout& layout);

absl::Status WritePeftAdapter(const fs::path& folder, const AdapterLayout& layout,
                              const at::Tensor& flat, const ModelConfig& model,
                              const std::string& base_model);

}  // namespace cohort
