#pragma once

#include <string>
#include <vector>

#include "runtime/base/json_fwd.h"

namespace cohort {

inline constexpr int kNf4Block = 64;
inline constexpr int kFp8Block = 128;

// What the memory plan knows of quantised weights. The loader goes by the tensors that exist. The
// defaults are those of `load_in_4bit`.
struct Quantization {
  // Takes all of config.json. Throws ConfigError for a format that is not read.
  static Quantization Parse(const Json& config);

  // Of each weight of a module, such as "layers.0.mlp.up_proj". 0 if it is not quantised.
  double BytesPerWeight(const std::string& module, int inputs) const;

  bool on_load = true;  // The checkpoint's own weights are not quantised.
  int bits = 4;
  int group = kNf4Block;             // The weights that share a scale. 0 is a whole row.
  std::vector<std::string> skipped;  // Parts of modules' names, or "re:" and a pattern.
};

}  // namespace cohort
