#include "model/decoder/adapter_weights.h"

#include <ATen/ops/mul.h>
#include <ATen/ops/zeros.h>

namespace cohort {
namespace {

AdapterWeights::Factors FactorsInSlot(const AdapterSlot& slot, int index, const LinearSite& site,
                                      int ranks) {
  const at::Tensor& matrix = slot.matrices[index];
  const int room = slot.room.Width(index);
  const int first = slot.room.Before(index);
  TORCH_CHECK(ranks <= room, "the room is for a smaller adapter");
  // On the left all the room is used, so that the product starts at an aligned column.
  const int used = slot.before ? room : AdapterRoom::Used(ranks);
  const at::Tensor rows = matrix.narrow(0, 0, site.outputs());
  const at::Tensor columns = matrix.narrow(1, first, site.inputs);
  const at::Tensor b = rows.narrow(1, slot.before ? 0 : first + site.inputs, used);
  const at::Tensor a = slot.backward ? columns.narrow(0, site.outputs(), used)
                                     : matrix.new_empty({used, site.inputs});
  if (!slot.follows) {
    a.zero_();
    b.zero_();
  }
  AdapterWeights::Factors factors{
      .a = a.narrow(0, 0, ranks),
      .b = b.narrow(1, 0, ranks),
      .forward = {.margins = {slot.before ? room : 0, slot.before ? 0 : room},
                  .down = a.t(),
                  .matrix = rows.narrow(1, slot.before ? 0 : first, site.inputs + used).t()}};
  if (slot.backward) {
    factors.backward = {.margins = {.after = room},
                        .down = b,
                        .matrix = columns.narrow(0, 0, site.outputs() + used)};
  }
  return factors;
}

AdapterWeights::Factors FactorsApart(const LinearSite& site, int ranks, bool folds,
                                     at::TensorOptions options) {
  const int used = folds ? AdapterRoom::Used(ranks) : ranks;
  const at::Tensor a = at::zeros({used, site.inputs}, options);
  const at::Tensor b = at::zeros({site.outputs(), used}, options);
  if (!folds) return {a, b};
  const kernels::Margins margins = {.after = AdapterRoom::Aligned(ranks)};
  return {
      a.narrow(0, 0, ranks), b.narrow(1, 0, ranks), {margins, a.t(), {}, b}, {margins, b, {}, a}};
}

}  // namespace

AdapterWeights::AdapterWeights(const ModelConfig& model, const LoraConfig& lora,
                               at::TensorOptions options, AdapterSlot slot)
    : layout_(model, lora), lease_(std::move(slot.lease)) {
  const std::vector<LinearSite> sites = AdaptableSites(model);
  for (int index = 0; index < std::ssize(sites); ++index) {
    const LinearSite& site = sites[index];
    const int ranks = lora.Ranks(site);
    Factors& factors = factors_.emplace_back();
    if (ranks == 0) continue;
    const bool in_slot = index < std::ssize(slot.matrices);
    const bool dequantizes = model.quantization && options.device().is_cuda() && site.group.empty();
    factors = in_slot ? FactorsInSlot(slot, index, site, ranks)
                      : FactorsApart(site, ranks, dequantizes, options);
    if (in_slot && slot.follows) continue;
    own_sites_.push_back(index);
  }
}

void AdapterWeights::Load(const at::Tensor& flat) {
  if (own_sites_.empty()) return;
  const at::Tensor source = flat.to(factors_[own_sites_.front()].a.device());
  const at::Tensor scale = at::zeros({}, at::kFloat).fill_(layout_.config().Scale());
  const int64_t rank = layout_.config().rank;
  for (const int site : own_sites_) {
    const auto modules = layout_.modules(site);
    factors_[site].a.copy_(layout_.OwnA(source, modules));
    for (int64_t i = 0; i < std::ssize(modules); ++i) {
      layout_.ForOwnB(source, modules[i], [&](const at::Tensor& b, int64_t first) {
        at::Tensor block = factors_[site].b.narrow(0, first, b.size(0)).narrow(1, i * rank, rank);
        at::mul_out(block, b, scale);
      });
    }
  }
}

}  // namespace cohort
