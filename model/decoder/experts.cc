#include "model/decoder/experts.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

#include "runtime/base/status.h"

namespace cohort {

absl::StatusOr<RoutedExperts> RoutedExperts::Load(const Part::Source& source, at::Tensor router,
                                                  at::Tensor scales) {
  const ModelConfig& config = source.config;
  RoutedExperts result;
  result.layer_ = source.layer;
  result.config_ = config.mixture;
  if (config.gelu) result.activation_ = kernels::Activation::kGeluTanh;
  result.ids_ = at::arange(config.mixture.experts, router.options().dtype(at::kLong));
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

void RoutedExperts::Route(const at::Tensor& seen, const PartPass& pass, Saved& saved) const {
  const DecoderInput& input = pass.input;
  saved.logits = kernels::ProjectFloat(seen, router_);
  saved.chosen = input.given_routing.defined()
                     ? pass.Select(input.given_routing.select(1, layer_)).to(at::kLong)
                     : std::get<1>(saved.logits.topk(config_.chosen, 1));
  if (input.routing.defined()) input.routing.select(1, layer_).copy_(saved.chosen);
  at::Tensor sorted;
  std::tie(sorted, saved.order) =
      saved.chosen.flatten().sort(/*stable=*/true, 0, /*descending=*/false);
  saved.places = saved.order.scatter(0, saved.order, at::arange(sorted.size(0), sorted.options()));
  saved.ends = at::searchsorted(sorted, ids_, /*out_int32=*/true, /*right=*/true);
}

at::Tensor RoutedExperts::Shares(const Saved& saved) const {
  return config_.renormalize ? saved.logits.gather(1, saved.chosen).softmax(1)
                             : saved.logits.softmax(1).gather(1, saved.chosen);
}

at::Tensor RoutedExperts::Scaled(const at::Tensor& shares, const Saved& saved) const {
  return scales_.defined() ? shares.mul(scales_.take(saved.chosen)) : shares;
}

at::Tensor RoutedExperts::Spread(const at::Tensor& x, const Saved& saved) const {
  return x.index_select(0, saved.order.floor_divide(config_.chosen));
}

at::Tensor RoutedExperts::Collect(const at::Tensor& x, const Saved& saved) const {
  return x.index_select(0, saved.places).unflatten(0, {-1, config_.chosen}).sum(1);
}

at::Tensor RoutedExperts::Forward(const at::Tensor& seen, const at::Tensor& x, const PartPass& pass,
                                  Saved& saved) const {
  Route(seen, pass, saved);
  const auto kind =
      pass.input.decode != nullptr ? kernels::ExpertPass::kDecode : kernels::ExpertPass::kForward;
  saved.gate_up = kernels::ExpertProduct(Spread(x, saved), gate_up_, saved.ends, kind);
  if (pass.until != PartPass::Until::kOutput) return {};
  const at::Tensor weights = Scaled(Shares(saved), saved).take(saved.order).unsqueeze(1);
  const at::Tensor gated = kernels::GatedActivation(saved.gate_up, activation_).mul_(weights);
  return Collect(kernels::ExpertProduct(gated, down_, saved.ends, kind), saved);
}

std::pair<at::Tensor, at::Tensor> RoutedExperts::Backward(const at::Tensor& grad,
                                                          const Saved& saved) const {
  constexpr auto kBackward = kernels::ExpertPass::kBackward;
  const at::Tensor shares = Shares(saved);
  at::Tensor flow = kernels::ExpertProduct(Spread(grad, saved), down_, saved.ends, kBackward);
  const at::Tensor grad_weights = kernels::GatedActivation(saved.gate_up, activation_)
                                      .mul_(flow)
                                      .sum(1, /*keepdim=*/false, at::kFloat);
  flow.mul_(Scaled(shares, saved).take(saved.order).unsqueeze(1));
  flow = kernels::GatedActivationBackward(flow, saved.gate_up, activation_);
  flow = Collect(kernels::ExpertProduct(flow, gate_up_, saved.ends, kBackward), saved);

  // Renormalised shares are a softmax over the chosen experts alone.
  const at::Tensor along =
      Scaled(grad_weights.take(saved.places).view(shares.sizes()), saved).mul(shares);
  const at::Tensor total = along.sum(1, /*keepdim=*/true);
  const at::Tensor grad_logits =
      config_.renormalize
          ? saved.logits.new_zeros(saved.logits.sizes())
                .scatter_add_(1, saved.chosen, along.addcmul(shares, total, -1))
          : saved.logits.softmax(1).mul_(total.neg()).scatter_add_(1, saved.chosen, along);
  return {kernels::Matmul(grad_logits.to(grad.scalar_type()), router_), flow};
}

}  // namespace cohort
