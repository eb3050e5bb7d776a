#include "data/image/image.h"

#include <ATen/ops/_upsample_bicubic2d_aa.h>
#include <ATen/ops/_upsample_bilinear2d_aa.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstring>
#include <string_view>
#include <utility>

#include "cohort/v1/prompt.pb.h"
#include "data/image/codec.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

using std::string_view_literals::operator""sv;

struct Signature {
  size_t offset;
  std::string_view bytes;

  bool Matches(absl::string_view file) const {
    return offset <= file.size() && StdView(file).substr(offset).starts_with(bytes);
  }
};

constexpr std::pair<Signature, const Codec*> kCodecs[] = {
    {{0, "\xFF\xD8\xFF"}, &kJpegCodec},
    {{0, "\x89PNG\r\n\x1A\n"}, &kPngCodec},
    {{8, "WEBP"}, &kWebpCodec},
    {{0, "II*\0"sv}, &kTiffCodec},
    {{0, "MM\0*"sv}, &kTiffCodec},
    {{0, "II+\0"sv}, &kTiffCodec},
    {{0, "MM\0+"sv}, &kTiffCodec},
    {{0, "GIF8"}, &kGifCodec},
    {{0, "BM"}, &kBmpCodec},
};

// What else turns up where an image should be.
constexpr std::pair<Signature, const char*> kOtherFiles[] = {
    {{0, "%PDF"}, "a PDF document"},
    {{4, "ftypavi"}, "an AVIF image"},
    {{4, "ftyphei"}, "a HEIC image"},
    {{4, "ftypmif1"}, "a HEIF image"},
    {{4, "ftyp"}, "a video"},
    {{4, "jP  "}, "a JPEG 2000 image"},
    {{4, "JXL "}, "a JPEG XL image"},
    {{0, "\xFF\x0A"}, "a JPEG XL image"},
    {{0, "version https://git-lfs"}, "a Git LFS pointer"},
    {{0, "<"}, "an SVG drawing or a web page"},
};

absl::StatusOr<const Codec*> FindCodec(absl::string_view file) {
  constexpr absl::string_view kFormats = "JPEG, PNG, WebP, TIFF, BMP or GIF";
  if (file.empty()) return InputError("the file is empty");
  for (const auto& [signature, codec] : kCodecs) {
    if (signature.Matches(file)) return codec;
  }
  for (const auto& [signature, name] : kOtherFiles) {
    if (signature.Matches(file)) return InputError("the file is ", name, ", not ", kFormats);
  }
  return InputError("the file is not ", kFormats);
}

// A file whose header is within the limits.
struct OpenImage {
  const Codec* codec;
  ImageHeader header;
};

absl::Status Named(const Codec& codec, const absl::Status& status) {
  return status.ok() ? status : InputError("the ", codec.name, " file ", status.message());
}

absl::Status CheckLimits(const ImageHeader& header) {
  if (header.size.width <= 0 || header.size.height <= 0) return Damaged("it has no pixels");
  if (header.size.pixels() > kMaxImagePixels) {
    return InputError("has ", header.size.width, "x", header.size.height,
                      " pixels, over the limit of ", WithCommas(kMaxImagePixels),
                      ". Scale it down.");
  }
  if (header.frames > 1) {
    return InputError("is multi-page or animated. Save each page or frame as a file of its own.");
  }
  return absl::OkStatus();
}

absl::StatusOr<OpenImage> Open(absl::string_view file) {
  ASSIGN_OR_RETURN(const Codec* codec, FindCodec(file));
  absl::StatusOr<ImageHeader> header = codec->read_header(file);
  RETURN_IF_ERROR(Named(*codec, header.ok() ? CheckLimits(*header) : header.status()));
  if (header->orientation < 1 || header->orientation > 8) header->orientation = 1;
  return OpenImage{codec, *header};
}

absl::StatusOr<RgbImage> DecodeAsStored(const OpenImage& open, absl::string_view file) {
  const ImageSize size = open.header.size;
  RgbImage image = {size.width, size.height, std::vector<uint8_t>(3 * size.pixels(), 255)};
  RETURN_IF_ERROR(Named(*open.codec, open.codec->decode(file, image)));
  return image;
}

ImageSize UprightSize(const ImageHeader& header) {
  return header.orientation >= 5 ? ImageSize{header.size.height, header.size.width} : header.size;
}

// [height, width, 3]. It does not own the pixels.
at::Tensor AsTensor(RgbImage& image) {
  return at::from_blob(image.rgb.data(), {image.height, image.width, 3}, at::kByte);
}

RgbImage ToImage(const at::Tensor& pixels) {
  RgbImage image = {static_cast<int>(pixels.size(1)), static_cast<int>(pixels.size(0)),
                    std::vector<uint8_t>(pixels.numel())};
  AsTensor(image).copy_(pixels);
  return image;
}

RgbImage TurnUpright(RgbImage stored, int orientation) {
  if (orientation == 1) return stored;
  std::vector<int64_t> flipped;
  if (orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7)
    flipped.push_back(0);
  if (orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8)
    flipped.push_back(1);
  const at::Tensor pixels = AsTensor(stored).flip(flipped);
  return ToImage(orientation >= 5 ? pixels.transpose(0, 1) : pixels);
}

}  // namespace

absl::StatusOr<ImageSize> MeasureImage(absl::string_view file) {
  ASSIGN_OR_RETURN(const OpenImage open, Open(file));
  return UprightSize(open.header);
}

absl::Status VerifyImage(absl::string_view file) {
  ASSIGN_OR_RETURN(const OpenImage open, Open(file));
  if (open.codec->verify == nullptr) return DecodeAsStored(open, file).status();
  return Named(*open.codec, open.codec->verify(file));
}

absl::StatusOr<RgbImage> DecodeImage(absl::string_view file) {
  ASSIGN_OR_RETURN(const OpenImage open, Open(file));
  ASSIGN_OR_RETURN(RgbImage stored, DecodeAsStored(open, file));
  return TurnUpright(std::move(stored), open.header.orientation);
}

RgbImage Resize(RgbImage image, ImageSize size, bool bilinear) {
  if (size == ImageSize{image.width, image.height}) return image;
  const at::Tensor batch = AsTensor(image).unsqueeze(0).permute({0, 3, 1, 2});
  const at::Tensor resized =
      bilinear
          ? at::_upsample_bilinear2d_aa(batch, {size.height, size.width}, /*align_corners=*/false)
          : at::_upsample_bicubic2d_aa(batch, {size.height, size.width}, /*align_corners=*/false);
  return ToImage(resized.squeeze(0).permute({1, 2, 0}));
}

absl::StatusOr<RgbImage> LoadPromptImage(const v1::PromptImage& image) {
  const ImageSize size = {image.width(), image.height()};
  if (size.width <= 0 || size.height <= 0 || size.pixels() > kMaxImagePixels) {
    return InputError("an image cannot be resized to ", size.width, "x", size.height);
  }
  ASSIGN_OR_RETURN(RgbImage upright, DecodeImage(image.data()));
  return Resize(std::move(upright), size, image.bilinear());
}

}  // namespace cohort
