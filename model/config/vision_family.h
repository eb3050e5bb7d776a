#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/json_fwd.h"

namespace cohort {

// A 600 dpi scan of an A3 page has 70 million pixels.
inline constexpr int64_t kMaxImagePixels = 200'000'000;

struct ImageSize {
  int width = 0;
  int height = 0;

  int64_t pixels() const { return int64_t{width} * height; }
  bool operator==(const ImageSize&) const = default;
};

// Bounds on an image's area after resizing.
struct PixelLimits {
  int64_t least = 0;
  int64_t most = 0;
};

// All that the rest of Cohort knows of how a model takes images: their sizes, tokens and positions,
// and what its tower costs. It holds no tensors. The tower itself is a VisionTower.
class VisionFamily {
 public:
  struct TokenIds {
    int32_t image = 0;  // The placeholder.
    int32_t video = 0;
    std::vector<int32_t> markers;  // Those around an image.
  };

  virtual ~VisionFamily() = default;

  virtual const TokenIds& ids() const = 0;

  // The limits in the checkpoint's image processor.
  virtual PixelLimits Limits(const Json& processor) const = 0;
  // The size that a picture is resized to.
  virtual absl::StatusOr<ImageSize> Fit(ImageSize size, PixelLimits limits) const = 0;
  virtual int64_t Tokens(ImageSize fitted) const = 0;
  // No result of Fit has more.
  virtual int64_t MostTokens(PixelLimits limits) const = 0;
  // Appends three axes for each token of an image that begins at position `first`. Returns the
  // position of the text after it.
  virtual int64_t AddPositions(ImageSize fitted, int64_t first,
                               std::vector<int64_t>& positions) const = 0;

  // How many vectors of the decoder's width the tower gives for each token.
  virtual int features() const = 0;
  virtual int head_dim() const = 0;
  virtual double Weights() const = 0;
  // For one image. `value` is the bytes of an activation, and `twins` whether ops run as plain
  // ATen.
  virtual double Flops(double tokens) const = 0;
  virtual double WorkBytes(double tokens, double value, bool twins) const = 0;
};

}  // namespace cohort
