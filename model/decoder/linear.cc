#include "model/decoder/linear.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linear.h>

#include "kernels/layer_ops.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

using Module = AdapterLayout::Module;

at::Tensor Drop(const at::Tensor& x, const LoraPass& lora, const Module& module) {
  const auto probability = static_cast<float>(lora.weights->layout().config().dropout);
  // A column's mask is that of its place in the whole input.
  const int64_t first = module.cut.columns.begin;
  if (first == 0) return kernels::Dropout(x, lora.dropout_keys, module.id, probability);
  const at::Tensor placed = at::constant_pad_nd(x, {first, 0});
  return kernels::Dropout(placed, lora.dropout_keys, module.id, probability)
      .slice(1, first)
      .contiguous();
}

// x together with x @ down, which lies in its margins. Undefined if it has none.
at::Tensor WithLowRank(const at::Tensor& x, const AdapterWeights::Folded& folded) {
  const at::Tensor whole = kernels::IncludingMargins(x, folded.margins);
  return whole.defined() ? whole.narrow(1, 0, x.size(1) + folded.down.size(1)) : whole;
}

// With dropout each module has a mask of its own, so nothing can be folded.
bool Folds(const LoraPass& lora) { return lora.weights != nullptr && !lora.dropout_keys.defined(); }

}  // namespace

absl::StatusOr<Linear> Linear::Load(const ModelConfig& config, int index, const LinearSite& site,
                                    const AdapterRoom& room, WeightSource& weights) {
  ASSIGN_OR_RETURN(BaseMatrix matrix, BaseMatrix::Load(config, index, site, room, weights));
  if (!site.bias) return Linear(index, std::move(matrix));
  std::vector<at::Tensor> biases;
  for (const LinearSite::Module& module : site.modules) {
    const std::string name = config.tensor_prefix + site.parent + module.name + ".bias";
    ASSIGN_OR_RETURN(const at::Tensor bias, weights.Get(name, {module.cut.whole_rows}));
    biases.push_back(CutRows(bias, module.cut));
    // Where the shards' results add up, only the first has the bias.
    if (module.cut.columns.begin > 0) biases.back().zero_();
  }
  return Linear(index, std::move(matrix), at::cat(biases));
}

kernels::Margins Linear::InputMargins(const LoraPass& lora) const {
  if (!Folds(lora)) return {};
  return lora.weights->factors(site_).forward.margins;
}

kernels::Margins Linear::GradientMargins(const LoraPass& lora) const {
  if (!Folds(lora)) return {};
  return lora.weights->factors(site_).backward.margins;
}

at::Tensor Linear::Product(const BaseMatrix& weight, const at::Tensor& x, const KeptProducts* kept,
                           const at::Tensor& low_rank, const at::Tensor& b) const {
  // A tower that trains has autograd, which takes no tensor to write into.
  if (x.requires_grad()) {
    if (!low_rank.defined()) return at::linear(x, weight.Values(x), bias_);
    at::Tensor sum = low_rank.mm(b.t()).addmm_(x, weight.Values(x).t());
    return bias_.defined() ? sum.add_(bias_) : sum;
  }
  at::Tensor out = kernels::Empty(x, {x.size(0), weight.rows()});
  const bool keeps = kept != nullptr && kept->by_site[site_].defined();
  if (!keeps || !kept->known) {
    weight.Product(x, out, {.low_rank = low_rank, .factor = b, .bias = bias_});
    if (!keeps) return out;
    for (const auto& [row, slot, count] : kept->runs)
      kept->by_site[site_].narrow(0, slot, count).copy_(out.narrow(0, row, count));
    return out;
  }
  const BaseMatrix ready = weight.ForSeveral(x);
  int64_t next = 0;
  const auto compute_until = [&](int64_t end) {
    const auto part = [&](const at::Tensor& all) {
      return all.defined() ? all.slice(0, next, end) : all;
    };
    if (next == end) return;
    ready.Product(part(x), part(out), {.low_rank = part(low_rank), .factor = b, .bias = bias_});
  };
  for (const auto& [row, slot, count] : kept->runs) {
    compute_until(row);
    out.narrow(0, row, count).copy_(kept->by_site[site_].narrow(0, slot, count));
    next = row + count;
  }
  compute_until(x.size(0));
  return out;
}

