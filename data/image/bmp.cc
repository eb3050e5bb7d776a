#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <limits>

#include "data/image/codec.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// stb_image reads no run-length coding, and the libraries that do bring dozens of others with them.

enum Compression { kNone = 0, kRle8 = 1, kRle4 = 2, kBitFields = 3 };

struct Bitmap {
  ImageSize size;
  bool top_down = false;
  int bits = 0;  // For each pixel.
  uint32_t compression = kNone;
  std::array<uint32_t, 4> masks{};  // Red, green, blue and alpha, above 8 bits.
  std::array<std::array<uint8_t, 3>, 256> palette{};
  absl::string_view pixels;

  size_t stride() const { return (size_t{1} * size.width * bits + 31) / 32 * 4; }
  bool run_length_coded() const { return compression == kRle8 || compression == kRle4; }
};

// Bytes past the end count as 0.
uint32_t LittleEndian(absl::string_view bytes, size_t at, int size) {
  uint32_t value = 0;
  for (int i = 0; i < size && at + i < bytes.size(); ++i) {
    value |= uint32_t{AsBytes(bytes)[at + i]} << 8 * i;
  }
  return value;
}

absl::StatusOr<Bitmap> Parse(absl::string_view file) {
  constexpr size_t kFileHeaderBytes = 14;
  const auto field = [&](size_t at, int size = 4) { return LittleEndian(file, at, size); };
  const size_t header_bytes = field(14);
  const bool os2 = header_bytes == 12;
  if (!os2 && (header_bytes < 40 || header_bytes > 124)) return Damaged("its header is unknown");
  const size_t palette_at = kFileHeaderBytes + header_bytes;
  if (file.size() < palette_at) return CutShort();

  Bitmap bitmap;
  const int width = static_cast<int32_t>(os2 ? field(18, 2) : field(18));
  const int height = static_cast<int32_t>(os2 ? field(20, 2) : field(22));
  if (width <= 0 || height == 0 || height == std::numeric_limits<int>::min()) {
    return Damaged("it has no pixels");
  }
  bitmap.size = {width, std::abs(height)};
  bitmap.top_down = height < 0;
  const int bits = bitmap.bits = static_cast<int>(field(os2 ? 24 : 28, 2));
  const uint32_t compression = bitmap.compression = os2 ? 0 : field(30);
  const bool indexed = bits == 1 || bits == 4 || bits == 8;
  const bool direct = bits == 16 || bits == 24 || bits == 32;
  if (!(compression == kNone && (indexed || direct)) && !(compression == kBitFields && direct) &&
      !(compression == kRle8 && bits == 8) && !(compression == kRle4 && bits == 4)) {
    return Damaged(absl::StrCat("compression ", compression, " at ", bits, " bits is unsupported"));
  }

  size_t pixels_at = field(10);
  if (indexed) {
    const size_t entry = os2 ? 3 : 4;
    const size_t colors = os2 || field(46) == 0 ? 1 << bits : std::min(field(46), 256U);
    for (size_t i = 0; i < colors; ++i) {
      for (int c = 0; c < 3; ++c) bitmap.palette[i][c] = field(palette_at + i * entry + 2 - c, 1);
    }
    if (pixels_at == palette_at) pixels_at += colors * entry;  // Some writers forget the palette.
  } else if (compression == kBitFields) {
    bitmap.masks = {field(54), field(58), field(62), header_bytes >= 56 ? field(66) : 0};
  } else if (bits == 16) {
    bitmap.masks = {0x7C00, 0x3E0, 0x1F, 0};
  } else {
    bitmap.masks = {0xFF0000, 0xFF00, 0xFF, 0};
  }

  if (pixels_at >= file.size()) return CutShort();
  bitmap.pixels = file.substr(pixels_at);
  // Some writers do not pad the last row.
  const bool whole = bitmap.run_length_coded()
                         ? bitmap.pixels.size() >= field(34)
                         : (bitmap.pixels.size() + 3) / bitmap.stride() >= bitmap.size.height;
  if (!whole) return CutShort();
  return bitmap;
}

