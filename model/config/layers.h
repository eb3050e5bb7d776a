#pragma once

#include "model/config/fields.h"
#include "model/config/model_config.h"

namespace cohort {

// Fills in the layers, their rotary embeddings and their parts' sizes. Needs the model's heads in
// `config`. Throws ConfigError.
void ParseLayers(const Fields& text, ModelConfig& config);

}  // namespace cohort
