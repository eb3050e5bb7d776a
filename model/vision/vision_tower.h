#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>
#include <vector>

#include "model/vision/tower_layers.h"

namespace cohort {

// An image at a size that VisionFamily::Fit gave.
struct ImageView {
  const uint8_t* rgb = nullptr;  // [height, width, 3]
  int width = 0;
  int height = 0;
};

// A model's image encoder: transformer blocks, and a family's own way in and out. Thread-safe.
class VisionTower {
 public:
  // `config.vision` is set. The folder has the image processor's settings.
  static absl::StatusOr<std::unique_ptr<VisionTower>> Load(const ModelConfig& config,
                                                           const fs::path& folder,
                                                           WeightSource& weights);
  virtual ~VisionTower() = default;

  // The features as DecoderInput takes them, each [tokens, hidden]. Copies the pixels before it
  // returns, and does not wait for the device.
  std::vector<at::Tensor> Encode(const ImageView& image,
                                 const AdapterWeights* adapter = nullptr) const;

  // Runs the tower again, and adds the adapter's gradient to the flat buffer `gradient`. That of a
  // feature may be undefined.
  void Backward(const ImageView& image, const AdapterWeights& adapter,
                std::span<const at::Tensor> grad_features, const at::Tensor& gradient) const;

 protected:
  const TowerShape& shape() const { return shape_; }
  // From [rows, columns, ...] to [patches, ...], with the patches of each token side by side.
  at::Tensor InTokenOrder(const at::Tensor& grid) const;

 private:
  virtual absl::Status LoadEnds(const TowerSource& source) = 0;
  // patches: [rows * columns, 3, y, x] in token order. Fills in the pass's geometry.
  virtual at::Tensor Embed(const at::Tensor& patches, int64_t rows, int64_t columns,
                           TowerPass& pass) const = 0;
  // From a block's output to one feature.
  virtual at::Tensor Merge(int feature, const at::Tensor& x, const TowerPass& pass) const = 0;

  at::Tensor EmbedImage(const ImageView& image, TowerPass& pass) const;
  // The block whose output becomes this feature.
  int BlockOf(int feature) const;

  TowerShape shape_;
  at::ScalarType type_ = at::kFloat;
  at::Tensor mean_, deviation_;  // [3, 1, 1] float32
  std::vector<TowerBlock> blocks_;
};

std::unique_ptr<VisionTower> NewQwen3Tower();
std::unique_ptr<VisionTower> NewQwen25Tower();
std::unique_ptr<VisionTower> NewSiglipTower();

}  // namespace cohort
