#pragma once

#include <string>
#include <vector>

#include "model/config/cut.h"

namespace cohort {

// Linear modules that read the same input, joined into one product.
struct LinearSite {
  struct Module {
    std::string name;  // As in "q_proj".
    int outputs = 0;
    std::vector<int> sections;  // Where its outputs are of several kinds: the size of each.
    Cut cut;                    // Of the whole model's matrix. layer_shape.h fills it in.
  };

  int outputs() const {
    int total = 0;
    for (const Module& module : modules) total += module.outputs;
    return total;
  }
  double weights() const { return 1.0 * inputs * outputs(); }
  // What lora.target_modules calls it.
  std::string Target(const Module& module) const {
    return group.empty() ? module.name : group + "." + module.name;
  }

  // As in "layers.3.self_attn.". Outside the decoder it is the whole path.
  std::string parent;
  int inputs = 0;
  std::vector<Module> modules;  // In the order of their columns.
  bool bias = false;
  std::string group;  // "vision" or "merger". Empty in the decoder.
};

}  // namespace cohort
