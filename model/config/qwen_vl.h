#pragma once

#include <memory>

#include "model/config/fields.h"
#include "model/config/vision_family.h"

namespace cohort {

// Qwen's vision models take a token for each square of patches, at any size of image.
class QwenVl final : public VisionFamily {
 public:
  // These take all of config.json, and throw ConfigError. Qwen3.5 has Qwen3-VL's tower.
  static std::shared_ptr<const VisionFamily> ParseQwen3(const Fields& top, int output_size);
  static std::shared_ptr<const VisionFamily> ParseQwen25(const Fields& top, int output_size);
  explicit QwenVl(TowerShape tower, TokenIds ids)
      : VisionFamily(std::move(tower), std::move(ids)) {}

  PixelLimits Limits(const Json& processor) const override;
  absl::StatusOr<ImageSize> Fit(ImageSize size, PixelLimits limits) const override;
  int64_t MostTokens(PixelLimits limits) const override;
  int64_t AddPositions(ImageSize fitted, int64_t first,
                       std::vector<int64_t>& positions) const override;
  std::vector<LinearSite> Sites() const override;
  std::vector<std::pair<std::string, std::string>> Spellings() const override {
    return {{"visual.", "model.visual."}};
  }

 private:
  int cell() const { return tower().cell(); }
  bool is_qwen3() const { return tower().kind == TowerShape::Kind::kQwen3; }
};

}  // namespace cohort
