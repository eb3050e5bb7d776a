#include "model/config/vision_family.h"

#include <algorithm>

namespace cohort {

double VisionFamily::SiteWeights(const std::string& group) const {
  double weights = 0;
  for (const LinearSite& site : Sites()) weights += site.group == group ? site.weights() : 0;
  return weights;
}

// A gated MLP has its gate, its values and their product at once.
double VisionFamily::MlpWidth() const {
  return tower_.intermediate_size * (tower_.kind == TowerShape::Kind::kQwen25 ? 3.0 : 1.0);
}

double VisionFamily::Weights() const {
  const double width = tower_.hidden_size;
  const double vectors =
      tower_.depth * (9 * width + MlpWidth()) + features() * 4 * width * tower_.patches_per_token();
  const double patch = 3.0 * tower_.temporal_patch_size * tower_.patch_size * tower_.patch_size;
  const double projector = is_gemma() ? tower_.output_size : 0;
  return SiteWeights("vision") + SiteWeights("merger") + vectors +
         width * (patch + projector + 2.0 * tower_.num_position_embeddings);
}

double VisionFamily::AttentionFlops(double tokens) const {
  const double patches = tokens * tower_.patches_per_token();
  const double full = tower_.window > 0 ? tower_.full_blocks.size() : tower_.depth;
  const double seen = full * patches + (tower_.depth - full) * tower_.window * tower_.window *
                                           tower_.patches_per_token();
  return 4 * patches * seen * tower_.hidden_size;
}

double VisionFamily::Flops(double tokens) const {
  return AttentionFlops(tokens) +
         2 * tokens * (tower_.patches_per_token() * SiteWeights("vision") + SiteWeights("merger"));
}

double VisionFamily::WorkBytes(double tokens, double value, bool twins) const {
  const double width = tower_.hidden_size, pixels = 3.0 * tower_.patch_size * tower_.patch_size;
  const double embedding =
      pixels * (2 + 2 * sizeof(float) + 3 * value) + width * (value + 2 * sizeof(float));
  const double block = value * (10 * width + MlpWidth()) +
                       (twins ? std::max(8 * width, 2 * MlpWidth()) * sizeof(float) : 0);
  return tokens * tower_.patches_per_token() * std::max(embedding, block);
}

// Each block's input, and one block under autograd, whose twins work in float32.
double VisionFamily::BackwardBytes(double tokens, double value) const {
  const double width = tower_.hidden_size;
  const double block =
      value * (16 * width + 4 * MlpWidth()) + sizeof(float) * (12 * width + 2 * MlpWidth());
  return tokens * tower_.patches_per_token() * ((tower_.depth + 1) * width * value + block);
}

}  // namespace cohort
