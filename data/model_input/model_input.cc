#include "data/model_input/model_input.h"

#include "data/image/image.h"
#include "runtime/base/hash.h"
#include "runtime/base/status.h"

namespace cohort {

absl::StatusOr<ModelPrompt> ToModelPrompt(const v1::Prompt& prompt, const Model& model) {
  const ModelConfig& config = model.config;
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
    if (model.images == nullptr)
      return InputError(row, " has an image, but ", model.folder.string(),
                        " lacks the vision tower's weights");
    const int64_t end =
        image.first_token() + config.vision->Tokens({image.width(), image.height()});
    if (image.first_token() < free_from || end > result.prefix_length()) {
      return InputError(row, ": an image's placeholders must be followed by text");
    }
    free_from = end;
    absl::StatusOr<RgbImage> pixels = LoadPromptImage(image);
    RETURN_IF_ERROR(WithContext(pixels.status(), row));
    const uint64_t key = Checksum(pixels->rgb.data(), pixels->rgb.size(), pixels->width);
    result.images.push_back(
        {image.first_token(), pixels->width, pixels->height, std::move(pixels->rgb), key});
  }
  return result;
}

}  // namespace cohort
