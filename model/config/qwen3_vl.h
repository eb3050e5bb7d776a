#pragma once

#include <memory>
#include <vector>

#include "model/config/fields.h"
#include "model/config/vision_family.h"

namespace cohort {

// Qwen3-VL takes a token for each square of patches, at any size of image.
class Qwen3Vl final : public VisionFamily {
 public:
  struct Tower {
    int depth = 0;
    int hidden_size = 0;
    int intermediate_size = 0;
    int num_heads = 1;
    int patch_size = 0;
    int temporal_patch_size = 0;
    int merge_size = 0;
    int num_position_embeddings = 0;
    std::vector<int> deepstack_blocks;
    int output_size = 0;  // The decoder's width.
  };

  // Takes all of config.json. Throws ConfigError.
  static std::shared_ptr<const VisionFamily> Parse(const Fields& top, int output_size);
  explicit Qwen3Vl(Tower tower, TokenIds ids = {})
      : tower_(std::move(tower)), ids_(std::move(ids)) {}

  const Tower& tower() const { return tower_; }
  // The side of the square of pixels that becomes one token.
  int cell() const { return tower_.patch_size * tower_.merge_size; }

  const TokenIds& ids() const override { return ids_; }
  PixelLimits Limits(const Json& processor) const override;
  absl::StatusOr<ImageSize> Fit(ImageSize size, PixelLimits limits) const override;
  int64_t Tokens(ImageSize fitted) const override { return fitted.pixels() / (cell() * cell()); }
  int64_t MostTokens(PixelLimits limits) const override;
  int64_t AddPositions(ImageSize fitted, int64_t first,
                       std::vector<int64_t>& positions) const override;
  int features() const override { return 1 + static_cast<int>(tower_.deepstack_blocks.size()); }
  int head_dim() const override { return tower_.hidden_size / tower_.num_heads; }
  double Weights() const override;
  double Flops(double tokens) const override;
  double WorkBytes(double tokens, double value, bool twins) const override;

 private:
  double PatchesPerToken() const { return tower_.merge_size * tower_.merge_size; }
  // The values in the matrices of one block, and of all mergers.
  double BlockWeights() const;
  double MergerWeights() const;

  const Tower tower_;
  const TokenIds ids_;
};

}  // namespace cohort
