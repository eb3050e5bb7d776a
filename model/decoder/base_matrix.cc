#include "model/decoder/base_matrix.h"

#include <ATen/ops/empty.h>

#include "model/weights/quantized.h"
#include "runtime/base/status.h"

namespace cohort {

absl::StatusOr<BaseMatrix::Module> BaseMatrix::LoadModule(const std::string& name,
                                                          at::IntArrayRef shape, bool quantize,
                                                          WeightSource& weights) {
  const at::Device device = weights.options().device();
  if (IsQuantized(weights, name)) {
    ASSIGN_OR_RETURN(const kernels::QuantizedMatrix matrix, ReadQuantized(weights, name, shape));
    return matrix.To(device);
  }
  ASSIGN_OR_RETURN(const at::Tensor plain, weights.GetPlain(name, shape));
  if (!quantize) return plain.to(weights.options());
  if (shape[1] % 2 != 0)
    return InputError("load_in_4bit needs an even width, unlike that of ", name);
  return QuantizeNf4(plain, device);
}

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
      ASSIGN_OR_RETURN(Module loaded, LoadModule(name_of(module), {module.outputs, site.inputs},
                                                 config.quantization->on_load, weights));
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
    ASSIGN_OR_RETURN(const at::Tensor part,
                     weights.Get(name_of(module), {module.outputs, site.inputs}));
    matrix.values_.narrow(0, first_row, module.outputs).copy_(part);
    first_row += module.outputs;
  }
  return matrix;
}

at::Tensor BaseMatrix::Values() const {
  if (modules_.empty()) return values_;
  int64_t rows = 0;
  for (const auto& [outputs, module] : modules_) rows += outputs;
  at::Tensor values = values_.new_empty({rows, values_.size(1)});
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