at::Tensor Linear::Forward(const at::Tensor& x, const LoraPass& lora, Saved& saved,
                           bool result) const {
  if (lora.table != nullptr) {
    at::Tensor out =
        kernels::LowRankByRow(x, lora.table->site(site_), lora.row_adapters, weight_.rows());
    weight_.Product(x, out, {.adds = true, .bias = bias_});
    return out;
  }
  const KeptProducts* const kept = lora.kept.get();
  if (lora.weights == nullptr || !lora.weights->factors(site_).a.defined()) {
    return result ? Product(weight_, x, kept) : at::Tensor();
  }
  const AdapterWeights::Factors& factors = lora.weights->factors(site_);
  saved.input = x;
  if (lora.dropout_keys.defined()) {
    const auto modules = lora.weights->layout().modules(site_);
    std::vector<at::Tensor> parts = factors.a.chunk(std::ssize(modules));
    for (size_t i = 0; i < parts.size(); ++i)
      parts[i] = kernels::Project(Drop(x, lora, modules[i]), parts[i]);
    saved.low_rank = at::cat(parts, 1);
  } else if (WithLowRank(x, factors.forward).defined()) {
    saved.low_rank = kernels::InMargins(x, factors.forward.margins, factors.forward.down.size(1));
    kernels::Product(x, factors.forward.down, saved.low_rank, {.backward = true});
  } else {
    saved.low_rank = kernels::Project(x, factors.a);
  }
  return result ? Finish(lora, saved) : at::Tensor();
}

at::Tensor Linear::Forward(const Gate& gate, const LoraPass& lora, Saved& saved,
                           bool result) const {
  const kernels::Margins margins = InputMargins(lora);
  if (margins.total() == 0)
    return Forward(kernels::GatedActivation(gate.gate_up, gate.activation), lora, saved, result);
  const AdapterWeights::Factors& factors = lora.weights->factors(site_);
  const at::Tensor& down = factors.forward.down;
  saved.input = kernels::GatedWithLowRank(gate.gate_up, gate.activation, down.t(),
                                          kernels::Size(factors.a, 0), margins);
  saved.low_rank = kernels::InMargins(saved.input, margins, down.size(1));
  return result ? Finish(lora, saved) : at::Tensor();
}

at::Tensor Linear::Finish(const LoraPass& lora, const Saved& saved) const {
  const AdapterWeights::Factors& factors = lora.weights->factors(site_);
  const AdapterWeights::Folded& folded = factors.forward;
  const KeptProducts* const kept = lora.kept.get();
  const at::Tensor both = WithLowRank(saved.input, folded);
  if (!both.defined()) return Product(weight_, saved.input, kept, saved.low_rank, factors.b);
  if (folded.matrix.defined()) return Product(BaseMatrix(folded.matrix.t()), both, kept);
  if (weight_.Dequantizes(both, /*backward=*/false))
    return Product(BaseMatrix(weight_.Beside(folded.up, /*backward=*/false)), both, kept);
  return Product(weight_, saved.input, kept, saved.low_rank, folded.up);
}

kernels::LowRankSite Linear::SiteOf(const LoraPass& lora, const Saved& saved,
                                    const at::Tensor& gradient, bool folds) const {
  const AdapterLayout& layout = lora.weights->layout();
  const AdapterWeights::Factors& factors = lora.weights->factors(site_);
  kernels::LowRankSite site = {.low_rank = saved.low_rank,
                               .b = folds ? factors.backward.down : factors.b,
                               .scale = static_cast<float>(layout.config().Scale())};
  int first_rank = 0;
  for (const Module& module : layout.modules(site_)) {
    layout.ForOwnB(gradient, module, [&](const at::Tensor& sum, int64_t first) {
      site.runs.push_back({static_cast<int>(first), first_rank, sum});
    });
    first_rank += layout.config().rank;
  }
  return site;
}

