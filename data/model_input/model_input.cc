#include "data/model_input/model_input.h"

#include "data/image/image.h"
#include "model/hub/hub.h"
#include "runtime/base/status.h"
#include "runtime/device/device.h"

namespace cohort {

absl::StatusOr<std::shared_ptr<const Model>> LoadJobModel(const v1::JobSpec& spec,
                                                          at::Device device, ModelCache& cache,
                                                          const std::function<bool()>& cancelled) {
  const bool random = spec.benchmark().random_weights();
  ASSIGN_OR_RETURN(const ModelFolder folder,
                   FindModel(spec.model(), {spec.model_revision(), !random, cancelled}));
  const at::ScalarType dtype = spec.dtype() == "bfloat16" ? at::kBFloat16 : at::kFloat;
  ASSIGN_OR_RETURN(auto model, cache.Get({folder.path, device, dtype, random}, cancelled));
  Synchronize(device);
  return model;
}

LoraConfig ToLoraConfig(const v1::LoraSpec& spec) {
  return {.rank = spec.r(),
          .alpha = spec.lora_alpha(),
          .dropout = spec.lora_dropout(),
          .rank_stabilised = spec.use_rslora(),
          .targets = {spec.target_modules().begin(), spec.target_modules().end()}};
}

absl::StatusOr<ModelPrompt> ToModelPrompt(const v1::Prompt& prompt, const ModelConfig& config) {
  const std::string row = absl::StrCat("row ", prompt.row());
  ModelPrompt result{.tokens = {prompt.token_ids().begin(), prompt.token_ids().end()}};
  if (result.tokens.empty()) return InputError(row, ": the prompt is empty");
  for (const int32_t id : result.tokens) {
    if (id >= 0 && id < config.vocab_size) continue;
    return InputError(row, ": the tokenizer gave the id ", id, ", but the model has only ",
                      config.vocab_size, " embeddings");
  }
  int64_t free_from = 0;
  for (const v1::PromptImage& image : prompt.images()) {
    if (!config.vision) return InputError(row, ": the model takes no images");
    const int cell = config.vision->patch_size * config.vision->merge_size;
    const int64_t end =
        image.first_token() + int64_t{image.width() / cell} * (image.height() / cell);
    if (image.first_token() < free_from || end > result.prefix_length()) {
      return InputError(row, ": an image's placeholders must be followed by text");
    }
    free_from = end;
    absl::StatusOr<RgbImage> pixels = LoadPromptImage(image);
    RETURN_IF_ERROR(WithContext(pixels.status(), row));
    result.images.push_back(
        {image.first_token(), pixels->width, pixels->height, std::move(pixels->rgb)});
  }
  return result;
}

}  // namespace cohort
