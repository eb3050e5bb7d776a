#pragma once

#include <string>

#include "cli/export/trained_adapter.h"
#include "model/config/model_config.h"

// The commands that serve an export in vLLM and load it in Python.
namespace cohort {

std::string PythonForAdapter(const fs::path& exported, const v1::AdapterRecord& adapter,
                             const ModelConfig& model);
std::string PythonForMerged(const fs::path& exported, const ModelConfig& model);

std::string AdapterInstructions(const fs::path& exported, const v1::AdapterRecord& adapter,
                                const ModelConfig& model, int rank);

// `widened` weights are in float32 because the base's type would lose the update.
std::string MergedInstructions(const fs::path& exported, const ModelConfig& model, bool widened);

}  // namespace cohort
