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

// Writes x @ down into the margins of x, and returns both together. Undefined without margins.
at::Tensor Extend(const at::Tensor& x, const AdapterWeights::Folded& folded, at::Tensor& low_rank) {
  const at::Tensor whole = kernels::IncludingMargins(x, folded.margins);
  if (!whole.defined()) return {};
  low_rank = whole.narrow(1, folded.margins.before > 0 ? 0 : x.size(1), folded.down.size(1));
  kernels::Product(x, folded.down, low_rank, {.backward = true});
  return whole.narrow(1, 0, folded.matrix.size(0));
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

at::Tensor Linear::InputGradient(const at::Tensor& grad, at::Tensor out,
                                 kernels::ProductOptions options) const {
  options.backward = true;
  options.adds = out.defined();
  if (!out.defined()) out = kernels::Empty(grad, {grad.size(0), weight_.columns()});
  weight_.Product(grad, out, options);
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
  } else if (const at::Tensor both = Extend(x, factors.forward, saved.low_rank); both.defined()) {
    return result ? Product(BaseMatrix(factors.forward.matrix.t()), both, kept) : at::Tensor();
  } else {
    saved.low_rank = kernels::Project(x, factors.a);
  }
  return result ? Product(weight_, x, kept, saved.low_rank, factors.b) : at::Tensor();
}

at::Tensor Linear::Backward(const at::Tensor& grad, const LoraPass& lora, const Saved& saved,
                            const at::Tensor& gradient, bool result) const {
  const AdapterLayout& layout = lora.weights->layout();
  const auto modules = layout.modules(site_);
  if (modules.empty()) return result ? InputGradient(grad, {}, {}) : at::Tensor();
  const AdapterWeights::Factors& factors = lora.weights->factors(site_);
  const int64_t rank = layout.config().rank;
  for (int64_t i = 0; i < std::ssize(modules); ++i) {
    layout.ForOwnB(gradient, modules[i], [&](const at::Tensor& b, int64_t first) {
      kernels::AddMatmulFloat(b, grad.narrow(1, first, b.size(0)).t(),
                              saved.low_rank.narrow(1, i * rank, rank), layout.config().Scale());
    });
  }

  at::Tensor grad_low_rank;
  const at::Tensor both = Extend(grad, factors.backward, grad_low_rank);
  grad_low_rank = both.defined() ? grad_low_rank.narrow(1, 0, factors.a.size(0))
                                 : kernels::Matmul(grad, factors.b);
  if (!lora.dropout_keys.defined()) {
    kernels::AddMatmulFloat(layout.OwnA(gradient, modules), grad_low_rank.t(), saved.input);
    if (!result) return {};
    return both.defined()
               ? kernels::Matmul(both, factors.backward.matrix)
               : InputGradient(grad, {}, {.low_rank = grad_low_rank, .factor = factors.a});
  }
  at::Tensor grad_input;
  for (int64_t i = 0; i < std::ssize(modules); ++i) {
    const at::Tensor part = grad_low_rank.narrow(1, i * rank, rank);
    kernels::AddMatmulFloat(layout.OwnA(gradient, modules.subspan(i, 1)), part.t(),
                            Drop(saved.input, lora, modules[i]));
    if (!result) continue;
    const at::Tensor through =
        Drop(kernels::Matmul(part, factors.a.narrow(0, i * rank, rank)), lora, modules[i]);
    grad_input = i == 0 ? through : grad_input.add_(through);
  }
  return result ? InputGradient(grad, grad_input, {}) : at::Tensor();
}

}  // namespace cohort
