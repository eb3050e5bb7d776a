#include "model/decoder/adapter_weights.h"

#include <ATen/ops/mul.h>
#include <ATen/ops/zeros.h>

#include "runtime/base/tuning.h"

namespace cohort {
namespace {

// Tensor cores take the inner dimension in steps of this. Zeros fill the last step.
constexpr int kInnerStep = 16;

AdapterWeights::Factors FactorsInSlot(const AdapterSlot& slot, const at::Tensor& matrix,
                                      Projection projection, const ProjectionShape& shape) {
  const int room = slot.room.width[projection];
  const int first = slot.room.Before(projection);
  // On the left all the room is used, so that the product starts at an aligned column.
  const int used = slot.before ? room : (shape.ranks + kInnerStep - 1) / kInnerStep * kInnerStep;
  const at::Tensor rows = matrix.narrow(0, 0, shape.outputs);
  const at::Tensor columns = matrix.narrow(1, first, shape.inputs);
  const at::Tensor b = rows.narrow(1, slot.before ? 0 : first + shape.inputs, used);
  const at::Tensor a = slot.backward ? columns.narrow(0, shape.outputs, used)
                                     : matrix.new_empty({used, shape.inputs});
  if (!slot.follows) {
    a.zero_();
    b.zero_();
  }
  AdapterWeights::Factors factors{
      .a = a.narrow(0, 0, shape.ranks),
      .b = b.narrow(1, 0, shape.ranks),
      .forward = {.margins = {slot.before ? room : 0, slot.before ? 0 : room},
                  .down = a.t(),
                  .matrix = rows.narrow(1, slot.before ? 0 : first, shape.inputs + used).t()}};
  factors.widens_backward =
      !slot.before && shape.outputs > 2 * shape.inputs && GetTuning().widen_lora_backward;
  if (slot.backward && !factors.widens_backward) {
    factors.backward = {.margins = {.after = room},
                        .down = b,
                        .matrix = columns.narrow(0, 0, shape.outputs + used)};
  }
  return factors;
}

}  // namespace

AdapterWeights::AdapterWeights(const ModelConfig& model, const LoraConfig& lora,
                               at::TensorOptions options, AdapterSlot slot)
    : layout_(model, lora), lease_(std::move(slot.lease)) {
  const auto shapes = ProjectionShapes(model, lora);
  for (int index = 0; index < std::ssize(model.layers) * kProjections; ++index) {
    const auto projection = static_cast<Projection>(index % kProjections);
    const ProjectionShape& shape = shapes[projection];
    Factors& factors = factors_.emplace_back();
    if (shape.ranks == 0) continue;
    if (!slot.matrices.empty()) {
      TORCH_CHECK(shape.ranks <= slot.room.width[projection], "the room is for a smaller adapter");
      factors = FactorsInSlot(slot, slot.matrices[index], projection, shape);
    } else {
      factors.a = at::zeros({shape.ranks, shape.inputs}, options);
      factors.b = at::zeros({shape.outputs, shape.ranks}, options);
    }
    if (slot.follows) continue;
    const auto modules = layout_.modules(index / kProjections, projection);
    for (int64_t i = 0; i < std::ssize(modules); ++i) {
      blocks_.push_back(factors.b.narrow(0, modules[i].first_output, modules[i].outputs)
                            .narrow(1, i * lora.rank, lora.rank));
    }
  }
}

void AdapterWeights::Load(const at::Tensor& flat) {
  if (blocks_.empty()) return;
  const at::Tensor source = flat.to(blocks_.front().device());
  for (int index = 0; index < std::ssize(factors_); ++index) {
    const auto modules =
        layout_.modules(index / kProjections, static_cast<Projection>(index % kProjections));
    if (!modules.empty()) factors_[index].a.copy_(layout_.StackedA(source, modules));
  }
  const at::Tensor scale = at::zeros({}, at::kFloat).fill_(layout_.config().Scale());
  for (size_t i = 0; i < blocks_.size(); ++i) {
    at::mul_out(blocks_[i], layout_.B(source, layout_.modules()[i]), scale);
  }
}

}  // namespace cohort
