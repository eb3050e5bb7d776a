#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "model/config/vision_family.h"

namespace cohort {

namespace v1 {
class PromptImage;
}

struct RgbImage {
  int width = 0;
  int height = 0;
  std::vector<uint8_t> rgb;  // [height, width, 3]
};

// The functions below take a JPEG, PNG, WebP, TIFF, BMP or GIF file's bytes, and tell the format
// by content. Every failure is an input error. They are thread-safe.

// The upright picture's size, without decoding it. Refuses a file that is cut short, has several
// pages or frames, or has over kMaxImagePixels.
absl::StatusOr<ImageSize> MeasureImage(absl::string_view file);

// Succeeds if DecodeImage would, and is quicker.
absl::Status VerifyImage(absl::string_view file);
// Whether it is a whole PNG file that is as it was written. This is far quicker again.
bool HasSoundChecksums(absl::string_view file);

// The upright picture, with any alpha blended onto white.
absl::StatusOr<RgbImage> DecodeImage(absl::string_view file);

// The picture as the model sees it: upright, and resized.
absl::StatusOr<RgbImage> LoadPromptImage(const v1::PromptImage& image);

absl::StatusOr<std::string> EncodePng(const RgbImage& image);

// Antialiased, by the op that torchvision and so transformers' processor use.
RgbImage Resize(RgbImage image, ImageSize size, bool bilinear = false);

}  // namespace cohort
