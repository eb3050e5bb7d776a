#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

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
  explicit BaseMatrix(at::Tensor values) : values_(std::move(values)) {}

  // In the activations' type. Quantised weights are written to new memory in each call.
  at::Tensor Values() const;
  // x @ Values()'. It is added to `sum` before it is rounded, and `bias` after. Either may be
  // undefined.
  at::Tensor Product(const at::Tensor& x, at::Tensor sum, const at::Tensor& bias) const;
  // The same into `sum`, whose values count only if `adds`.
  void ProductInto(at::Tensor sum, bool adds, const at::Tensor& x, const at::Tensor& bias) const;
  const at::Tensor& with_room() const { return with_room_; }
  int64_t rows() const;

 private:
  at::Tensor values_;  // Without rows if `modules_` holds them.
  at::Tensor with_room_;
  // Each with its outputs. A checkpoint may leave some of them unquantised.
  std::vector<std::pair<int, Matrix>> modules_;
};

}  // namespace cohort
