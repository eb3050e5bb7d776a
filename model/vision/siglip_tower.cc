// Gemma 3's image encoder.

#include <ATen/ops/linear.h>

#include "model/vision/vision_tower.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

class SiglipTower final : public VisionTower {
  absl::Status LoadEnds(const TowerSource& source) override {
    const std::string tower = "model.vision_tower.", projector = "model.multi_modal_projector.";
    const int width = shape().hidden_size, patch = shape().patch_size;
    const std::string embedding = tower + "embeddings.patch_embedding.";
    ASSIGN_OR_RETURN(patch_weight_, source.Get(embedding + "weight", {width, 3, patch, patch}));
    ASSIGN_OR_RETURN(patch_bias_, source.Get(embedding + "bias", {width}));
    ASSIGN_OR_RETURN(positions_, source.Get(tower + "embeddings.position_embedding.weight",
                                            {shape().num_position_embeddings, width}));
    ASSIGN_OR_RETURN(projection_, source.Get(projector + "mm_input_projection_weight",
                                             {width, shape().output_size}));
    RETURN_IF_ERROR(
        last_norm_.Load(source, tower + "post_layernorm", width, TowerNorm::kLayerNorm));
    return token_norm_.Load(source, projector + "mm_soft_emb_norm", width, TowerNorm::kRmsNorm,
                            /*offset=*/1);
  }

  at::Tensor Embed(const at::Tensor& patches, int64_t rows, int64_t columns,
                   TowerPass&) const override {
    return at::linear(patches.flatten(1), patch_weight_.flatten(1), patch_bias_)
        .add_(InTokenOrder(positions_.unflatten(0, {rows, columns})));
  }

  at::Tensor Merge(int, const at::Tensor& x, const TowerPass&) const override {
    const at::Tensor pooled = last_norm_(x).unflatten(0, {-1, shape().patches_per_token()}).mean(1);
    return token_norm_(pooled).mm(projection_);
  }

  at::Tensor patch_weight_, patch_bias_, positions_, projection_;
  TowerNorm last_norm_, token_norm_;
};

}  // namespace

std::unique_ptr<VisionTower> NewSiglipTower() { return std::make_unique<SiglipTower>(); }

}  // namespace cohort
