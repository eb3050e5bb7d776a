#pragma once

#include <cstdint>
#include <filesystem>

#include "absl/status/statusor.h"
#include "data/image/image.h"

namespace cohort {

// How Qwen3-VL's processor chooses the size that an image is resized to.
struct ImageSizing {
  int cell = 32;  // The side of the square of pixels that becomes one token.
  // Bounds on the area. These defaults are the published checkpoints'.
  int64_t min_pixels = 65'536;
  int64_t max_pixels = 16'777'216;

  // Whole cells, near the picture's own shape and within the bounds. Refuses a thin strip.
  absl::StatusOr<ImageSize> Fit(ImageSize size) const;

  int64_t Tokens(ImageSize fitted) const { return fitted.pixels() / (cell * cell); }
  // No result of Fit has more.
  int64_t MostTokens() const;
};

// Takes the bounds from the folder's processor_config.json or preprocessor_config.json, if any.
absl::StatusOr<ImageSizing> LoadImageSizing(const std::filesystem::path& model_folder, int cell);

}  // namespace cohort
