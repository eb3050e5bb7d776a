#include "model/decoder/experts.h"

#include "runtime/base/status.h"

namespace cohort {

absl::StatusOr<RoutedExperts> RoutedExperts::Load(const Part::Source& source, at::Tensor router,
                                                  at::Tensor scales) {
  const ModelConfig& config = source.config;
  RoutedExperts result;
  result.layer_ = source.layer;
  result.config_ = config.mixture;
  if (config.gelu) result.activation_ = kernels::Activation::kGeluTanh;
  result.router_ = std::move(router);
  result.scales_ = std::move(scales);
  const auto load = [&](const LinearSite& site, const char* joined) {
    return LoadExperts(source.weights, config.tensor_prefix, site, joined, config.mixture.experts,
                       config.quantization && config.quantization->on_load);
  };
  ASSIGN_OR_RETURN(result.gate_up_, load(source.shape.expert[0], "gate_up_proj"));
  ASSIGN_OR_RETURN(result.down_, load(source.shape.expert[1], "down_proj"));
  for (kernels::Experts* const experts : {&result.gate_up_, &result.down_})
    *experts = kernels::Pack(*experts);
  return result;
}

at::Tensor RoutedExperts::Scaled(const at::Tensor& values, const kernels::Routing& routing) const {
  return scales_.defined() ? values.mul(scales_.take(routing.chosen)) : values;
}

at::Tensor RoutedExperts::Forward(const at::Tensor& seen, const at::Tensor& x, const PartPass& pass,
                                  Saved& saved) const {
  const DecoderInput& input = pass.input;
  saved.logits = kernels::ProjectFloat(seen, router_);
  kernels::RouteOptions options = {config_.chosen, config_.renormalize};
  if (input.given_routing.defined())
    options.given = pass.Select(input.given_routing.select(1, layer_));
  if (input.routing.defined()) options.record = input.routing.select(1, layer_);
  const kernels::Routing& routing = saved.routing = kernels::Route(saved.logits, options);

  const auto kind =
      input.decode != nullptr ? kernels::ExpertPass::kDecode : kernels::ExpertPass::kForward;
  saved.gate_up = kernels::ExpertProduct(x, gate_up_, routing.ends, kind, routing.tokens);
  if (pass.until != PartPass::Until::kOutput) return {};
  const at::Tensor gated = kernels::GatedActivation(saved.gate_up, activation_);
  return kernels::CollectPairs(kernels::ExpertProduct(gated, down_, routing.ends, kind),
                               routing.places, Scaled(routing.shares, routing));
}

std::pair<at::Tensor, at::Tensor> RoutedExperts::Backward(const at::Tensor& grad,
                                                          const Saved& saved) const {
  constexpr auto kBackward = kernels::ExpertPass::kBackward;
  const kernels::Routing& routing = saved.routing;
  const at::Tensor weights = Scaled(routing.shares, routing);
  // All that follows is linear in a pair's gradient, so its weight can wait until the end.
  at::Tensor flow = kernels::ExpertProduct(grad, down_, routing.ends, kBackward, routing.tokens);
  const at::Tensor grad_logits = kernels::RouteBackward(
      {saved.gate_up, activation_, flow}, saved.logits, routing, weights, config_.renormalize);
  flow = kernels::GatedActivationBackward(flow, saved.gate_up, activation_);
  flow = kernels::CollectPairs(kernels::ExpertProduct(flow, gate_up_, routing.ends, kBackward),
                               routing.places, weights);
  return {kernels::Matmul(grad_logits, router_), flow};
}

}  // namespace cohort
