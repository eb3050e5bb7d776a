#pragma once

#include "model/config/fields.h"
#include "model/config/model_config.h"

namespace cohort {

// The rotary embedding of the full or the sliding layers, from either spelling of `text`. Needs the
// head size in `config`, and raises its context length where YaRN extends it. Throws ConfigError.
RopeConfig ParseRope(const Fields& text, bool sliding, ModelConfig& config);

}  // namespace cohort
