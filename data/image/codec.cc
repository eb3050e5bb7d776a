#include "data/image/codec.h"

#include <libexif/exif-data.h>

#include <memory>
#include <string>

#include "absl/strings/strip.h"
#include "runtime/base/status.h"

namespace cohort {

absl::Status CutShort() { return InputError("is cut short. Copy or download it again."); }

absl::Status Damaged(absl::string_view detail) {
  return InputError("cannot be decoded (", detail, ")");
}

int ExifOrientation(absl::string_view exif) {
  constexpr absl::string_view kPrefix("Exif\0\0", 6);
  constexpr size_t kMostThatLibexifReads = 1 << 16;
  const std::string block =
      absl::StrCat(kPrefix, absl::StripPrefix(exif, kPrefix).substr(0, kMostThatLibexifReads));
  const std::unique_ptr<ExifData, void (*)(ExifData*)> data(exif_data_new(), exif_data_unref);
  if (data == nullptr) return 1;
  exif_data_unset_option(data.get(), EXIF_DATA_OPTION_FOLLOW_SPECIFICATION);
  exif_data_load_data(data.get(), AsBytes(block), block.size());
  const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr) return 1;
  const ExifByteOrder order = exif_data_get_byte_order(data.get());
  if (entry->format == EXIF_FORMAT_SHORT && entry->size >= 2) {
    return exif_get_short(entry->data, order);
  }
  if (entry->format == EXIF_FORMAT_LONG && entry->size >= 4) {
    return static_cast<int>(exif_get_long(entry->data, order));
  }
  return 1;
}

void BlendOntoWhite(const uint8_t* rgba, RgbImage& image) {
  uint8_t* out = image.rgb.data();
  for (const uint8_t* const end = out + image.rgb.size(); out != end; out += 3, rgba += 4) {
    for (int c = 0; c < 3; ++c) out[c] = OverWhite(rgba[c], rgba[3]);
  }
}

}  // namespace cohort
