#pragma once

#include <string>
#include <vector>

#include "model/config/model_config.h"

// What loading, LoRA, the memory plan and the cost model know of a layer. It holds no tensors.
namespace cohort {

// One part of a layer. The sizes are counts of values.
struct PartShape {
  PartType type = PartType::kAttention;
  int layer = 0;
  std::vector<LinearSite> sites;
  std::vector<LinearSite> expert;  // Those of one routed expert, which no adapter targets.
  double other_weights = 0;
  // For each token: what the forward pass keeps for the backward pass, what each of them needs
  // besides while it runs, the widest row that an op handles, and what the cache holds.
  double kept = 0;
  double forward = 0;
  double backward = 0;
  double widest = 0;
  double cached = 0;
  // Of one query against one key. 0 for a part that does not attend.
  double pair_flops = 0;
  double state = 0;  // The float32 values that a sequence carries.
};

// Each layer's mixer, its feed-forward part, and in Gemma 4 its own embedding.
std::vector<PartShape> PartShapes(const ModelConfig& config);

// Those parts' sites, in order. A site is known everywhere by its index in this.
std::vector<LinearSite> LinearSites(const ModelConfig& config);

struct PrefilledSite {
  int index = 0;
  int inputs = 0, outputs = 0;
};

// Those that a prefill computes, the most inputs first. Keeping such a site's result saves the most
// arithmetic for its bytes.
std::vector<PrefilledSite> PrefilledSites(const std::vector<PartShape>& parts);

// LinearSites, and then the vision tower's.
std::vector<LinearSite> AdaptableSites(const ModelConfig& config);

// PEFT's, as in "model.layers.0.self_attn.q_proj".
std::string ModuleName(const ModelConfig& config, const LinearSite& site,
                       const LinearSite::Module& module);

}  // namespace cohort
