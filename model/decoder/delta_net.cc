// Gated DeltaNet, as a layer's mixer.

#include "model/decoder/part.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

class DeltaNet : public Part {
 public:
  DeltaNet(const Source& source, kernels::DeltaNetWeights weights)
      : Part(source), layer_(source.layer), weights_(std::move(weights)) {}

  at::Tensor Forward(const at::Tensor& x, const PartPass& pass, std::any& kept) const override {
    Saved& saved = kept.emplace<Saved>();
    const DecoderInput& input = pass.input;
    const kernels::DeltaStates* const states =
        input.cache.empty() ? nullptr : &input.cache[layer_].states;
    const kernels::Margins margins = last().InputMargins(pass.lora);
    saved.joined = first().Forward(x, pass.lora, saved.first);
    const at::Tensor out =
        input.decode != nullptr
            ? kernels::DeltaNetStep(saved.joined, weights_, *states, input.state_sources,
                                    input.state_targets, margins)
            : kernels::DeltaNet(saved.joined, weights_, *input.runs, states,
                                states == nullptr ? &saved.tape : nullptr, margins);
    if (pass.until == PartPass::Until::kCache) return {};
    return last().Forward(pass.Narrow(out), pass.output_lora, saved.last);
  }

  at::Tensor Backward(const at::Tensor& grad, const PartPass& pass, const std::any& kept,
                      const at::Tensor& gradient, bool result) const override {
    const auto& saved = std::any_cast<const Saved&>(kept);
    at::Tensor flow = pass.Widen(last().Backward(grad, pass.output_lora, saved.last, gradient));
    flow = kernels::DeltaNetBackward(flow, saved.joined, weights_, *pass.input.runs, saved.tape,
                                     first().GradientMargins(pass.lora));
    return first().Backward(flow, pass.lora, saved.first, gradient, result);
  }

 private:
  struct Saved {
    Linear::Saved first, last;
    at::Tensor joined;
    kernels::DeltaTape tape;
  };

  const int layer_;
  const kernels::DeltaNetWeights weights_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<const Part>> LoadDeltaNet(const Part::Source& source) {
  const DeltaNetConfig& sizes = source.config.delta_net;
  kernels::DeltaNetWeights weights = {sizes.key_heads, sizes.value_heads, sizes.key_dim,
                                      sizes.value_dim, source.config.norm_epsilon};
  const auto load = [&](const std::string& name, at::IntArrayRef shape, const Cut& cut,
                        at::Tensor& values) -> absl::Status {
    ASSIGN_OR_RETURN(values, source.weights.GetPlain(source.Name("linear_attn." + name), shape));
    values = CutRows(values, cut).to(source.weights.options().dtype(at::kFloat));
    return absl::OkStatus();
  };
  const Cut& channels = source.shape.sites[0].modules.front().cut;
  const Cut& heads = source.shape.sites[0].modules.back().cut;
  RETURN_IF_ERROR(load("conv1d.weight", {channels.whole_rows, 1, sizes.history + 1}, channels,
                       weights.convolution));
  RETURN_IF_ERROR(load("A_log", {heads.whole_rows}, heads, weights.rate));
  RETURN_IF_ERROR(load("dt_bias", {heads.whole_rows}, heads, weights.bias));
  RETURN_IF_ERROR(
      load("norm.weight", {sizes.value_dim}, Cut::All(sizes.value_dim, 1), weights.norm));
  weights.convolution = weights.convolution.squeeze(1).t().contiguous();
  weights.rate.exp_();
  return std::make_unique<DeltaNet>(source, std::move(weights));
}

}  // namespace cohort
