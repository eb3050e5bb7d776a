#include "model/weights/matrices.h"

#include "model/config/quantization.h"
#include "model/weights/quantized.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

absl::StatusOr<Matrix> FromPlain(WeightSource& weights, const std::string& name,
                                 at::IntArrayRef shape, const Cut& cut, bool quantize) {
  if (quantize && cut.columns.size % 2 != 0)
    return InputError("load_in_4bit needs an even width, unlike that of ", name);
  // A block's scale comes from all its values, so a cut through blocks must come after.
  const bool cuts_first = !quantize || cut.is_all() || cut.columns.size % kNf4Block == 0;
  ASSIGN_OR_RETURN(
      const at::Tensor plain,
      weights.GetPlain(name, shape,
                       cuts_first ? cut : Cut::All(cut.whole_rows, cut.whole_columns)));
  if (!quantize) return plain.to(weights.options());
  const kernels::QuantizedMatrix matrix = QuantizeNf4(plain, weights.options().device());
  return cuts_first ? matrix : CutQuantized(matrix, cut);
}

// For the tensor that has each expert's modules one below the other.
Cut JoinedCut(const LinearSite& site, int count) {
  Cut joined = {.whole_columns = site.modules[0].cut.whole_columns,
                .columns = site.modules[0].cut.columns};
  for (int expert = 0; expert < count; ++expert) {
    for (const LinearSite::Module& module : site.modules) {
      joined.rows.push_back({joined.whole_rows + module.cut.rows[0].begin, module.outputs});
      joined.whole_rows += module.cut.whole_rows;
    }
  }
  return joined;
}

// Copies `part` to the rows from `first` on. The first part decides the format of all `rows`.
// Returns false for a later one in another.
bool Place(const Matrix& part, int64_t first, int64_t rows, kernels::Experts& all) {
  const auto place = [&](const at::Tensor& some, at::Tensor& whole) {
    if (first == 0) whole = some.new_empty({rows, some.size(1)});
    if (!whole.defined() || whole.size(1) != some.size(1)) return false;
    whole.narrow(0, first, some.size(0)).copy_(some);
    return true;
  };
  if (const auto* const plain = std::get_if<at::Tensor>(&part)) return place(*plain, all.values);
  const auto& matrix = std::get<kernels::QuantizedMatrix>(part);
  if (first == 0) all.quantized = {.table = matrix.table, .group = matrix.group};
  return matrix.group == all.quantized.group && place(matrix.codes, all.quantized.codes) &&
         place(matrix.scales, all.quantized.scales);
}

}  // namespace

absl::StatusOr<Matrix> LoadMatrix(WeightSource& weights, const std::string& name, const Cut& cut,
                                  bool quantize) {
  if (IsQuantized(weights, name)) {
    ASSIGN_OR_RETURN(const kernels::QuantizedMatrix matrix, ReadQuantized(weights, name, cut));
    return matrix.To(weights.options().device());
  }
  return FromPlain(weights, name, {cut.whole_rows, cut.whole_columns}, cut, quantize);
}

absl::StatusOr<kernels::Experts> LoadExperts(WeightSource& weights, const std::string& prefix,
                                             const LinearSite& site, const std::string& joined,
                                             int count, bool quantize) {
  const std::string parent = prefix + site.parent;
  const int64_t rows = int64_t{count} * site.outputs();
  kernels::Experts all = {.count = count};
  if (!weights.HasAnyUnder(parent + "0.")) {
    const Cut cut = JoinedCut(site, count);
    const std::array<int64_t, 3> shape = {count, cut.whole_rows / count, cut.whole_columns};
    ASSIGN_OR_RETURN(const Matrix matrix,
                     FromPlain(weights, parent + joined, shape, cut, quantize));
    if (quantize) all.quantized = std::get<kernels::QuantizedMatrix>(matrix);
    if (!quantize) all.values = std::get<at::Tensor>(matrix);
    return all;
  }
  int64_t first = 0;
  for (int expert = 0; expert < count; ++expert) {
    for (const LinearSite::Module& module : site.modules) {
      const std::string name = absl::StrCat(parent, expert, ".", module.name, ".weight");
      ASSIGN_OR_RETURN(const Matrix part, LoadMatrix(weights, name, module.cut, quantize));
      if (!Place(part, first, rows, all)) {
        return InputError(weights.folder().string(), ": ", name,
                          " is not quantised as the layer's other experts are. ",
                          "Use the original model, with load_in_4bit: true.");
      }
      first += module.outputs;
    }
  }
  return all;
}

}  // namespace cohort