at::Tensor Linear::Backward(const at::Tensor& grad, const LoraPass& lora, const Saved& saved,
                            const at::Tensor& gradient, bool result,
                            kernels::Margins margins) const {
  at::Tensor out;
  if (result) out = kernels::EmptyRows(grad, grad.size(0), weight_.columns(), margins);
  const AdapterWeights::Factors& factors = lora.weights->factors(site_);
  if (!factors.a.defined()) {
    if (result) weight_.Product(grad, out, {.backward = true});
    return out;
  }
  const bool folds = WithLowRank(grad, factors.backward).defined();
  const kernels::LowRankSite site = SiteOf(lora, saved, gradient, folds);
  const at::Tensor grad_low_rank =
      folds ? kernels::InMargins(grad, factors.backward.margins, site.b.size(1))
            : kernels::Empty(grad, {grad.size(0), site.b.size(1)});
  kernels::LowRankBackward(grad, site, grad_low_rank);
  lora.dropout_keys.defined() ? BackwardWithDropout(grad, grad_low_rank, lora, saved, gradient, out)
                              : FinishBackward(grad, grad_low_rank, lora, saved, gradient, out);
  return out;
}

at::Tensor Linear::Backward(const at::Tensor& grad, const Gate& gate, const LoraPass& lora,
                            const Saved& saved, const at::Tensor& gradient, bool result) const {
  const kernels::Margins margins = GradientMargins(lora);
  if (margins.total() == 0) {
    return Backward(kernels::GatedActivationBackward(grad, gate.gate_up, gate.activation), lora,
                    saved, gradient, result);
  }
  const kernels::LowRankSite site = SiteOf(lora, saved, gradient, /*folds=*/true);
  const at::Tensor flow =
      kernels::GatedLowRankBackward(grad, gate.gate_up, gate.activation, site, margins);
  at::Tensor out;
  if (result) out = kernels::Empty(grad, {grad.size(0), weight_.columns()});
  FinishBackward(flow, kernels::InMargins(flow, margins, site.b.size(1)), lora, saved, gradient,
                 out);
  return out;
}

void Linear::FinishBackward(const at::Tensor& grad, const at::Tensor& grad_low_rank,
                            const LoraPass& lora, const Saved& saved, const at::Tensor& gradient,
                            const at::Tensor& out) const {
  const AdapterLayout& layout = lora.weights->layout();
  const AdapterWeights::Factors& factors = lora.weights->factors(site_);
  const at::Tensor own = grad_low_rank.narrow(1, 0, factors.a.size(0));
  kernels::AddMatmulFloat(layout.OwnA(gradient, layout.modules(site_)), own.t(), saved.input);
  if (!out.defined()) return;
  const AdapterWeights::Folded& folded = factors.backward;
  const at::Tensor both = WithLowRank(grad, folded);
  if (both.defined() && folded.matrix.defined()) {
    kernels::Product(both, folded.matrix, out, {.backward = true});
  } else if (both.defined() && weight_.Dequantizes(both, /*backward=*/true)) {
    kernels::Product(both, weight_.Beside(folded.up, /*backward=*/true), out, {.backward = true});
  } else {
    weight_.Product(grad, out, {.backward = true, .low_rank = own, .factor = factors.a});
  }
}

void Linear::BackwardWithDropout(const at::Tensor& grad, const at::Tensor& grad_low_rank,
                                 const LoraPass& lora, const Saved& saved,
                                 const at::Tensor& gradient, const at::Tensor& out) const {
  const AdapterLayout& layout = lora.weights->layout();
  const auto modules = layout.modules(site_);
  const int64_t rank = layout.config().rank;
  for (int64_t i = 0; i < std::ssize(modules); ++i) {
    const at::Tensor part = grad_low_rank.narrow(1, i * rank, rank);
    kernels::AddMatmulFloat(layout.OwnA(gradient, modules.subspan(i, 1)), part.t(),
                            Drop(saved.input, lora, modules[i]));
    if (!out.defined()) continue;
    const at::Tensor a = lora.weights->factors(site_).a.narrow(0, i * rank, rank);
    const at::Tensor through = Drop(kernels::Matmul(part, a), lora, modules[i]);
    i == 0 ? out.copy_(through) : out.add_(through);
  }
  if (out.defined()) weight_.Product(grad, out, {.backward = true, .adds = true});
}

}  // namespace cohort
