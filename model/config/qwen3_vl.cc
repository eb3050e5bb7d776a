#include "model/config/qwen3_vl.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

constexpr int kMaxAspectRatio = 200;

void ReadBound(const Json& object, const char* name, int64_t& bound) {
  if (object.contains(name) && object[name].is_number() && object[name] >= 1) bound = object[name];
}

void CheckTower(const Qwen3Vl::Tower& tower) {
  if (tower.hidden_size % (4 * tower.num_heads) != 0) {
    throw ConfigError("vision_config: hidden_size is no multiple of four times num_heads");
  }
  const int64_t side = std::lround(std::sqrt(tower.num_position_embeddings));
  if (side * side != tower.num_position_embeddings) {
    throw ConfigError("vision_config: num_position_embeddings is no square number");
  }
  int previous = -1;
  for (const int block : tower.deepstack_blocks) {
    if (block <= previous || block >= tower.depth) {
      throw ConfigError("vision_config: deepstack_visual_indexes must rise and stay under depth");
    }
    previous = block;
  }
}

}  // namespace

std::shared_ptr<const VisionFamily> Qwen3Vl::Parse(const Fields& top, int output_size) {
  const Fields fields(top.Get<Json>("vision_config"));
  fields.Require("hidden_act", "gelu_pytorch_tanh");
  const Tower tower = {
      .depth = fields.Size("depth", /*most=*/1024),
      .hidden_size = fields.Size("hidden_size"),
      .intermediate_size = fields.Size("intermediate_size"),
      .num_heads = fields.Size("num_heads"),
      .patch_size = fields.Size("patch_size", /*most=*/256),
      .temporal_patch_size = fields.Size("temporal_patch_size", /*most=*/16),
      .merge_size = fields.Size("spatial_merge_size", /*most=*/16),
      .num_position_embeddings = fields.Size("num_position_embeddings"),
      .deepstack_blocks = fields.Get<std::vector<int>>("deepstack_visual_indexes"),
      .output_size = output_size,
  };
  CheckTower(tower);
  const auto id = [&](const char* name) { return top.Get<int32_t>(name); };
  return std::make_shared<Qwen3Vl>(
      tower, TokenIds{id("image_token_id"),
                      id("video_token_id"),
                      {id("vision_start_token_id"), id("vision_end_token_id")}});
}

PixelLimits Qwen3Vl::Limits(const Json& processor) const {
  PixelLimits limits = {65'536, 16'777'216};  // As published.
  if (processor.contains("size")) {
    // These are areas, whatever their names say.
    ReadBound(processor["size"], "shortest_edge", limits.least);
    ReadBound(processor["size"], "longest_edge", limits.most);
  }
  ReadBound(processor, "min_pixels", limits.least);
  ReadBound(processor, "max_pixels", limits.most);
  return limits;
}

absl::StatusOr<ImageSize> Qwen3Vl::Fit(ImageSize size, PixelLimits limits) const {
  const auto [shorter, longer] = std::minmax(size.width, size.height);
  if (longer > int64_t{kMaxAspectRatio} * shorter) {
    return InputError("at ", size.width, "x", size.height, " its aspect ratio is over ",
                      kMaxAspectRatio, ", the most that the model takes. Crop or pad it.");
  }
  // The order of the operations is the processor's, so that the roundings agree.
  const double area = static_cast<double>(size.pixels());
  double width = std::nearbyint(static_cast<double>(size.width) / cell()) * cell();
  double height = std::nearbyint(static_cast<double>(size.height) / cell()) * cell();
  if (width * height > static_cast<double>(limits.most)) {
    const double shrink = std::sqrt(area / static_cast<double>(limits.most));
    width = std::max(std::floor(size.width / shrink / cell()), 1.0) * cell();
    height = std::max(std::floor(size.height / shrink / cell()), 1.0) * cell();
  } else if (width * height < static_cast<double>(limits.least)) {
    const double grow = std::sqrt(static_cast<double>(limits.least) / area);
    width = std::ceil(size.width * grow / cell()) * cell();
    height = std::ceil(size.height * grow / cell()) * cell();
  }
  if (width * height > kMaxImagePixels) {
    return InputError("it would be resized to over ", WithCommas(kMaxImagePixels),
                      " pixels. Lower min_pixels or max_pixels.");
  }
  return ImageSize{static_cast<int>(width), static_cast<int>(height)};
}

int64_t Qwen3Vl::MostTokens(PixelLimits limits) const {
  // A picture that grows has each side rounded up, and a strip that shrinks stays one cell high.
  const double least = static_cast<double>(limits.least) / (cell() * cell());
  const double grown = least + std::sqrt(least * (kMaxAspectRatio + 3)) + 2;
  return std::max(
      {limits.most / (cell() * cell()), static_cast<int64_t>(grown), int64_t{kMaxAspectRatio}});
}

int64_t Qwen3Vl::AddPositions(ImageSize fitted, int64_t first,
                              std::vector<int64_t>& positions) const {
  const int rows = fitted.height / cell(), columns = fitted.width / cell();
  for (int token = 0; token < rows * columns; ++token) {
    positions.insert(positions.end(), {first, first + token / columns, first + token % columns});
  }
  return first + std::max(rows, columns);
}

double Qwen3Vl::BlockWeights() const {
  return tower_.hidden_size * (4.0 * tower_.hidden_size + 2.0 * tower_.intermediate_size);
}

double Qwen3Vl::MergerWeights() const {
  const double joined = tower_.hidden_size * PatchesPerToken();
  return features() * joined * (joined + tower_.output_size);
}

double Qwen3Vl::Weights() const {
  const double width = tower_.hidden_size;
  const double vectors = tower_.depth * (9 * width + tower_.intermediate_size) +
                         features() * 4 * width * PatchesPerToken();
  const double patch = 3.0 * tower_.temporal_patch_size * tower_.patch_size * tower_.patch_size;
  return tower_.depth * BlockWeights() + MergerWeights() + vectors +
         width * (patch + 2.0 * tower_.num_position_embeddings);
}

double Qwen3Vl::Flops(double tokens) const {
  const double patches = tokens * PatchesPerToken();
  const double block = 2 * BlockWeights() + 4 * patches * tower_.hidden_size;
  return patches * tower_.depth * block + tokens * 2 * MergerWeights();
}

double Qwen3Vl::WorkBytes(double tokens, double value, bool twins) const {
  const double width = tower_.hidden_size, pixels = 3.0 * tower_.patch_size * tower_.patch_size;
  const double embedding =
      pixels * (2 + 2 * sizeof(float) + 3 * value) + width * (value + 2 * sizeof(float));
  const double block =
      value * (10 * width + tower_.intermediate_size) + (twins ? 8 * width * sizeof(float) : 0);
  return tokens * PatchesPerToken() * std::max(embedding, block);
}

}  // namespace cohort
