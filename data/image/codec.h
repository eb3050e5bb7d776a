#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "data/image/image.h"

// What the file formats have in common. Only data/image uses this.
namespace cohort {

struct ImageHeader {
  ImageSize size;       // As stored, before any turn.
  int orientation = 1;  // EXIF's code, from 1 to 8.
  int frames = 1;       // A codec may stop counting at 2.
};

// A codec's errors complete the sentence "the JPEG file ...".
struct Codec {
  const char* name;
  // Allocates nothing that depends on the picture's size, and fails if the file is cut short.
  absl::StatusOr<ImageHeader> (*read_header)(absl::string_view file);
  // Fills `image`, which has the header's size and is white.
  absl::Status (*decode)(absl::string_view file, RgbImage& image);
  // Fails if `decode` would. Null where decoding is the quickest way to find out.
  absl::Status (*verify)(absl::string_view file) = nullptr;
};

extern const Codec kBmpCodec;
extern const Codec kGifCodec;
extern const Codec kJpegCodec;
extern const Codec kPngCodec;
extern const Codec kTiffCodec;
extern const Codec kWebpCodec;

absl::Status CutShort();
absl::Status Damaged(absl::string_view detail);

// Takes an EXIF block with or without its "Exif" prefix. Gives 1 if it names no orientation.
int ExifOrientation(absl::string_view exif);

// a * b / 255, rounded.
constexpr uint8_t Multiply255(int a, int b) { return (a * b + 127) / 255; }

constexpr uint8_t OverWhite(uint8_t value, uint8_t alpha) {
  return Multiply255(value, alpha) + (255 - alpha);
}

// Fills `image` from pixels of [height, width, 4] whose alpha is not premultiplied.
void BlendOntoWhite(const uint8_t* rgba, RgbImage& image);

inline const uint8_t* AsBytes(absl::string_view file) {
  return reinterpret_cast<const uint8_t*>(file.data());
}

}  // namespace cohort
