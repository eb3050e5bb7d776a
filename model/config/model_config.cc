#include "model/config/model_config.h"

#include <algorithm>
#include <cmath>

#include "model/config/families.h"
#include "model/config/fields.h"
#include "model/config/gemma3_vision.h"
#include "model/config/layers.h"
#include "model/config/qwen_vl.h"
#include "runtime/base/files.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

void AddEndTokens(const Fields& fields, std::vector<int32_t>& ids) {
  if (!fields.Has("eos_token_id")) return;
  const auto listed = fields.json()["eos_token_id"].is_array()
                          ? fields.Get<std::vector<int32_t>>("eos_token_id")
                          : std::vector{fields.Get<int32_t>("eos_token_id")};
  for (const int32_t id : listed) {
    if (std::ranges::find(ids, id) == ids.end()) ids.push_back(id);
  }
}

void ParseDecoder(const Fields& text, ModelConfig& config) {
  config.vocab_size = text.Size("vocab_size");
  config.hidden_size = text.Size("hidden_size");
  config.num_heads = text.Size("num_attention_heads", /*most=*/1024);
  config.num_kv_heads =
      text.Has("num_key_value_heads") ? text.Size("num_key_value_heads") : config.num_heads;
  config.head_dim = text.Get("head_dim", config.hidden_size / config.num_heads);
  config.max_positions = text.Get("max_position_embeddings", 32768);
  config.norm_epsilon = text.Get("rms_norm_eps", 1e-6F);
  config.attention_scale =
      1 / std::sqrt(text.Get("query_pre_attn_scalar", static_cast<float>(config.head_dim)));
  config.attention_softcap = text.Get("attn_logit_softcapping", 0.0F);
  config.logit_softcap = text.Get("final_logit_softcapping", 0.0F);
  config.output_bias = text.Get("attention_bias", false);
  config.qkv_bias = config.output_bias || text.Get("cohort_qkv_bias", false);
  config.mlp_bias = text.Get("mlp_bias", false);
  config.qk_norm = text.Get("cohort_qk_norm", false);
  config.norm_offset = text.Get("cohort_norm_offset", 0.0F);
  config.attention_gate = text.Get("cohort_attention_gate", false);
  // "vision" is for images alone.
  if (const Json both = text.Get<Json>("use_bidirectional_attention", false);
      both != false && both != "vision") {
    throw ConfigError("the model attends in both directions, so it cannot generate text");
  }
  if (text.Get("cohort_gemma", false)) {
    text.Require("hidden_activation", "gelu_pytorch_tanh");
    config.gelu = config.output_norms = true;
    config.embedding_scale = std::sqrt(static_cast<float>(config.hidden_size));
  } else {
    text.Require("hidden_act", "silu");
  }
  if (!text.Get("is_causal", true))
    throw ConfigError("is_causal is false, so it cannot generate text");
  ParseLayers(text, config);
}

std::shared_ptr<const VisionFamily> ParseVision(const Fields& top, const std::string& tower,
                                                int width) {
  if (tower == "qwen3_vl") return QwenVl::ParseQwen3(top, width);
  if (tower == "qwen2_5_vl") return QwenVl::ParseQwen25(top, width);
  return tower == "gemma3" && top.Has("vision_config") ? Gemma3Vision::Parse(top, width) : nullptr;
}

ModelConfig Parse(const Fields& top) {
  ModelConfig config;
  config.model_type = top.Get<std::string>("model_type");
  const Fields family(FamilyDefaults(config.model_type));
  if (top.Has("quantization_config")) config.quantization = Quantization::Parse(top.json());
  Json merged = Fields(top.Get<Json>("text_config", top.json())).json();
  for (const auto& [name, value] : family.json().items()) merged.emplace(name, Json(value));
  const Fields text(std::move(merged));
  ParseDecoder(text, config);
  config.tied_embeddings = top.Get("tie_word_embeddings", text.Get("tie_word_embeddings", false));
  AddEndTokens(top, config.end_token_ids);
  AddEndTokens(text, config.end_token_ids);
  config.tensor_prefix = family.Get("cohort_tensor_prefix", config.tensor_prefix);
  config.module_prefix = family.Get("cohort_module_prefix", config.module_prefix);
  config.optional_tensors = family.Get("cohort_optional_tensors", config.optional_tensors);
  // Some checkpoints keep these where nothing reads them.
  for (int i = 0; i < std::ssize(config.layers); ++i) {
    if (!config.layers[i].kv_layer) continue;
    for (const char* name : {"k_", "v_"})
      config.optional_tensors.push_back(absl::StrCat(".layers.", i, ".self_attn.", name));
  }
  config.vision = ParseVision(top, family.Get<std::string>("cohort_tower", ""), config.hidden_size);
  return config;
}

}  // namespace

absl::StatusOr<ModelConfig> ParseModelConfig(const Json& config) {
  try {
    return Parse(Fields(config));
  } catch (const ConfigError& error) {
    return InputError(error.what());
  }
}

absl::StatusOr<ModelConfig> LoadModelConfig(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  if (IsFile(folder / "adapter_config.json")) {
    return InputError(
        folder.string(), " holds an adapter",
        IsFile(path) ? " beside its weights" : ", not a model",
        ". Give a folder with the base alone as `model`, and this one as `lora.init_from`.");
  }
  ASSIGN_OR_RETURN(const Json json, ReadJsonFile(path));
  absl::StatusOr<ModelConfig> config = ParseModelConfig(json);
  if (!config.ok()) return WithContext(config.status(), path.string());
  if (const fs::path generation = folder / "generation_config.json"; IsFile(generation)) {
    ASSIGN_OR_RETURN(Json settings, ReadJsonFile(generation));
    try {
      AddEndTokens(Fields(std::move(settings)), config->end_token_ids);
    } catch (const ConfigError& error) {
      return InputError(generation.string(), ": ", error.what());
    }
  }
  return config;
}

}  // namespace cohort
