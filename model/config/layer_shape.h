#pragma once

#include <string>
#include <vector>

#include "model/config/model_config.h"

// What loading, LoRA, the memory plan and the cost model know of a layer. It holds no tensors.
namespace cohort {

// Linear modules that read the same input, joined into one product.
struct LinearSite {
  struct Module {
    std::string name;  // As in "q_proj".
    int outputs = 0;
  };

  int outputs() const;

  std::string parent;  // As in "layers.3.self_attn.".
  int inputs = 0;
  std::vector<Module> modules;  // In the order of their columns.
  bool bias = false;
};

// A layer's mixer or feed-forward part. The sizes are counts of values.
struct PartShape {
  std::vector<LinearSite> sites;
  double other_weights = 0;
  // For each token: what the forward pass keeps for the backward pass, what that pass needs besides
  // while it runs, the widest row that an op handles, and what the cache holds.
  double kept = 0;
  double backward = 0;
  double widest = 0;
  double cached = 0;
  // Of one query against one key. 0 for a part that does not attend.
  double pair_flops = 0;
};

PartShape ShapeOf(const ModelConfig& config, int layer, PartType type);

// Each layer's mixer and then its feed-forward part.
std::vector<PartShape> PartShapes(const ModelConfig& config);

// Those parts' sites, in order. A site is known everywhere by its index in this.
std::vector<LinearSite> LinearSites(const ModelConfig& config);

// The modules' names, each once.
std::vector<std::string> ModuleNames(const ModelConfig& config);

}  // namespace cohort
