#pragma once

#include <memory>

#include "model/config/fields.h"
#include "model/config/vision_family.h"

namespace cohort {

// Gemma 3 resizes every picture to one square, and gives it a fixed number of tokens.
class Gemma3Vision final : public VisionFamily {
 public:
  // Takes all of config.json. Throws ConfigError.
  static std::shared_ptr<const VisionFamily> Parse(const Fields& top, int output_size);
  Gemma3Vision(TowerShape tower, TokenIds ids, int side)
      : VisionFamily(std::move(tower), std::move(ids)), size_{side, side} {}

  PixelLimits Limits(const Json&) const override { return {size_.pixels(), size_.pixels()}; }
  absl::StatusOr<ImageSize> Fit(ImageSize size, PixelLimits limits) const override;
  int64_t MostTokens(PixelLimits) const override { return Tokens(size_); }
  int64_t AddPositions(ImageSize fitted, int64_t first,
                       std::vector<int64_t>& positions) const override;
  std::vector<LinearSite> Sites() const override;
  std::vector<std::pair<std::string, std::string>> Spellings() const override;

 private:
  const ImageSize size_;
};

}  // namespace cohort