uint8_t* Row(const Bitmap& bitmap, int stored_row, RgbImage& image) {
  const size_t y = bitmap.top_down ? stored_row : image.height - 1 - stored_row;
  return &image.rgb[y * image.width * 3];
}

// The x-th palette index of a run of bytes.
uint32_t IndexAt(absl::string_view bytes, size_t x, int bits) {
  return LittleEndian(bytes, x * bits / 8, 1) >> (8 - bits - x * bits % 8) & ((1 << bits) - 1);
}

uint8_t Channel(uint32_t pixel, uint32_t mask) {
  if (mask == 0) return 0;
  const int shift = std::countr_zero(mask);
  const uint64_t value = (pixel & mask) >> shift;
  return mask >> shift == 255 ? value : value * 255 / (mask >> shift);
}

void DecodeRows(const Bitmap& bitmap, RgbImage& image) {
  const int pixel_bytes = bitmap.bits / 8;
  for (int y = 0; y < image.height; ++y) {
    const absl::string_view row = bitmap.pixels.substr(y * bitmap.stride());
    uint8_t* out = Row(bitmap, y, image);
    for (size_t x = 0; x < image.width; ++x, out += 3) {
      if (bitmap.bits <= 8) {
        std::ranges::copy(bitmap.palette[IndexAt(row, x, bitmap.bits)], out);
        continue;
      }
      const uint32_t pixel = LittleEndian(row, x * pixel_bytes, pixel_bytes);
      const uint8_t alpha = bitmap.masks[3] == 0 ? 255 : Channel(pixel, bitmap.masks[3]);
      for (int c = 0; c < 3; ++c) out[c] = OverWhite(Channel(pixel, bitmap.masks[c]), alpha);
    }
  }
}

absl::Status DecodeRuns(const Bitmap& bitmap, RgbImage& image) {
  enum Escape { kEndOfRow, kEndOfPicture, kMove };
  // Pixels that the runs pass over have the palette's first colour.
  for (size_t at = 0; at < image.rgb.size(); ++at) image.rgb[at] = bitmap.palette[0][at % 3];
  int64_t x = 0;
  int y = 0;
  const auto put = [&](uint32_t index) {
    if (x < image.width) std::ranges::copy(bitmap.palette[index], Row(bitmap, y, image) + 3 * x);
    ++x;
  };
  for (size_t at = 0; y < image.height;) {
    if (at + 2 > bitmap.pixels.size()) return CutShort();
    const absl::string_view code = bitmap.pixels.substr(at);
    const int count = AsBytes(code)[0];
    const int value = AsBytes(code)[1];
    at += 2;
    if (count > 0) {
      for (int i = 0; i < count; ++i)
        put(IndexAt(code.substr(1), i % (8 / bitmap.bits), bitmap.bits));
    } else if (value == kEndOfRow) {
      x = 0;
      ++y;
    } else if (value == kEndOfPicture) {
      break;
    } else if (value == kMove) {
      x += LittleEndian(code, 2, 1);
      y += static_cast<int>(LittleEndian(code, 3, 1));
      at += 2;
    } else {
      for (int i = 0; i < value; ++i) put(IndexAt(code.substr(2), i, bitmap.bits));
      at += (value * bitmap.bits + 15) / 16 * 2;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<ImageHeader> ReadBmpHeader(absl::string_view file) {
  ASSIGN_OR_RETURN(const Bitmap bitmap, Parse(file));
  return ImageHeader{.size = bitmap.size};
}

absl::Status DecodeBmp(absl::string_view file, RgbImage& image) {
  ASSIGN_OR_RETURN(const Bitmap bitmap, Parse(file));
  if (bitmap.run_length_coded()) return DecodeRuns(bitmap, image);
  DecodeRows(bitmap, image);
  return absl::OkStatus();
}

}  // namespace

const Codec kBmpCodec = {"BMP", ReadBmpHeader, DecodeBmp};

}  // namespace cohort
