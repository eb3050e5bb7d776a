#include <csetjmp>
#include <cstdio>
#include <vector>

// These need FILE, and each other in this order.
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "absl/strings/match.h"
#include "data/image/codec.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// Each scan of a progressive file is a pass over the whole picture. Encoders write about ten.
constexpr int kMaxScans = 500;

class JpegReader {
 public:
  explicit JpegReader(absl::string_view file) : file_(file) {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = Fail;
    errors_.emit_message = Warn;
    progress_.progress_monitor = LimitScans;
  }
  JpegReader(const JpegReader&) = delete;
  ~JpegReader() { jpeg_destroy_decompress(&info_); }

  // Reads the header and calls `step`. An error in libjpeg jumps out of `step`, which therefore
  // must hold no object with a destructor while it calls libjpeg.
  template <typename Step>
  absl::Status Run(Step step) {
    if (setjmp(jump_) != 0) return Error();
    jpeg_create_decompress(&info_);
    info_.progress = &progress_;
    jpeg_mem_src(&info_, AsBytes(file_), file_.size());
    jpeg_save_markers(&info_, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(&info_, TRUE);
    step(info_);
    return absl::OkStatus();
  }

 private:
  static JpegReader& Of(j_common_ptr info) { return *static_cast<JpegReader*>(info->client_data); }

  [[noreturn]] static void Fail(j_common_ptr info) { std::longjmp(Of(info).jump_, 1); }

  // After these warnings libjpeg would make up the missing part of the picture.
  static void Warn(j_common_ptr info, int level) {
    const int code = info->err->msg_code;
    if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER ||
                      code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC)) {
      Fail(info);
    }
  }

  static void LimitScans(j_common_ptr info) {
    if (Of(info).info_.input_scan_number > kMaxScans) Fail(info);
  }

  absl::Status Error() {
    if (info_.input_scan_number > kMaxScans) return InputError("has over ", kMaxScans, " scans");
    if (errors_.msg_code == JWRN_JPEG_EOF) return CutShort();
    char message[JMSG_LENGTH_MAX];
    errors_.format_message(reinterpret_cast<j_common_ptr>(&info_), message);
    return Damaged(message);
  }

  absl::string_view file_;
  jpeg_decompress_struct info_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf jump_;
};

absl::StatusOr<ImageHeader> ReadJpegHeader(absl::string_view file) {
  JpegReader reader(file);
  ImageHeader header;
  absl::string_view exif;
  absl::string_view scans;
  RETURN_IF_ERROR(reader.Run([&](jpeg_decompress_struct& info) {
    header.size = {static_cast<int>(info.image_width), static_cast<int>(info.image_height)};
    scans = file.substr(file.size() - info.src->bytes_in_buffer);
    for (jpeg_saved_marker_ptr marker = info.marker_list; marker; marker = marker->next) {
      const absl::string_view data(reinterpret_cast<char*>(marker->data), marker->data_length);
      if (exif.empty() && absl::StartsWith(data, "Exif")) exif = data;
    }
  }));
  // Coded data never holds the end marker's two bytes. A thumbnail's end comes before `scans`.
  if (scans.rfind("\xFF\xD9") == absl::string_view::npos) return CutShort();
  if (!exif.empty()) header.orientation = ExifOrientation(exif);
  return header;
}

// Returns whether the output has four inks, not three colours.
bool Start(jpeg_decompress_struct& info) {
  const bool inks = info.num_components == 4;
  info.out_color_space = inks ? JCS_CMYK : JCS_RGB;
  jpeg_start_decompress(&info);
  return inks;
}

absl::Status DecodeJpeg(absl::string_view file, RgbImage& image) {
  std::vector<uint8_t> cmyk(size_t{4} * image.width);
  return JpegReader(file).Run([&](jpeg_decompress_struct& info) {
    const bool inks = Start(info);
    while (info.output_scanline < info.output_height) {
      uint8_t* const out = &image.rgb[size_t{3} * image.width * info.output_scanline];
      JSAMPROW line = inks ? cmyk.data() : out;
      jpeg_read_scanlines(&info, &line, 1);
      // JPEG files store inks inverted, so that 255 is none.
      for (int x = 0; inks && x < image.width; ++x) {
        for (int c = 0; c < 3; ++c) out[3 * x + c] = Multiply255(line[4 * x + c], line[4 * x + 3]);
      }
    }
  });
}

// At an eighth of the size all the coded data is still read, but little else is done.
absl::Status VerifyJpeg(absl::string_view file) {
  std::vector<uint8_t> buffer(4 * (JPEG_MAX_DIMENSION / 8 + 1));
  return JpegReader(file).Run([&](jpeg_decompress_struct& info) {
    info.scale_num = 1;
    info.scale_denom = 8;
    Start(info);
    JSAMPROW line = buffer.data();
    while (info.output_scanline < info.output_height) jpeg_read_scanlines(&info, &line, 1);
  });
}

}  // namespace

const Codec kJpegCodec = {"JPEG", ReadJpegHeader, DecodeJpeg, VerifyJpeg};

}  // namespace cohort
