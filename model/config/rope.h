#pragma once

#include "model/config/fields.h"
#include "model/config/model_config.h"

namespace cohort {

// The rotary embedding of the full or the sliding layers, from either spelling of `text`. Raises
// the context length in `config` where YaRN extends it. Throws ConfigError.
RopeConfig ParseRope(const Fields& text, bool sliding, int head_dim, ModelConfig& config);

}  // namespace cohort
