#include "model/decoder/base_matrix.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>

#include "kernels/choices.h"
#include "runtime/base/status.h"

namespace cohort {

absl::StatusOr<BaseMatrix> BaseMatrix::Load(const ModelConfig& config, int index,
                                            const LinearSite& site, const AdapterRoom& room,
                                            WeightSource& weights) {
  const auto name_of = [&](const LinearSite::Module& module) {
    return config.tensor_prefix + site.parent + module.name + ".weight";
  };
  if (config.quantization) {
    COHORT_CHECK(room.Width(index) == 0);
    BaseMatrix matrix(at::empty({0, site.inputs}, weights.options()));
    for (const LinearSite::Module& module : site.modules) {
      ASSIGN_OR_RETURN(Matrix loaded, LoadMatrix(weights, name_of(module), module.cut,
                                                 config.quantization->on_load));
      matrix.modules_.emplace_back(module.outputs, std::move(loaded));
    }
    return matrix;
  }
  const at::Tensor whole = at::empty(
      {site.outputs() + room.Below(index), room.Before(index) + site.inputs + room.After(index)},
      weights.options());
  BaseMatrix matrix(whole.narrow(0, 0, site.outputs()).narrow(1, room.Before(index), site.inputs));
  matrix.with_room_ = whole;
  int64_t first_row = 0;
  for (const LinearSite::Module& module : site.modules) {
    ASSIGN_OR_RETURN(const at::Tensor part, weights.GetPart(name_of(module), module.cut));
    matrix.values_.narrow(0, first_row, module.outputs).copy_(part);
    first_row += module.outputs;
  }
  return matrix;
}

at::Tensor BaseMatrix::Product(const at::Tensor& x, at::Tensor sum, const at::Tensor& bias) const {
  const bool adds = sum.defined();
  // A tower that trains has autograd, which takes no tensor to write into.
  if (!adds && x.requires_grad()) return at::linear(x, Values(), bias);
  if (!adds) sum = x.new_empty({x.size(0), rows()});
  ProductInto(sum, adds, x, bias);
  return sum;
}

void BaseMatrix::ProductInto(at::Tensor sum, bool adds, const at::Tensor& x,
                             const at::Tensor& bias) const {
  if (modules_.empty() || x.size(0) > kernels::GetChoices().quantized_rows) {
    if (!adds && bias.defined()) {
      at::addmm_out(sum, bias, x, Values().t());
      return;
    }
    sum.addmm_(x, Values().t(), /*beta=*/adds ? 1 : 0);
  } else {
    if (!adds) sum.zero_();
    int64_t first = 0;
    for (const auto& [outputs, module] : modules_) {
      const at::Tensor part = sum.narrow(1, std::exchange(first, first + outputs), outputs);
      if (const auto* const plain = std::get_if<at::Tensor>(&module)) {
        part.addmm_(x, plain->t());
      } else {
        kernels::AddQuantizedProduct(x, std::get<kernels::QuantizedMatrix>(module), part);
      }
    }
  }
  if (bias.defined()) sum.add_(bias);
}

int64_t BaseMatrix::rows() const {
  int64_t rows = values_.size(0);
  for (const auto& [outputs, module] : modules_) rows += outputs;
  return rows;
}

at::Tensor BaseMatrix::Values() const {
  if (modules_.empty()) return values_;
  at::Tensor values = values_.new_empty({rows(), values_.size(1)});
  int64_t first_row = 0;
  for (const auto& [outputs, module] : modules_) {
    const at::Tensor part = values.narrow(0, first_row, outputs);
    first_row += outputs;
    if (const auto* const plain = std::get_if<at::Tensor>(&module)) {
      part.copy_(*plain);
    } else {
      kernels::Dequantize(std::get<kernels::QuantizedMatrix>(module), part);
    }
  }
  return values;
}

}  // namespace cohort
