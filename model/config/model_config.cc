#include "model/config/model_config.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "model/config/fields.h"
#include "model/config/qwen3_vl.h"
#include "model/config/rope.h"
#include "runtime/base/files.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

struct Family {
  const char* model_type;
  const char* name;
  // What transformers assumes for a field that config.json leaves out. The fields that start with
  // "cohort_" stand for what transformers hard-codes in the family's modelling code.
  const char* defaults;
};

constexpr const char* kGemma3Defaults = R"({
    "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
    "max_position_embeddings": 131072, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
    "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6,
    "rope_local_base_freq": 1e4, "cohort_gemma": true, "cohort_qk_norm": true})";

constexpr Family kFamilies[] = {
    {"llama", "Llama 3 and SmolLM2", R"({"max_position_embeddings": 2048})"},
    {"qwen2", "Qwen2.5", R"({"max_window_layers": 28, "cohort_qkv_bias": true})"},
    {"qwen3", "Qwen3", R"({"max_window_layers": 28, "head_dim": 128, "cohort_qk_norm": true})"},
    {"qwen3_vl", "Qwen3-VL", R"({"head_dim": 128, "rope_theta": 5e5, "cohort_qk_norm": true})"},
    {"gemma2", "Gemma 2", R"({
         "head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": true,
         "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 2,
         "attn_logit_softcapping": 50, "final_logit_softcapping": 30, "cohort_gemma": true})"},
    {"gemma3_text", "Gemma 3", kGemma3Defaults},
    {"gemma3", "Gemma 3 with its tower left out", kGemma3Defaults},
};

const Family& FindFamily(const std::string& model_type) {
  for (const Family& family : kFamilies) {
    if (model_type == family.model_type) return family;
  }
  const auto describe = [](std::string* out, const Family& family) {
    absl::StrAppend(out, family.model_type, " (", family.name, ")");
  };
  throw ConfigError("the architecture '", model_type,
                    "' is not supported. These are: ", absl::StrJoin(kFamilies, ", ", describe));
}

void AddEndTokens(const Fields& fields, std::vector<int32_t>& ids) {
  if (!fields.Has("eos_token_id")) return;
  const auto listed = fields.json()["eos_token_id"].is_array()
                          ? fields.Get<std::vector<int32_t>>("eos_token_id")
                          : std::vector{fields.Get<int32_t>("eos_token_id")};
  for (const int32_t id : listed) {
    if (std::ranges::find(ids, id) == ids.end()) ids.push_back(id);
  }
}

bool Slides(const Fields& text, int layer) {
  if (text.Has("layer_types")) {
    const auto types = text.Get<std::vector<std::string>>("layer_types");
    if (layer >= std::ssize(types)) throw ConfigError("layer_types has too few entries");
    if (types[layer] != "sliding_attention" && types[layer] != "full_attention") {
      throw ConfigError("the layer type '", types[layer], "' is not supported");
    }
    return types[layer] == "sliding_attention";
  }
  if (text.Get("cohort_gemma", false))
    return (layer + 1) % text.Size("sliding_window_pattern") != 0;
  return text.Get("use_sliding_window", false) && layer >= text.Get("max_window_layers", 0);
}

void ParseLayers(const Fields& text, ModelConfig& config) {
  config.ropes.push_back(ParseRope(text, /*sliding=*/false, config));
  const bool two_ropes = text.Has("rope_local_base_freq");
  if (two_ropes) config.ropes.push_back(ParseRope(text, /*sliding=*/true, config));
  config.layers.resize(text.Size("num_hidden_layers", /*most=*/1024));
  for (int i = 0; i < std::ssize(config.layers); ++i) {
    if (Slides(text, i)) config.layers[i] = {text.Size("sliding_window"), two_ropes ? 1 : 0};
  }
}

void ParseDecoder(const Fields& text, ModelConfig& config) {
  config.vocab_size = text.Size("vocab_size");
  config.hidden_size = text.Size("hidden_size");
  config.intermediate_size = text.Size("intermediate_size");
  config.num_heads = text.Size("num_attention_heads", /*most=*/1024);
  config.num_kv_heads =
      text.Has("num_key_value_heads") ? text.Size("num_key_value_heads") : config.num_heads;
  config.head_dim = text.Get("head_dim", config.hidden_size / config.num_heads);
  if (config.num_heads % config.num_kv_heads != 0) {
    throw ConfigError("num_attention_heads is no multiple of num_key_value_heads");
  }
  if (config.head_dim <= 0 || config.head_dim > 1024 || config.head_dim % 2 != 0) {
    throw ConfigError("head_dim is ", config.head_dim, ", but must be even and at most 1,024");
  }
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
  if (text.Get("use_bidirectional_attention", false)) {
    throw ConfigError("the model attends in both directions, so it cannot generate text");
  }
  if (text.Get("cohort_gemma", false)) {
    text.Require("hidden_activation", "gelu_pytorch_tanh");
    config.gelu = config.output_norms = true;
    config.norm_offset = 1;
    config.embedding_scale = std::sqrt(static_cast<float>(config.hidden_size));
  } else {
    text.Require("hidden_act", "silu");
  }
  if (!text.Get("is_causal", true))
    throw ConfigError("is_causal is false, so it cannot generate text");
  ParseLayers(text, config);
}

ModelConfig Parse(const Fields& top) {
  ModelConfig config;
  config.model_type = top.Get<std::string>("model_type");
  const Family& family = FindFamily(config.model_type);
  if (top.Has("quantization_config"))
    config.quantization = Quantization::Parse(top.Get<Json>("quantization_config"));
  Json merged = Json::parse(family.defaults);
  merged.update(Fields(top.Get<Json>("text_config", top.json())).json());
  const Fields text(std::move(merged));
  ParseDecoder(text, config);
  config.tied_embeddings = top.Get("tie_word_embeddings", text.Get("tie_word_embeddings", false));
  AddEndTokens(top, config.end_token_ids);
  AddEndTokens(text, config.end_token_ids);
  if (config.model_type == "qwen3_vl") {
    config.vision = Qwen3Vl::Parse(top, config.hidden_size);
    config.tensor_prefix = config.module_prefix = "model.language_model.";
  } else if (config.model_type == "gemma3") {
    config.tensor_prefix = "language_model.model.";
    config.module_prefix = "model.language_model.";
  }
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
