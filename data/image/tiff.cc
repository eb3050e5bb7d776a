#include <tiffio.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <limits>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "data/image/codec.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// Takes the place of libtiff's conversion of 8-bit CMYK, which rounds down.
void PutInks(TIFFRGBAImage* reader, uint32_t* out, uint32_t, uint32_t, uint32_t width,
             uint32_t height, int32_t in_skip, int32_t out_skip, uint8_t* in) {
  const int64_t samples = reader->samplesperpixel;
  for (uint32_t y = 0; y < height; ++y, out += out_skip, in += in_skip * samples) {
    for (uint32_t x = 0; x < width; ++x, ++out, in += samples) {
      *out = 0xFF000000;
      for (int c = 0; c < 3; ++c) *out |= Multiply255(255 - in[c], 255 - in[3]) << 8 * c;
    }
  }
}

class TiffReader {
 public:
  explicit TiffReader(absl::string_view file) : file_(file) {
    TIFFOpenOptions* options = TIFFOpenOptionsAlloc();
    TIFFOpenOptionsSetMaxSingleMemAlloc(options, 8 * kMaxImagePixels);
    TIFFOpenOptionsSetErrorHandlerExtR(options, KeepError, this);
    TIFFOpenOptionsSetWarningHandlerExtR(options, Ignore, nullptr);
    tiff_ = TIFFClientOpenExt(
        "image", "r", this, Supply, [](thandle_t, void*, tmsize_t) { return tmsize_t{-1}; }, Seek,
        [](thandle_t) { return 0; }, [](thandle_t self) { return toff_t{Of(self).file_.size()}; },
        nullptr, nullptr, options);
    TIFFOpenOptionsFree(options);
  }
  TiffReader(const TiffReader&) = delete;
  ~TiffReader() {
    if (tiff_ != nullptr) TIFFClose(tiff_);
  }

  absl::StatusOr<ImageHeader> ReadHeader() {
    if (tiff_ == nullptr) return Error();
    char message[1024];
    if (!TIFFRGBAImageOK(tiff_, message)) return Damaged(message);
    if (!HasAllPixels()) return CutShort();
    const auto side = [&](ttag_t tag) {
      return static_cast<int>(
          std::min<uint32_t>(Get<uint32_t>(tag), std::numeric_limits<int>::max()));
    };
    ImageHeader header = {.size = {side(TIFFTAG_IMAGEWIDTH), side(TIFFTAG_IMAGELENGTH)},
                          .orientation = Get<uint16_t>(TIFFTAG_ORIENTATION)};
    // Thumbnails and masks are stored as pages are.
    while (header.frames < 2 && TIFFReadDirectory(tiff_)) {
      const auto kind = Get<uint32_t>(TIFFTAG_SUBFILETYPE);
      if ((kind & (FILETYPE_REDUCEDIMAGE | FILETYPE_MASK)) == 0) ++header.frames;
    }
    if (ran_out_) return CutShort();
    return header;
  }

  absl::Status Decode(RgbImage& image) {
    if (tiff_ == nullptr) return Error();
    char message[1024];
    TIFFRGBAImage reader;
    if (!TIFFRGBAImageBegin(&reader, tiff_, /*stop_on_error=*/1, message)) return Damaged(message);
    const absl::Cleanup end = [&] { TIFFRGBAImageEnd(&reader); };
    reader.req_orientation = reader.orientation;  // The caller turns it; libtiff can only flip.
    if (reader.photometric == PHOTOMETRIC_SEPARATED && reader.isContig &&
        reader.bitspersample == 8 && reader.samplesperpixel >= 4) {
      reader.put.contig = PutInks;
    }
    std::vector<uint32_t> pixels(image.rgb.size() / 3);
    error_.clear();
    if (!TIFFRGBAImageGet(&reader, pixels.data(), image.width, image.height) || !error_.empty()) {
      return Error();
    }
    // libtiff multiplies colours by their alpha, but not greys.
    const bool straight = reader.alpha == EXTRASAMPLE_UNASSALPHA && reader.isContig &&
                          reader.photometric <= PHOTOMETRIC_MINISBLACK;
    uint8_t* out = image.rgb.data();
    for (const uint32_t pixel : pixels) {
      const uint32_t alpha = TIFFGetA(pixel);
      for (const uint32_t value : {TIFFGetR(pixel), TIFFGetG(pixel), TIFFGetB(pixel)}) {
        *out++ = straight ? OverWhite(value, alpha) : std::min(value + 255 - alpha, 255U);
      }
    }
    return absl::OkStatus();
  }

 private:
  template <typename T>
  T Get(ttag_t tag) const {
    T value = 0;
    TIFFGetFieldDefaulted(tiff_, tag, &value);
    return value;
  }

  bool HasAllPixels() const {
    const uint32_t pieces =
        TIFFIsTiled(tiff_) ? TIFFNumberOfTiles(tiff_) : TIFFNumberOfStrips(tiff_);
    for (uint32_t piece = 0; piece < pieces; ++piece) {
      const uint64_t offset = TIFFGetStrileOffset(tiff_, piece);
      if (offset > file_.size() || TIFFGetStrileByteCount(tiff_, piece) > file_.size() - offset) {
        return false;
      }
    }
    return true;
  }

  absl::Status Error() const { return ran_out_ ? CutShort() : Damaged(error_); }

  static TiffReader& Of(void* self) { return *static_cast<TiffReader*>(self); }

  static tmsize_t Supply(thandle_t handle, void* out, tmsize_t wanted) {
    TiffReader& self = Of(handle);
    const absl::string_view bytes =
        self.file_.substr(std::min<size_t>(self.position_, self.file_.size()), wanted);
    std::memcpy(out, bytes.data(), bytes.size());
    self.position_ += bytes.size();
    self.ran_out_ |= bytes.size() < wanted;
    return static_cast<tmsize_t>(bytes.size());
  }

  static toff_t Seek(thandle_t handle, toff_t offset, int whence) {
    TiffReader& self = Of(handle);
    if (whence == SEEK_CUR) offset += self.position_;
    if (whence == SEEK_END) offset += self.file_.size();
    return self.position_ = offset;
  }

  static int KeepError(TIFF*, void* self, const char*, const char* format, va_list arguments) {
    char message[256];
    std::vsnprintf(message, sizeof(message), format, arguments);
    if (Of(self).error_.empty()) Of(self).error_ = message;
    return 1;
  }

  static int Ignore(TIFF*, void*, const char*, const char*, va_list) { return 1; }

  absl::string_view file_;
  toff_t position_ = 0;
  bool ran_out_ = false;
  std::string error_;
  TIFF* tiff_;
};

absl::StatusOr<ImageHeader> ReadTiffHeader(absl::string_view file) {
  return TiffReader(file).ReadHeader();
}

absl::Status DecodeTiff(absl::string_view file, RgbImage& image) {
  return TiffReader(file).Decode(image);
}

}  // namespace

const Codec kTiffCodec = {"TIFF", ReadTiffHeader, DecodeTiff};

}  // namespace cohort
