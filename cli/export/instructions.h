#pragma once

#include <string>

#include "cli/export/trained_adapter.h"
#include "model/config/lora_config.h"
#include "model/config/model_config.h"

// The commands that serve an export in vLLM and load it in Python.
namespace cohort {

std::string PythonForAdapter(const fs::path& exported, const v1::AdapterRecord& adapter,
                             const ModelConfig& model);
std::string PythonForMerged(const fs::path& exported, const ModelConfig& model);

// What an export has written for vLLM.
struct Serving {
  bool merged = false;
  bool float32 = false;  // Of merged weights.
  fs::path adapter;      // To serve on its base. Empty to serve the merged weights.
  LoraConfig lora;
  bool bitsandbytes = false;  // The base is in its format, or is to be quantised by it.
};

std::string Instructions(const fs::path& exported, const v1::AdapterRecord& adapter,
                         const ModelConfig& model, const Serving& serving);

}  // namespace cohort
