#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "model/config/model_config.h"
#include "model/weights/weight_source.h"

namespace cohort {

// An image that is already resized: both sides are multiples of patch_size * merge_size.
struct ImageView {
  const uint8_t* rgb = nullptr;  // [height, width, 3]
  int width = 0;
  int height = 0;
};

// Each tensor is [tokens of all the images, the decoder's hidden size].
struct ImageFeatures {
  at::Tensor embeddings;              // Replace the placeholders' embeddings.
  std::vector<at::Tensor> deepstack;  // Are added to the outputs of decoder layers 0, 1, ...
};

// Qwen3-VL's frozen image encoder. Thread-safe.
class VisionTower {
 public:
  // `config.vision` is set. The folder gives the mean and the deviation of the pixels.
  static absl::StatusOr<std::unique_ptr<VisionTower>> Load(const ModelConfig& config,
                                                           const fs::path& folder,
                                                           WeightSource& weights);
  ~VisionTower();

  // Takes at least one image. An image's features do not depend on the others. Copies the pixels
  // before it returns, and does not wait for the device.
  ImageFeatures Encode(std::span<const ImageView> images) const;

 private:
  struct Layers;

  explicit VisionTower(std::unique_ptr<const Layers> layers);

  std::unique_ptr<const Layers> layers_;
};

}  // namespace cohort
