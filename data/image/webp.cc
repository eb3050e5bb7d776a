#include <webp/decode.h>
#include <webp/demux.h>

#include <memory>
#include <vector>

#include "data/image/codec.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

using Demuxer = std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)>;

absl::StatusOr<Demuxer> OpenDemuxer(absl::string_view file) {
  const WebPData data = {AsBytes(file), file.size()};
  WebPDemuxState state = WEBP_DEMUX_PARSE_ERROR;
  Demuxer demuxer(WebPDemuxPartial(&data, &state), WebPDemuxDelete);
  if (state == WEBP_DEMUX_PARSE_ERROR) return Damaged("its chunks are malformed");
  if (state != WEBP_DEMUX_DONE || demuxer == nullptr) return CutShort();
  return demuxer;
}

absl::StatusOr<ImageHeader> ReadWebpHeader(absl::string_view file) {
  ASSIGN_OR_RETURN(const Demuxer demuxer, OpenDemuxer(file));
  const auto get = [&](WebPFormatFeature feature) {
    return static_cast<int>(WebPDemuxGetI(demuxer.get(), feature));
  };
  ImageHeader header = {.size = {get(WEBP_FF_CANVAS_WIDTH), get(WEBP_FF_CANVAS_HEIGHT)},
                        .frames = get(WEBP_FF_FRAME_COUNT)};
  WebPChunkIterator exif;
  if (WebPDemuxGetChunk(demuxer.get(), "EXIF", 1, &exif)) {
    header.orientation =
        ExifOrientation({reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size});
    WebPDemuxReleaseChunkIterator(&exif);
  }
  return header;
}

absl::Status DecodeWebp(absl::string_view file, RgbImage& image) {
  ASSIGN_OR_RETURN(const Demuxer demuxer, OpenDemuxer(file));
  WebPIterator frame;
  if (!WebPDemuxGetFrame(demuxer.get(), 1, &frame)) return Damaged("it has no picture");
  // The demuxer has checked that the frame lies within the canvas. The rest stays transparent.
  std::vector<uint8_t> rgba(image.rgb.size() / 3 * 4);
  const size_t corner = 4 * (size_t{1} * frame.y_offset * image.width + frame.x_offset);
  const bool decoded = WebPDecodeRGBAInto(frame.fragment.bytes, frame.fragment.size, &rgba[corner],
                                          rgba.size() - corner, 4 * image.width) != nullptr;
  WebPDemuxReleaseIterator(&frame);
  if (!decoded) return Damaged("its pixels are malformed");
  BlendOntoWhite(rgba.data(), image);
  return absl::OkStatus();
}

}  // namespace

const Codec kWebpCodec = {"WebP", ReadWebpHeader, DecodeWebp};

}  // namespace cohort
