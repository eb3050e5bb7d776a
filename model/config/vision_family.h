#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "model/config/linear_site.h"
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

// A vision transformer, and what turns its patches into the decoder's tokens.
struct TowerShape {
  enum class Kind { kQwen3, kQwen25, kSiglip };

  int head_dim() const { return hidden_size / num_heads; }
  // The side of the square of pixels that becomes one token.
  int cell() const { return patch_size * merge_size; }
  int patches_per_token() const { return merge_size * merge_size; }

  Kind kind = Kind::kQwen3;
  int depth = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int num_heads = 1;
  int patch_size = 0;
  int temporal_patch_size = 1;
  int merge_size = 0;
  int num_position_embeddings = 0;
  std::vector<int> deepstack_blocks;  // Their outputs also become features.
  // With a window, a side in tokens, a patch sees the whole image only in these blocks.
  int window = 0;
  std::vector<int> full_blocks;
  double norm_epsilon = 1e-6;
  int output_size = 0;  // The decoder's width.
};

// All that the rest of Cohort knows of how a model takes images: their sizes, tokens and positions,
// and what its tower costs. It holds no tensors. The tower itself is a VisionTower.
class VisionFamily {
 public:
  struct TokenIds {
    int32_t image = 0;  // The placeholder.
    int32_t video = -1;
    std::vector<int32_t> markers;  // Those before and after an image.
  };

  // The sites of one block: q, k and v, attention's output, and the MLP's two.
  static constexpr int kBlockSites = 4;

  virtual ~VisionFamily() = default;

  const TowerShape& tower() const { return tower_; }
  const TokenIds& ids() const { return ids_; }
  // As Gemma 3 has it: the template writes only the first marker, resizing is bilinear, and an
  // image's tokens also see each other ahead.
  bool is_gemma() const { return tower_.kind == TowerShape::Kind::kSiglip; }

  // The limits in the checkpoint's image processor.
  virtual PixelLimits Limits(const Json& processor) const = 0;
  // The size that a picture is resized to.
  virtual absl::StatusOr<ImageSize> Fit(ImageSize size, PixelLimits limits) const = 0;
  int64_t Tokens(ImageSize fitted) const {
    return fitted.pixels() / (tower_.cell() * tower_.cell());
  }
  // No result of Fit has more.
  virtual int64_t MostTokens(PixelLimits limits) const = 0;
  // Appends three axes for each token of an image that begins at position `first`. Returns the
  // position of the text after it.
  virtual int64_t AddPositions(ImageSize fitted, int64_t first,
                               std::vector<int64_t>& positions) const = 0;

  // Those of each block, and then two for the merger of each feature.
  virtual std::vector<LinearSite> Sites() const = 0;
  // Starts of tensors' names, each with what stands for it in PEFT's. The longest comes first.
  virtual std::vector<std::pair<std::string, std::string>> Spellings() const = 0;

  // How many vectors of the decoder's width the tower gives for each token.
  int features() const { return 1 + static_cast<int>(tower_.deepstack_blocks.size()); }
  double Weights() const;
  // For one image. `value` is the bytes of an activation, and `twins` whether ops run as plain
  // ATen.
  double Flops(double tokens) const;
  double AttentionFlops(double tokens) const;  // Its part of those.
  double WorkBytes(double tokens, double value, bool twins) const;
  double BackwardBytes(double tokens, double value) const;

 protected:
  VisionFamily(TowerShape tower, TokenIds ids) : tower_(std::move(tower)), ids_(std::move(ids)) {}

 private:
  double SiteWeights(const std::string& group) const;
  double MlpWidth() const;

  const TowerShape tower_;
  const TokenIds ids_;
};

}  // namespace cohort
