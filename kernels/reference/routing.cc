#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

#include "kernels/ops.h"

namespace cohort::kernels {

Routing Ops::Route(const at::Tensor& logits, const RouteOptions& options) const {
  const auto& [count, renormalize, given, record] = options;
  const at::Tensor chosen =
      given.defined() ? given.to(at::kLong).contiguous() : std::get<1>(logits.topk(count, 1));
  if (record.defined()) record.copy_(chosen);
  const auto [sorted, pairs] = chosen.flatten().sort(/*stable=*/true, 0, /*descending=*/false);
  const auto counting = [&](int64_t end) { return at::arange(end, chosen.options()); };
  return {.chosen = chosen,
          .shares = renormalize ? logits.gather(1, chosen).softmax(1)
                                : logits.softmax(1).gather(1, chosen),
          .places = pairs.scatter(0, pairs, counting(pairs.size(0))).view(chosen.sizes()),
          .tokens = pairs.floor_divide(count),
          .ends = at::searchsorted(sorted, counting(logits.size(1)), /*out_int32=*/true,
                                   /*right=*/true)};
}

at::Tensor Ops::RouteBackward(const PairInputs& pairs, const at::Tensor& logits,
                              const Routing& routing, const at::Tensor& weights,
                              bool renormalize) const {
  const at::Tensor grad_weights = GatedActivation(pairs.gate_up, pairs.activation)
                                      .mul_(pairs.grad_gated)
                                      .sum(1, /*keepdim=*/false, at::kFloat);
  const at::Tensor along = grad_weights.take(routing.places).mul_(weights);
  const at::Tensor total = along.sum(1, /*keepdim=*/true);
  const at::Tensor grad =
      renormalize ? logits.new_zeros(logits.sizes())
                        .scatter_add_(1, routing.chosen, along.addcmul(routing.shares, total, -1))
                  : logits.softmax(1).mul_(total.neg()).scatter_add_(1, routing.chosen, along);
  return grad.to(pairs.gate_up.scalar_type());
}

at::Tensor Ops::CollectPairs(const at::Tensor& x, const at::Tensor& places,
                             const at::Tensor& weights) const {
  at::Tensor sum = x.new_zeros({places.size(0), x.size(1)}, at::kFloat);
  for (int64_t i = 0; i < places.size(1); ++i)
    sum.addcmul_(x.index_select(0, places.select(1, i)), weights.narrow(1, i, 1));
  return sum.to(x.scalar_type());
}

}  // namespace cohort::kernels
