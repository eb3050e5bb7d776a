#include "model/decoder/base_matrix.h"

#include <ATen/ops/empty.h>

#include "kernels/choices.h"
#include "kernels/margins.h"
#include "runtime/base/status.h"

namespace cohort {

absl::StatusOr<BaseMatrix> BaseMatrix::Load(const ModelConfig& config, int index,
                                            const LinearSite& site, const AdapterRoom& room,
                                            WeightSource& weights) {
  const auto name_of = [&](const LinearSite::Module& module) {
    return config.tensor_prefix + site.parent + module.name + ".weight";
  };
  BaseMatrix matrix;
  if (config.quantization) {
    COHORT_CHECK(room.Width(index) == 0);
    for (const LinearSite::Module& module : site.modules) {
      ASSIGN_OR_RETURN(const Matrix loaded, LoadMatrix(weights, name_of(module), module.cut,
                                                       config.quantization->on_load));
      matrix.modules_.push_back(kernels::Pack(loaded));
    }
    return matrix;
  }
  const at::Tensor whole = at::empty(
      {site.outputs() + room.Below(index), room.Before(index) + site.inputs + room.After(index)},
      weights.options());
  const at::Tensor values =
      whole.narrow(0, 0, site.outputs()).narrow(1, room.Before(index), site.inputs);
  int64_t first_row = 0;
  for (const LinearSite::Module& module : site.modules) {
    ASSIGN_OR_RETURN(const at::Tensor part, weights.GetPart(name_of(module), module.cut));
    values.narrow(0, first_row, module.outputs).copy_(part);
    first_row += module.outputs;
  }
  if (room.widths.empty()) return BaseMatrix(kernels::Pack(values));
  matrix.modules_ = {values};
  matrix.with_room_ = whole;
  return matrix;
}

bool BaseMatrix::is_plain() const {
  return modules_.size() == 1 && !std::get_if<kernels::QuantizedMatrix>(&modules_[0]);
}

bool BaseMatrix::Dequantizes(const at::Tensor& x, bool backward) const {
  return !is_plain() && !x.is_cpu() &&
         (backward || x.size(0) > kernels::GetChoices().quantized_rows);
}

void BaseMatrix::Product(const at::Tensor& x, const at::Tensor& out,
                         kernels::ProductOptions options) const {
  if (Dequantizes(x, options.backward)) return kernels::Product(x, Values(x), out, options);
  if (is_plain() || (x.is_cpu() && modules_.size() == 1))
    return kernels::Product(x, modules_[0], out, options);
  if (x.is_cpu()) return CpuProduct(x, out, options);
  if (options.low_rank.defined()) {
    kernels::Product(options.low_rank, options.factor, out, {.adds = options.adds});
  } else if (!options.adds) {
    out.zero_();
  }
  int64_t first = 0;
  for (const Matrix& module : modules_) {
    const at::Tensor part = out.narrow(1, first, kernels::RowsOf(module));
    first += part.size(1);
    const auto* const codes = std::get_if<kernels::QuantizedMatrix>(&module);
    codes ? kernels::AddQuantizedProduct(x, *codes, part)
          : kernels::Product(x, module, part, {.adds = true});
  }
  if (options.bias.defined()) out.add_(options.bias);
}

// A CPU multiplies any number of rows straight from the codes, one module at a time.
void BaseMatrix::CpuProduct(const at::Tensor& x, const at::Tensor& out,
                            const kernels::ProductOptions& options) const {
  // Backward, the modules' terms add up before they are rounded.
  const at::Tensor sum =
      options.backward && out.scalar_type() != at::kFloat
          ? (options.adds ? out.to(at::kFloat) : out.new_empty(out.sizes(), at::kFloat))
          : out;
  if (options.backward && options.low_rank.defined())
    kernels::Product(options.low_rank, options.factor, sum,
                     {.backward = true, .adds = options.adds});
  int64_t first = 0;
  for (const Matrix& module : modules_) {
    const auto own = [&](const at::Tensor& all, int dim) {
      return all.defined() ? all.narrow(dim, first, kernels::RowsOf(module)) : all;
    };
    if (options.backward) {
      const bool adds = options.adds || options.low_rank.defined() || first > 0;
      kernels::Product(own(x, 1), module, sum, {.backward = true, .adds = adds});
    } else {
      kernels::Product(x, module, own(out, 1),
                       {.adds = options.adds,
                        .low_rank = options.low_rank,
                        .factor = own(options.factor, 0),
                        .bias = own(options.bias, 0)});
    }
    first += kernels::RowsOf(module);
  }
  if (!sum.is_same(out)) out.copy_(sum);
}

BaseMatrix BaseMatrix::ForSeveral(const at::Tensor& like) const {
  return like.is_cpu() ? *this : BaseMatrix(Values(like));
}

int64_t BaseMatrix::rows() const {
  int64_t rows = 0;
  for (const Matrix& module : modules_) rows += kernels::RowsOf(module);
  return rows;
}

at::Tensor BaseMatrix::Values(const at::Tensor& like) const {
  if (modules_.size() == 1) return kernels::ValuesOf(modules_[0], like.scalar_type());
  at::Tensor values = like.new_empty({rows(), columns()});
  WriteValues(values);
  return values;
}

at::Tensor BaseMatrix::Beside(const at::Tensor& factor, bool backward) const {
  const int side = backward ? 0 : 1, ranks = kernels::Size(factor, side);
  at::Tensor both = backward ? factor.new_empty({rows() + ranks, columns()})
                             : kernels::EmptyRows(factor, rows(), columns() + ranks,
                                                  {.after = AdapterRoom::Aligned(ranks) - ranks});
  WriteValues(both.slice(side, 0, -ranks));
  both.slice(side, -ranks).copy_(factor);
  return both;
}

void BaseMatrix::WriteValues(const at::Tensor& values) const {
  int64_t first_row = 0;
  for (const Matrix& module : modules_) {
    const at::Tensor part = values.narrow(0, first_row, kernels::RowsOf(module));
    first_row += part.size(0);
    if (const auto* const codes = std::get_if<kernels::QuantizedMatrix>(&module)) {
      kernels::Dequantize(*codes, part);
    } else {
      part.copy_(kernels::ValuesOf(module, values.scalar_type()));
    }
  }
}

}  // namespace cohort
