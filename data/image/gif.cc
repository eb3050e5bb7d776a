#include <gif_lib.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "data/image/codec.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

class GifReader {
 public:
  explicit GifReader(absl::string_view file)
      : rest_(file), gif_(DGifOpen(this, Supply, &open_error_)) {}
  GifReader(const GifReader&) = delete;
  ~GifReader() {
    if (gif_ != nullptr) DGifCloseFile(gif_, nullptr);
  }

  absl::StatusOr<ImageHeader> ReadHeader() {
    if (!NextFrame()) return Error();
    const GifImageDesc& frame = gif_->Image;
    ImageHeader header = {.size = {std::max(gif_->SWidth, frame.Left + frame.Width),
                                   std::max(gif_->SHeight, frame.Top + frame.Height)}};
    int code_size = 0;
    GifByteType* block = nullptr;
    if (!DGifGetCode(gif_, &code_size, &block)) return Error();
    while (block != nullptr) {
      if (!DGifGetCodeNext(gif_, &block)) return Error();
    }
    if (NextFrame()) header.frames = 2;
    return header;
  }

  absl::Status Decode(RgbImage& image) {
    if (!NextFrame()) return Error();
    const GifImageDesc& frame = gif_->Image;
    const ColorMapObject* colors = frame.ColorMap != nullptr ? frame.ColorMap : gif_->SColorMap;
    if (colors == nullptr || frame.Width == 0) return Damaged("it has no colours or no pixels");

    struct Pass {
      int first_row, step;
    };
    static constexpr Pass kInterlaced[] = {{0, 8}, {4, 8}, {2, 4}, {1, 2}};
    static constexpr Pass kInOrder[] = {{0, 1}};
    std::vector<GifPixelType> line(frame.Width);
    for (const Pass pass : frame.Interlace ? std::span<const Pass>(kInterlaced) : kInOrder) {
      for (int y = pass.first_row; y < frame.Height; y += pass.step) {
        if (!DGifGetLine(gif_, line.data(), frame.Width)) return Error();
        uint8_t* out = &image.rgb[3 * (size_t{1} * (frame.Top + y) * image.width + frame.Left)];
        for (const GifPixelType index : line) {
          const GifColorType color =
              index < colors->ColorCount ? colors->Colors[index] : GifColorType{};
          if (index != control_.TransparentColor) std::memcpy(out, &color, 3);
          out += 3;
        }
      }
    }
    return absl::OkStatus();
  }

 private:
  // Reads up to the next frame's pixels. False at the end of the file, or on an error.
  bool NextFrame() {
    GifRecordType type = UNDEFINED_RECORD_TYPE;
    while (gif_ != nullptr && DGifGetRecordType(gif_, &type) && type != TERMINATE_RECORD_TYPE) {
      if (type == IMAGE_DESC_RECORD_TYPE) return DGifGetImageDesc(gif_);
      int code = 0;
      GifByteType* block = nullptr;
      if (!DGifGetExtension(gif_, &code, &block)) return false;
      if (code == GRAPHICS_EXT_FUNC_CODE && block != nullptr) {
        DGifExtensionToGCB(block[0], block + 1, &control_);
      }
      while (block != nullptr) {
        if (!DGifGetExtensionNext(gif_, &block)) return false;
      }
    }
    return false;
  }

  absl::Status Error() const {
    if (ran_out_) return CutShort();
    const char* message = GifErrorString(gif_ == nullptr ? open_error_ : gif_->Error);
    return Damaged(message != nullptr ? message : "it has no picture");
  }

  static int Supply(GifFileType* gif, GifByteType* out, int wanted) {
    auto& self = *static_cast<GifReader*>(gif->UserData);
    const size_t size = std::min<size_t>(wanted, self.rest_.size());
    std::memcpy(out, self.rest_.data(), size);
    self.rest_.remove_prefix(size);
    self.ran_out_ |= size < wanted;
    return static_cast<int>(size);
  }

  absl::string_view rest_;
  bool ran_out_ = false;
  int open_error_ = 0;
  GraphicsControlBlock control_ = {.TransparentColor = NO_TRANSPARENT_COLOR};
  GifFileType* gif_;
};

absl::StatusOr<ImageHeader> ReadGifHeader(absl::string_view file) {
  return GifReader(file).ReadHeader();
}

absl::Status DecodeGif(absl::string_view file, RgbImage& image) {
  return GifReader(file).Decode(image);
}

}  // namespace

const Codec kGifCodec = {"GIF", ReadGifHeader, DecodeGif};

}  // namespace cohort
