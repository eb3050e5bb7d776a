#include "model/config/families.h"

#include "absl/strings/str_join.h"
#include "model/config/fields.h"

namespace cohort {
namespace {

struct Family {
  const char* model_type;
  const char* name;
  std::vector<const char*> defaults;  // JSON objects, of which a later one wins.
};

constexpr const char* kNested = R"({
    "cohort_tensor_prefix": "model.language_model.",
    "cohort_module_prefix": "model.language_model."})";
constexpr const char* kQwen3Tower = R"({"cohort_tower": "qwen3_vl"})";

constexpr const char* kQwen35 = R"({
    "head_dim": 256, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10],
    "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    "cohort_qk_norm": true, "cohort_norm_offset": 1, "cohort_attention_gate": true,
    "cohort_mrope": "interleaved", "cohort_tensor_prefix": "model.language_model.",
    "cohort_optional_tensors": ["mtp."]})";
constexpr const char* kQwen35Text = R"({"cohort_optional_tensors": ["mtp.", "model.visual."]})";
constexpr const char* kQwen35Mixture = R"({
    "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512, "cohort_mixture": "with a shared expert"})";

constexpr const char* kGemma = R"({
    "head_dim": 256, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
    "sliding_window": 4096, "cohort_gemma": true, "cohort_norm_offset": 1})";
constexpr const char* kGemma3 = R"({
    "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131072,
    "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
    "cohort_qk_norm": true})";
constexpr const char* kGemma4 = R"({
    "vocab_size": 262144, "num_hidden_layers": 30, "query_pre_attn_scalar": 1,
    "sliding_window": 512, "global_head_dim": 512, "hidden_size_per_layer_input": 256,
    "rope_parameters": {
      "sliding_attention": {},
      "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    "cohort_gemma4": true, "cohort_norm_offset": 0,
    "cohort_optional_tensors": ["vision_tower.", "audio_tower.", "embed_vision.", "embed_audio."]})";

std::vector<Family> Families() {
  return {
      {"llama", "Llama 3 and SmolLM2", {R"({"max_position_embeddings": 2048})"}},
      {"qwen2", "Qwen2.5", {R"({"max_window_layers": 28, "cohort_qkv_bias": true})"}},
      {"qwen2_5_vl", "Qwen2.5-VL", {kNested, R"({
           "max_window_layers": 80, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
           "mrope_section": [16, 24, 24], "cohort_qkv_bias": true, "cohort_mrope": "in sections",
           "cohort_tensor_prefix": "model.", "cohort_tower": "qwen2_5_vl"})"}},
      {"qwen3", "Qwen3", {R"({"max_window_layers": 28, "head_dim": 128, "cohort_qk_norm": true})"}},
      {"qwen3_moe", "Qwen3 with experts", {R"({
           "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
           "cohort_qk_norm": true, "cohort_mixture": "plain"})"}},
      {"qwen3_vl", "Qwen3-VL", {kNested, kQwen3Tower, R"({
           "head_dim": 128, "rope_theta": 5e5, "mrope_section": [24, 20, 20],
           "cohort_qk_norm": true, "cohort_mrope": "interleaved"})"}},
      {"qwen3_5", "Qwen3.5", {kQwen35, kNested, kQwen3Tower}},
      {"qwen3_5_text", "its text alone", {kQwen35, kQwen35Text}},
      {"qwen3_5_moe", "Qwen3.5 with experts", {kQwen35, kQwen35Mixture, kNested, kQwen3Tower}},
      {"qwen3_5_moe_text", "its text alone", {kQwen35, kQwen35Mixture, kQwen35Text}},
      {"gemma2", "Gemma 2", {kGemma, R"({
           "max_position_embeddings": 8192, "sliding_window_pattern": 2,
           "attn_logit_softcapping": 50, "final_logit_softcapping": 30})"}},
      {"gemma3", "Gemma 3", {kGemma, kGemma3, kNested, R"({
           "cohort_tensor_prefix": "language_model.model.", "cohort_tower": "gemma3",
           "cohort_optional_tensors": ["vision_tower.", "multi_modal_projector."]})"}},
      {"gemma3_text", "its text alone", {kGemma, kGemma3}},
      {"gemma4", "Gemma 4 with its towers left out", {kGemma, kGemma3, kGemma4, kNested}},
      {"gemma4_text", "its text alone", {kGemma, kGemma3, kGemma4}},
  };
}

}  // namespace

Json FamilyDefaults(const std::string& model_type) {
  const std::vector<Family> families = Families();
  for (const Family& family : families) {
    if (model_type != family.model_type) continue;
    Json merged = Json::object();
    for (const char* defaults : family.defaults) merged.update(Json::parse(defaults));
    return merged;
  }
  const auto describe = [](std::string* out, const Family& family) {
    absl::StrAppend(out, family.model_type, " (", family.name, ")");
  };
  throw ConfigError("the architecture '", model_type,
                    "' is not supported. These are: ", absl::StrJoin(families, ", ", describe));
}

}  // namespace cohort
