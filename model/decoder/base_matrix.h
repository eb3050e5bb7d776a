#pragma once

#include <ATen/core/Tensor.h>

#include <variant>
#include <vector>

#include "kernels/quantized.h"
#include "model/config/adapter_room.h"
#include "model/weights/weight_source.h"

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
  const at::Tensor& with_room() const { return with_room_; }

 private:
  // A checkpoint may leave some of a site's modules unquantised.
  using Module = std::variant<at::Tensor, kernels::QuantizedMatrix>;

  static absl::StatusOr<Module> LoadModule(const std::string& name, at::IntArrayRef shape,
                                           bool quantize, WeightSource& weights);

  at::Tensor values_;  // Without rows if `modules_` holds them.
  at::Tensor with_room_;
  std::vector<std::pair<int, Module>> modules_;  // Each with its outputs.
};

}  // namespace cohort
