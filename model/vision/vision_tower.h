#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "model/config/model_config.h"
#include "model/weights/weight_source.h"

namespace cohort {

// An image at a size that VisionFamily::Fit gave.
struct ImageView {
  const uint8_t* rgb = nullptr;  // [height, width, 3]
  int width = 0;
  int height = 0;
};

// A model's frozen image encoder. Thread-safe.
class VisionTower {
 public:
  // `config.vision` is set. The folder has the image processor's settings.
  static absl::StatusOr<std::unique_ptr<VisionTower>> Load(const ModelConfig& config,
                                                           const fs::path& folder,
                                                           WeightSource& weights);
  virtual ~VisionTower() = default;

  // The features as DecoderInput takes them, each [tokens, hidden]. Copies the pixels before it
  // returns, and does not wait for the device.
  virtual std::vector<at::Tensor> Encode(const ImageView& image) const = 0;
};

}  // namespace cohort
