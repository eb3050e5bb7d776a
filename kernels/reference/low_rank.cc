#include "kernels/ops.h"

namespace cohort::kernels {

at::Tensor Ops::GatedWithLowRank(const at::Tensor& gate_up, Activation activation,
                                 const at::Tensor& a, int /*ranks*/, Margins margins) const {
  at::Tensor gated = GatedActivation(gate_up, activation, margins);
  Product(gated, a, InMargins(gated, margins, a.size(0)), {});
  return gated;
}

void Ops::LowRankBackward(const at::Tensor& grad, const LowRankSite& site,
                          const at::Tensor& out) const {
  for (const auto& [first_output, first_rank, sum] : site.runs) {
    Product(grad.narrow(1, first_output, sum.size(0)).t(),
            site.low_rank.narrow(1, first_rank, sum.size(1)), sum,
            {.backward = true, .adds = true, .scale = site.scale});
  }
  Product(grad, site.b, out, {.backward = true});
}

at::Tensor Ops::GatedLowRankBackward(const at::Tensor& grad, const at::Tensor& gate_up,
                                     Activation activation, const LowRankSite& site,
                                     Margins margins) const {
  at::Tensor result = GatedActivationBackward(grad, gate_up, activation, margins);
  LowRankBackward(result, site, InMargins(result, margins, site.b.size(1)));
  return result;
}

}  // namespace cohort::kernels
