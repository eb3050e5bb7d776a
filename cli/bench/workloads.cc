#include "cli/bench/workloads.h"

#include <algorithm>

#include "data/image/image.h"
#include "runtime/base/files.h"
#include "runtime/base/json.h"
#include "runtime/base/random.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

constexpr const char* kSmolLm2 = R"({
  "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
  "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "hidden_act": "silu",
  "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "rope_theta": 100000,
  "tie_word_embeddings": true, "eos_token_id": 0})";

constexpr const char* kQwen3 = R"({
  "model_type": "qwen3", "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
  "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128,
  "hidden_act": "silu", "max_position_embeddings": 40960, "rms_norm_eps": 1e-6,
  "rope_theta": 1000000, "tie_word_embeddings": true, "eos_token_id": 0})";

constexpr const char* kQwen3Vl = R"({
  "model_type": "qwen3_vl", "tie_word_embeddings": false, "image_token_id": 1, "video_token_id": 2,
  "vision_start_token_id": 3, "vision_end_token_id": 4,
  "text_config": {
    "model_type": "qwen3_vl_text", "vocab_size": 151936, "hidden_size": 4096,
    "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32,
    "num_key_value_heads": 8, "head_dim": 128, "hidden_act": "silu", "eos_token_id": 0,
    "max_position_embeddings": 262144, "rms_norm_eps": 1e-6, "rope_theta": 5000000,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": true, "mrope_section": [24, 20, 20]}},
  "vision_config": {
    "model_type": "qwen3_vl", "depth": 27, "hidden_size": 1152, "intermediate_size": 4304,
    "num_heads": 16, "hidden_act": "gelu_pytorch_tanh", "in_channels": 3, "patch_size": 16,
    "temporal_patch_size": 2, "spatial_merge_size": 2, "num_position_embeddings": 2304,
    "out_hidden_size": 4096, "deepstack_visual_indexes": [8, 16, 24]}})";

constexpr const char* kQwen35 = R"({
  "model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 4096,
  "intermediate_size": 12288, "num_hidden_layers": 32, "num_attention_heads": 16,
  "num_key_value_heads": 4, "linear_num_value_heads": 32, "max_position_embeddings": 262144,
  "rope_parameters": {"rope_type": "default", "rope_theta": 10000000}, "eos_token_id": 0})";

// Eight of the 0.8B model's layers, with SmolLM2's size of vocabulary.
constexpr const char* kSmallQwen35 = R"({
  "model_type": "qwen3_5_text", "vocab_size": 49152, "hidden_size": 1024,
  "intermediate_size": 3584, "num_hidden_layers": 8, "num_attention_heads": 8,
  "num_key_value_heads": 2, "linear_num_value_heads": 16, "max_position_embeddings": 262144,
  "rope_parameters": {"rope_type": "default", "rope_theta": 10000000},
  "tie_word_embeddings": true, "eos_token_id": 0})";

constexpr const char* kQwen3Mixture = R"({
  "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48,
  "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
  "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true,
  "max_position_embeddings": 40960, "rope_theta": 1000000, "eos_token_id": 0})";

constexpr const char* kImageProcessor = R"({
  "image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen3VLProcessor",
  "size": {"shortest_edge": 65536, "longest_edge": 16777216}, "patch_size": 16,
  "temporal_patch_size": 2, "merge_size": 2, "image_mean": [0.5, 0.5, 0.5],
  "image_std": [0.5, 0.5, 0.5]})";

constexpr const char* kImageTemplate =
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{% endfor %}";

constexpr const char* kSpecialTokens[] = {"<|end|>", "<|image_pad|>", "<|video_pad|>",
                                          "<|vision_start|>", "<|vision_end|>"};
constexpr int kFirstPlainId = std::size(kSpecialTokens);

constexpr ImageSize kForm = {1200, 800};
constexpr int kFormTokens = 950 + 2;  // With the marks before and after it.

struct Workload {
  const char* name;
  const char* config;
  int vocabulary;
  int prompts;
  int prompt_tokens;
  std::vector<int> completions;
  bool image = false;
  int staleness = 0;
  bool sft = false;  // The completions are then the rows' answers in turn, with their end tokens.
};

std::vector<Workload> Workloads() {
  return {{"math", kQwen3, 151936, 32, 256, std::vector(8, 512)},
          {"ragged", kQwen3, 151936, 32, 256, {64, 128, 160, 224, 320, 448, 704, 2048}, false, 2},
          {"forms", kQwen3Vl, 151936, 8, 1024, std::vector(8, 128), true},
          {"small", kSmolLm2, 49152, 4, 96, std::vector(8, 32)},
          {"small-long", kSmolLm2, 49152, 4, 512, std::vector(8, 16)},
          {"qwen3.5", kQwen35, 248320, 16, 256, std::vector(8, 512)},
          {"qwen3.5-small", kSmallQwen35, 49152, 4, 96, std::vector(8, 32)},
          {"mixture", kQwen3Mixture, 151936, 16, 256, std::vector(8, 512)},
          {"sft", kSmolLm2, 49152, 8, 96, {8, 16, 24, 32, 48, 64, 96, 224}, false, 0, true},
          {"forms-sft", kQwen3Vl, 151936, 16, 1024, {64, 128}, true, 0, true}};
}

