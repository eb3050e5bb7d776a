#pragma once

#include <string>

#include "model/config/model_config.h"
#include "services/export/trained_adapter.h"

// The commands that serve an export in vLLM and load it in Python.
namespace cohort {

std::string AdapterInstructions(const fs::path& exported, const TrainedAdapter& adapter,
                                const ModelConfig& model, int rank);

std::string MergedInstructions(const fs::path& exported, const ModelConfig& model);

}  // namespace cohort
