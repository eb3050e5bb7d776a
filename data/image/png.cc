#include <png.h>
#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <string>
#include <vector>

#include "data/image/codec.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

int ReadCount(absl::string_view bytes) {
  return std::min<uint32_t>(png_get_uint_32(AsBytes(bytes)), std::numeric_limits<int>::max());
}

// Walks the chunks by hand, because libpng reaches those after the pixels only by inflating them.
absl::StatusOr<ImageHeader> ReadPngHeader(absl::string_view file) {
  constexpr size_t kSignatureBytes = 8;
  constexpr size_t kFramingBytes = 12;  // A chunk's length, type and checksum.
  ImageHeader header;
  for (size_t at = kSignatureBytes; at + kFramingBytes <= file.size();) {
    const size_t length = ReadCount(file.substr(at));
    if (at + kFramingBytes + length > file.size()) break;
    const absl::string_view type = file.substr(at + 4, 4);
    const absl::string_view data = file.substr(at + 8, length);
    if (at == kSignatureBytes) {
      if (type != "IHDR" || length != 13) return Damaged("it does not begin with an IHDR chunk");
      header.size = {ReadCount(data), ReadCount(data.substr(4))};
    }
    if (type == "eXIf") header.orientation = ExifOrientation(data);
    if (type == "acTL" && length >= 4) header.frames = ReadCount(data);
    if (type == "IEND") return header;
    at += kFramingBytes + length;
  }
  return CutShort();
}

class PngReader {
 public:
  explicit PngReader(absl::string_view file)
      : rest_(file),
        png_(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, Fail, Ignore)),
        info_(png_create_info_struct(png_)) {}
  PngReader(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  // Without an image, the pixels are inflated and thrown away.
  absl::Status Read(RgbImage* image) {
    COHORT_CHECK(info_ != nullptr);
    if (setjmp(png_jmpbuf(png_)) != 0) return Damaged(error_);
    png_set_read_fn(png_, this, Supply);
    // Skips profiles and text, which may be compressed and do not change the pixels.
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_read_info(png_, info_);
    if (image == nullptr) {
      ReadRows(Start(), nullptr);
    } else {
      ReadInto(*image);
    }
    return absl::OkStatus();
  }

 private:
  void ReadInto(RgbImage& image) {
    png_set_expand(png_);
    png_set_strip_16(png_);
    png_set_gray_to_rgb(png_);
    const int passes = Start();
    if (png_get_channels(png_, info_) == 3) return ReadRows(passes, image.rgb.data());
    rgba_.resize(image.rgb.size() / 3 * 4);
    ReadRows(passes, rgba_.data());
    BlendOntoWhite(rgba_.data(), image);
  }

  int Start() {
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    return passes;
  }

  void ReadRows(int passes, uint8_t* out) {
    const size_t stride = png_get_rowbytes(png_, info_);
    for (int pass = 0; pass < passes; ++pass) {
      for (size_t y = 0; y < png_get_image_height(png_, info_); ++y) {
        png_read_row(png_, out == nullptr ? nullptr : out + y * stride, nullptr);
      }
    }
  }

  static void Supply(png_structp png, png_bytep out, size_t size) {
    absl::string_view& rest = static_cast<PngReader*>(png_get_io_ptr(png))->rest_;
    if (size > rest.size()) png_error(png, "the data ends early");
    std::memcpy(out, rest.data(), size);
    rest.remove_prefix(size);
  }

  [[noreturn]] static void Fail(png_structp png, const char* message) {
    static_cast<PngReader*>(png_get_error_ptr(png))->error_ = message;
    png_longjmp(png, 1);
  }

  static void Ignore(png_structp, const char*) {}

  // Errors jump over the frames below Read, so whatever has a destructor lives here.
  absl::string_view rest_;
  std::string error_;
  std::vector<uint8_t> rgba_;
  png_structp png_;
  png_infop info_;
};

absl::Status DecodePng(absl::string_view file, RgbImage& image) {
  return PngReader(file).Read(&image);
}

absl::Status VerifyPng(absl::string_view file) { return PngReader(file).Read(nullptr); }

}  // namespace

const Codec kPngCodec = {"PNG", ReadPngHeader, DecodePng, VerifyPng};

bool HasSoundChecksums(absl::string_view file) {
  constexpr size_t kSignature = 8, kAroundData = 12;  // A chunk's length, type and checksum.
  if (file.size() < kSignature || png_sig_cmp(AsBytes(file), 0, kSignature) != 0) return false;
  for (file.remove_prefix(kSignature); file.size() >= kAroundData;) {
    const uint8_t* const chunk = AsBytes(file);
    const size_t length = png_get_uint_32(chunk);
    if (length > file.size() - kAroundData ||
        ::crc32_z(0, chunk + 4, length + 4) != png_get_uint_32(chunk + 8 + length))
      return false;
    if (file.substr(4, 4) == "IEND") return true;
    file.remove_prefix(length + kAroundData);
  }
  return false;
}

absl::StatusOr<std::string> EncodePng(const RgbImage& image) {
  png_image png{};
  png.version = PNG_IMAGE_VERSION;
  png.width = image.width;
  png.height = image.height;
  png.format = PNG_FORMAT_RGB;
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(png);
  std::string file(size, '\0');
  if (!png_image_write_to_memory(&png, file.data(), &size, 0, image.rgb.data(), 0, nullptr)) {
    return Fault("cannot encode a PNG file: ", png.message);
  }
  file.resize(size);
  return file;
}

}  // namespace cohort