// Each plain token is one character from beyond the first two planes, so that text has an exact
// length.
std::string TokenText(int id) {
  if (id < kFirstPlainId) return kSpecialTokens[id];
  std::string text;
  AppendUtf8(0x40000 + id, text);
  return text;
}

std::string TokenizerJson(int vocabulary) {
  std::string json = R"({"version": "1.0", "decoder": {"type": "Sequence", "decoders": [
    {"type": "Replace", "pattern": {"String": "_"}, "content": " "}, {"type": "ByteFallback"},
    {"type": "Fuse"}]}, "added_tokens": [)";
  for (int id = 0; id < kFirstPlainId; ++id) {
    absl::StrAppend(&json, id > 0 ? "," : "", R"({"id": )", id, R"(, "content": ")", TokenText(id),
                    R"(", "special": true, "normalized": false, "single_word": false, )",
                    R"("lstrip": false, "rstrip": false})");
  }
  json += R"(], "model": {"type": "BPE", "merges": [], "vocab": {)";
  for (int id = 0; id < vocabulary; ++id) {
    absl::StrAppend(&json, id > 0 ? ",\"" : "\"", TokenText(id), "\":", id);
  }
  return json + "}}}";
}

// Dark marks on white, which compress about as a scanned form does.
absl::StatusOr<std::string> RandomForm(uint64_t key) {
  RgbImage image{kForm.width, kForm.height, std::vector<uint8_t>(3 * kForm.pixels(), 255)};
  for (int64_t pixel = 0; pixel < kForm.pixels(); ++pixel) {
    const uint64_t bits = Derive(key, pixel / 4);
    if (bits % 16 == 0) std::fill_n(&image.rgb[3 * pixel], 3, (bits >> 32) % 128);
  }
  return EncodePng(image);
}

absl::Status WriteRows(const Workload& workload, int count, const fs::path& folder) {
  std::string lines;
  for (int row = 0; row < count; ++row) {
    const uint64_t key = Mix(row + 1);
    const auto random_text = [&](int begin, int end) {
      std::string text;
      for (int i = begin; i < end; ++i) {
        text += TokenText(kFirstPlainId +
                          static_cast<int>(Derive(key, i) % (workload.vocabulary - kFirstPlainId)));
      }
      return text;
    };
    const std::string text = random_text(workload.image ? kFormTokens : 0, workload.prompt_tokens);
    Json line = {{"prompt", text}};
    if (workload.image) {
      const std::string name = absl::StrCat("form-", row, ".png");
      ASSIGN_OR_RETURN(const std::string png, RandomForm(key));
      RETURN_IF_ERROR(WriteNewFile(folder / name, png));
      line = {{"prompt", Json::array({{{"role", "user"}, {"content", text}}})}, {"image", name}};
    }
    if (workload.sft) {
      const int length = workload.completions[row % workload.completions.size()];
      const std::string answer =
          random_text(workload.prompt_tokens, workload.prompt_tokens + length - 1);
      line["completion"] = !workload.image
                               ? Json(answer)
                               : Json::array({{{"role", "assistant"}, {"content", answer}}});
    }
    absl::StrAppend(&lines, DumpJson(line), "\n");
  }
  return WriteNewFile(folder / "rows.jsonl", lines);
}

}  // namespace

std::vector<std::string> WorkloadNames() {
  std::vector<std::string> names;
  for (const Workload& workload : Workloads()) names.emplace_back(workload.name);
  return names;
}

absl::StatusOr<v1::JobSpec> WriteWorkload(const std::string& name, int steps,
                                          const fs::path& folder) {
  const std::vector<Workload> workloads = Workloads();
  const auto workload = std::ranges::find(workloads, name, &Workload::name);
  if (workload == workloads.end()) return InputError("there is no workload ", name);
  const fs::path model = folder / "model";
  RETURN_IF_ERROR(CreateFolders(model));
  RETURN_IF_ERROR(WriteNewFile(model / "config.json", workload->config));
  RETURN_IF_ERROR(WriteNewFile(model / "tokenizer.json", TokenizerJson(workload->vocabulary)));
  if (workload->image) {
    RETURN_IF_ERROR(WriteNewFile(model / "preprocessor_config.json", kImageProcessor));
    RETURN_IF_ERROR(WriteNewFile(model / "chat_template.jinja", kImageTemplate));
  }
  RETURN_IF_ERROR(WriteRows(*workload, steps * workload->prompts, folder));

  v1::JobSpec job;
  job.set_model("./model");
  job.mutable_dataset()->add_path("rows.jsonl");
  job.set_output_dir("run");
  job.set_max_steps(steps);
  job.set_save_steps(0);
  job.set_prompts_per_step(workload->prompts);
  job.mutable_benchmark()->set_random_weights(true);
  if (workload->sft) {
    job.set_method("sft");
    job.set_shuffle_dataset(false);  // So that every step has the same lengths.
    return job;
  }
  job.add_rewards()->set_builtin("random");
  job.set_num_generations(static_cast<int>(workload->completions.size()));
  job.set_max_completion_length(std::ranges::max(workload->completions));
  job.set_max_staleness(workload->staleness);
  job.mutable_benchmark()->mutable_completion_lengths()->Add(workload->completions.begin(),
                                                             workload->completions.end());
  return job;
}

}  // namespace cohort
