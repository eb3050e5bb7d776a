#include "data/image/sizing.h"

#include <algorithm>
#include <cmath>

#include "model/config/image_processor.h"
#include "runtime/base/files.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

constexpr int kMaxAspectRatio = 200;

void ReadBound(const Json& object, const char* name, int64_t& bound) {
  if (object.contains(name) && object[name].is_number() && object[name] >= 1) bound = object[name];
}

}  // namespace

absl::StatusOr<ImageSize> ImageSizing::Fit(ImageSize size) const {
  const auto [shorter, longer] = std::minmax(size.width, size.height);
  if (longer > int64_t{kMaxAspectRatio} * shorter) {
    return InputError("at ", size.width, "x", size.height, " its aspect ratio is over ",
                      kMaxAspectRatio, ", the most that the model takes. Crop or pad it.");
  }
  // The order of the operations is the processor's, so that the roundings agree.
  const double area = static_cast<double>(size.pixels());
  double width = std::nearbyint(static_cast<double>(size.width) / cell) * cell;
  double height = std::nearbyint(static_cast<double>(size.height) / cell) * cell;
  if (width * height > static_cast<double>(max_pixels)) {
    const double shrink = std::sqrt(area / static_cast<double>(max_pixels));
    width = std::max(std::floor(size.width / shrink / cell), 1.0) * cell;
    height = std::max(std::floor(size.height / shrink / cell), 1.0) * cell;
  } else if (width * height < static_cast<double>(min_pixels)) {
    const double grow = std::sqrt(static_cast<double>(min_pixels) / area);
    width = std::ceil(size.width * grow / cell) * cell;
    height = std::ceil(size.height * grow / cell) * cell;
  }
  if (width * height > kMaxImagePixels) {
    return InputError("it would be resized to over ", WithCommas(kMaxImagePixels),
                      " pixels. Lower min_pixels or max_pixels.");
  }
  return ImageSize{static_cast<int>(width), static_cast<int>(height)};
}

int64_t ImageSizing::MostTokens() const {
  // A picture that grows has each side rounded up, and a strip that shrinks stays one cell high.
  const double least = static_cast<double>(min_pixels) / (cell * cell);
  const double grown = least + std::sqrt(least * (kMaxAspectRatio + 3)) + 2;
  return std::max(
      {max_pixels / (cell * cell), static_cast<int64_t>(grown), int64_t{kMaxAspectRatio}});
}

absl::StatusOr<ImageSizing> LoadImageSizing(const fs::path& model_folder, int cell) {
  ASSIGN_OR_RETURN(const Json config, ReadImageProcessor(model_folder));
  ImageSizing sizing = {.cell = cell};
  if (config.contains("size")) {
    // These are areas, whatever their names say.
    ReadBound(config["size"], "shortest_edge", sizing.min_pixels);
    ReadBound(config["size"], "longest_edge", sizing.max_pixels);
  }
  ReadBound(config, "min_pixels", sizing.min_pixels);
  ReadBound(config, "max_pixels", sizing.max_pixels);
  return sizing;
}

}  // namespace cohort
