#include "model/config/gemma3_vision.h"

#include <cmath>

#include "runtime/base/status.h"

namespace cohort {

std::shared_ptr<const VisionFamily> Gemma3Vision::Parse(const Fields& top, int output_size) {
  Json merged = Json::parse(R"({
      "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
      "num_attention_heads": 12, "image_size": 224, "patch_size": 16})");
  merged.update(Fields(top.Get<Json>("vision_config")).json());
  const Fields fields(std::move(merged));
  fields.Require("hidden_act", "gelu_pytorch_tanh");
  const int side = fields.Size("image_size", /*most=*/8192);
  const int patch = fields.Size("patch_size", /*most=*/256);
  const int tokens = top.Has("mm_tokens_per_image") ? top.Size("mm_tokens_per_image") : 256;
  const auto across = static_cast<int>(std::lround(std::sqrt(tokens)));
  const TowerShape tower = {.kind = TowerShape::Kind::kSiglip,
                            .depth = fields.Size("num_hidden_layers", /*most=*/1024),
                            .hidden_size = fields.Size("hidden_size"),
                            .intermediate_size = fields.Size("intermediate_size"),
                            .num_heads = fields.Size("num_attention_heads"),
                            .patch_size = patch,
                            .merge_size = side / patch / across,
                            .num_position_embeddings = (side / patch) * (side / patch),
                            .norm_epsilon = fields.Get("layer_norm_eps", 1e-6),
                            .output_size = output_size};
  if (across * across != tokens || tower.cell() * across != side)
    throw ConfigError("mm_tokens_per_image does not divide the patches into equal squares");
  if (tower.hidden_size % tower.num_heads != 0)
    throw ConfigError("vision_config: hidden_size is no multiple of num_attention_heads");
  const TokenIds ids = {
      .image = top.Get("image_token_index", 262'144),
      .markers = {top.Get("boi_token_index", 255'999), top.Get("eoi_token_index", 256'000)}};
  return std::make_shared<Gemma3Vision>(tower, ids, side);
}

absl::StatusOr<ImageSize> Gemma3Vision::Fit(ImageSize, PixelLimits limits) const {
  if (limits.least <= size_.pixels() && size_.pixels() <= limits.most) return size_;
  return InputError("the model takes every image at ", size_.width, "x", size_.height,
                    ". Remove min_pixels and max_pixels.");
}

int64_t Gemma3Vision::AddPositions(ImageSize fitted, int64_t first,
                                   std::vector<int64_t>& positions) const {
  for (int64_t i = 0; i < Tokens(fitted); ++i) positions.insert(positions.end(), 3, first + i);
  return first + Tokens(fitted);
}

// The projector is a bare matrix, which PEFT does not adapt either.
std::vector<LinearSite> Gemma3Vision::Sites() const {
  const int width = tower().hidden_size, inner = tower().intermediate_size;
  std::vector<LinearSite> sites;
  for (int i = 0; i < tower().depth; ++i) {
    const auto add = [&](const char* parent, int inputs, std::vector<LinearSite::Module> modules) {
      sites.push_back({absl::StrCat("model.vision_tower.encoder.layers.", i, parent), inputs,
                       std::move(modules), /*bias=*/true, "vision"});
    };
    add(".self_attn.", width, {{"q_proj", width}, {"k_proj", width}, {"v_proj", width}});
    add(".self_attn.", width, {{"out_proj", width}});
    add(".mlp.", width, {{"fc1", inner}});
    add(".mlp.", inner, {{"fc2", width}});
  }
  return sites;
}

std::vector<std::pair<std::string, std::string>> Gemma3Vision::Spellings() const {
  return {{"model.vision_tower.vision_model.", "model.vision_tower."},
          {"vision_tower.vision_model.", "model.vision_tower."},
          {"vision_tower.", "model.vision_tower."},
          {"multi_modal_projector.", "model.multi_modal_projector."}};
}

}  // namespace cohort
