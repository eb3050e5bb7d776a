#include "model/config/qwen_vl.h"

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

// What both generations share.
TowerShape ParseTower(const Fields& fields, int output_size) {
  const TowerShape tower = {
      .depth = fields.Size("depth", /*most=*/1024),
      .hidden_size = fields.Size("hidden_size"),
      .intermediate_size = fields.Size("intermediate_size"),
      .num_heads = fields.Size("num_heads"),
      .patch_size = fields.Size("patch_size", /*most=*/256),
      .temporal_patch_size = fields.Size("temporal_patch_size", /*most=*/16),
      .merge_size = fields.Size("spatial_merge_size", /*most=*/16),
      .output_size = output_size,
  };
  if (tower.hidden_size % (4 * tower.num_heads) != 0)
    throw ConfigError("vision_config: hidden_size is no multiple of four times num_heads");
  return tower;
}

VisionFamily::TokenIds ParseIds(const Fields& top) {
  const auto id = [&](const char* name) { return top.Get<int32_t>(name); };
  return {id("image_token_id"),
          id("video_token_id"),
          {id("vision_start_token_id"), id("vision_end_token_id")}};
}

}  // namespace

std::shared_ptr<const VisionFamily> QwenVl::ParseQwen3(const Fields& top, int output_size) {
  const Fields fields(top.Get<Json>("vision_config"));
  fields.Require("hidden_act", "gelu_pytorch_tanh");
  TowerShape tower = ParseTower(fields, output_size);
  tower.num_position_embeddings = fields.Size("num_position_embeddings");
  const int64_t side = std::lround(std::sqrt(tower.num_position_embeddings));
  if (side * side != tower.num_position_embeddings) {
    throw ConfigError("vision_config: num_position_embeddings is no square number");
  }
  if (top.Get<std::string>("model_type") == "qwen3_vl")
    tower.deepstack_blocks = fields.Get<std::vector<int>>("deepstack_visual_indexes");
  int previous = -1;
  for (const int block : tower.deepstack_blocks) {
    if (block <= previous || block >= tower.depth) {
      throw ConfigError("vision_config: deepstack_visual_indexes must rise and stay under depth");
    }
    previous = block;
  }
  return std::make_shared<QwenVl>(tower, ParseIds(top));
}

std::shared_ptr<const VisionFamily> QwenVl::ParseQwen25(const Fields& top, int output_size) {
  Json merged = Json::parse(R"({
      "depth": 32, "intermediate_size": 3420, "num_heads": 16, "patch_size": 14,
      "temporal_patch_size": 2, "spatial_merge_size": 2, "window_size": 112,
      "fullatt_block_indexes": [7, 15, 23, 31]})");
  merged.update(Fields(top.Get<Json>("vision_config")).json());
  const Fields fields(std::move(merged));
  fields.Require("hidden_act", "silu");
  TowerShape tower = ParseTower(fields, output_size);
  tower.kind = TowerShape::Kind::kQwen25;
  tower.window = fields.Size("window_size") / tower.cell();
  if (tower.window == 0) throw ConfigError("vision_config: window_size is under one token's side");
  tower.full_blocks = fields.Get<std::vector<int>>("fullatt_block_indexes");
  return std::make_shared<QwenVl>(tower, ParseIds(top));
}

PixelLimits QwenVl::Limits(const Json& processor) const {
  // As published.
  PixelLimits limits =
      is_qwen3() ? PixelLimits{65'536, 16'777'216} : PixelLimits{3'136, 12'845'056};
  if (processor.contains("size")) {
    // These are areas, whatever their names say.
    ReadBound(processor["size"], "shortest_edge", limits.least);
    ReadBound(processor["size"], "longest_edge", limits.most);
  }
  ReadBound(processor, "min_pixels", limits.least);
  ReadBound(processor, "max_pixels", limits.most);
  return limits;
}

absl::StatusOr<ImageSize> QwenVl::Fit(ImageSize size, PixelLimits limits) const {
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

int64_t QwenVl::MostTokens(PixelLimits limits) const {
  // A picture that grows has each side rounded up, and a strip that shrinks stays one cell high.
  const double least = static_cast<double>(limits.least) / (cell() * cell());
  const double grown = least + std::sqrt(least * (kMaxAspectRatio + 3)) + 2;
  return std::max(
      {limits.most / (cell() * cell()), static_cast<int64_t>(grown), int64_t{kMaxAspectRatio}});
}

int64_t QwenVl::AddPositions(ImageSize fitted, int64_t first,
                             std::vector<int64_t>& positions) const {
  const int rows = fitted.height / cell(), columns = fitted.width / cell();
  for (int token = 0; token < rows * columns; ++token) {
    positions.insert(positions.end(), {first, first + token / columns, first + token % columns});
  }
  return first + std::max(rows, columns);
}

std::vector<LinearSite> QwenVl::Sites() const {
  const int width = tower().hidden_size, inner = tower().intermediate_size;
  std::vector<LinearSite> sites;
  const auto add = [&](const char* group, const std::string& parent, int inputs,
                       std::vector<LinearSite::Module> modules) {
    sites.push_back({"model.visual." + parent, inputs, std::move(modules), /*bias=*/true, group});
  };
  for (int i = 0; i < tower().depth; ++i) {
    const std::string block = absl::StrCat("blocks.", i, ".");
    add("vision", block + "attn.", width, {{"qkv", 3 * width}});
    add("vision", block + "attn.", width, {{"proj", width}});
    if (is_qwen3()) {
      add("vision", block + "mlp.", width, {{"linear_fc1", inner}});
    } else {
      add("vision", block + "mlp.", width, {{"gate_proj", inner}, {"up_proj", inner}});
    }
    add("vision", block + "mlp.", inner, {{is_qwen3() ? "linear_fc2" : "down_proj", width}});
  }
  const int joined = width * tower().patches_per_token();
  for (int i = 0; i < features(); ++i) {
    const std::string merger =
        i == 0 ? "merger." : absl::StrCat("deepstack_merger_list.", i - 1, ".");
    add("merger", merger, joined, {{is_qwen3() ? "linear_fc1" : "mlp.0", joined}});
    add("merger", merger, joined, {{is_qwen3() ? "linear_fc2" : "mlp.2", tower().output_size}});
  }
  return sites;
}

}  // namespace cohort
