// Gemma 4's embedding for one layer, which the residual stream gates.

#include <ATen/ops/cat.h>

#include <cmath>
#include <numbers>

#include "model/decoder/part.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

class LayerInput : public Part {
 public:
  // The layer's own columns of the table, and its rows of the projection.
  LayerInput(const Source& source, at::Tensor table, at::Tensor projection, kernels::Norm norm)
      : Part(source),
        table_(std::move(table)),
        projection_(std::move(projection)),
        norm_(std::move(norm)),
        shards_(source.config.shard.count) {}

  // It is not split, so each shard takes an equal share of the gradient.
  bool gives_whole() const override { return true; }

  at::Tensor Forward(const at::Tensor& x, const PartPass& pass, std::any& kept) const override {
    Saved& saved = kept.emplace<Saved>();
    const at::Tensor projected = kernels::Project(pass.Select(pass.state.embeddings), projection_)
                                     .div_(std::sqrt(projection_.size(1)));
    const at::Tensor own = table_.index_select(0, pass.Select(pass.input.tokens))
                               .mul_(std::sqrt(table_.size(1)))
                               .add_(kernels::AddRmsNorm(projected, {}, norm_).normed)
                               .div_(std::numbers::sqrt2);
    saved.gate_and_own = at::cat({first().Forward(x, pass.lora, saved.first), own}, 1);
    const at::Tensor gated =
        kernels::GatedActivation(saved.gate_and_own, kActivation, last().InputMargins(pass.lora));
    return last().Forward(gated, pass.lora, saved.last);
  }

  at::Tensor Backward(const at::Tensor& grad, const PartPass& pass, const std::any& kept,
                      const at::Tensor& gradient, bool result) const override {
    const auto& saved = std::any_cast<const Saved&>(kept);
    at::Tensor flow = shards_ > 1 ? grad.div(shards_) : grad;
    flow = last().Backward(flow, pass.lora, saved.last, gradient).contiguous();
    flow = kernels::GatedActivationBackward(flow, saved.gate_and_own, kActivation);
    return first().Backward(flow.narrow(1, 0, table_.size(1)).contiguous(), pass.lora, saved.first,
                            gradient, result);
  }

 private:
  static constexpr auto kActivation = kernels::Activation::kGeluTanh;

  struct Saved {
    Linear::Saved first, last;
    at::Tensor gate_and_own;
  };

  const at::Tensor table_, projection_;
  const kernels::Norm norm_;
  const int shards_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<const Part>> LoadLayerInput(const Part::Source& source) {
  const ModelConfig& config = source.config;
  const int64_t width = config.layer_input_size, all = width * std::ssize(config.layers);
  ASSIGN_OR_RETURN(const at::Tensor table,
                   source.LoadShared("embed_tokens_per_layer.weight", {config.vocab_size, all}));
  ASSIGN_OR_RETURN(
      const at::Tensor projection,
      source.LoadShared("per_layer_model_projection.weight", {all, config.hidden_size}));
  ASSIGN_OR_RETURN(const at::Tensor norm,
                   source.LoadShared("per_layer_projection_norm.weight", {width}));
  return std::make_unique<LayerInput>(source, table.narrow(1, source.layer * width, width),
                                      projection.narrow(0, source.layer * width, width),
                                      kernels::Norm{norm, config.norm_epsilon});
}

}  // namespace cohort
