#pragma once

#include <ATen/core/Tensor.h>

#include "absl/container/inlined_vector.h"
#include "kernels/products.h"
#include "model/config/adapter_room.h"
#include "model/weights/matrices.h"

namespace cohort {

// The frozen weights of one LinearSite: [outputs, inputs].
class BaseMatrix {
 public:
  // Only a model that is not quantised has room for adapters.
  static absl::StatusOr<BaseMatrix> Load(const ModelConfig& config, int index,
                                         const LinearSite& site, const AdapterRoom& room,
                                         WeightSource& weights);
  explicit BaseMatrix(Matrix values) : modules_{std::move(values)} {}

  // As kernels::Product.
  void Product(const at::Tensor& x, const at::Tensor& out, kernels::ProductOptions options) const;
  // Whether a product of that many rows, or a backward one, writes the values out first.
  bool Dequantizes(const at::Tensor& x, bool backward) const;
  // The values in new memory, with `factor` on their right or, for the backward pass, below them.
  at::Tensor Beside(const at::Tensor& factor, bool backward) const;
  // For several products in a row. A GPU would dequantise for each.
  BaseMatrix ForSeveral(const at::Tensor& like) const;
  // In the type of `like`. Unless they are one tensor, they are written to new memory in each call.
  at::Tensor Values(const at::Tensor& like) const;

  const at::Tensor& with_room() const { return with_room_; }
  int64_t rows() const;
  int64_t columns() const { return kernels::ColumnsOf(modules_.front()); }

 private:
  BaseMatrix() = default;

  bool is_plain() const;
  void WriteValues(const at::Tensor& values) const;
  void CpuProduct(const at::Tensor& x, const at::Tensor& out,
                  const kernels::ProductOptions& options) const;

  // One below the other. Only a quantised model has several, and may leave some unquantised.
  absl::InlinedVector<Matrix, 1> modules_;
  at::Tensor with_room_;
};

}  // namespace cohort
