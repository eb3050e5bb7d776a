#pragma once

#include <string>

#include "cohort/v1/checkpoint.pb.h"
#include "model/config/model_config.h"

namespace cohort {

// The README.md of an export, with the hub's metadata. It names no local path.
std::string ModelCard(const v1::AdapterRecord& adapter, const ModelConfig& model, bool merged);

}  // namespace cohort
