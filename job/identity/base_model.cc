#include "job/identity/base_model.h"

#include <algorithm>
#include <set>

#include "model/config/image_processor.h"
#include "model/lora/base_weights.h"
#include "runtime/base/hash.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace cohort {

absl::StatusOr<v1::ModelText> ReadModelText(const fs::path& folder) {
  ASSIGN_OR_RETURN(const ModelConfig config, LoadModelConfig(folder));
  ASSIGN_OR_RETURN(const auto tokenizer, Tokenizer::Load(folder));
  ASSIGN_OR_RETURN(const std::string tokenizer_json, ReadFile(folder / "tokenizer.json"));
  v1::ModelText text;
  text.set_tokenizer(Checksum(tokenizer_json));
  // A template's error matters only to chat rows, which report it.
  if (const auto chat = ChatTemplate::Load(folder); chat.ok())
    text.set_chat_template(chat->checksum());
  std::set<int32_t> ends(config.end_token_ids.begin(), config.end_token_ids.end());
  if (const auto end = tokenizer->eos_id()) ends.insert(*end);
  text.mutable_end_tokens()->Add(ends.begin(), ends.end());
  if (config.vision) {
    ASSIGN_OR_RETURN(const Json images, ReadImageProcessor(folder));
    text.set_image_settings(Checksum(DumpJson(images)));
  }
  return text;
}

std::string ModelTextChange(const v1::ModelText& before, const v1::ModelText& now) {
  if (before.tokenizer() != now.tokenizer()) return "tokenizer";
  if (!std::ranges::equal(before.end_tokens(), now.end_tokens())) {
    return "end tokens (eos_token_id in generation_config.json or config.json, and the "
           "tokenizer's)";
  }
  if (before.chat_template() != now.chat_template()) return "chat template";
  // There are none where the model was read without its tower.
  return before.image_settings() != 0 && before.image_settings() != now.image_settings()
             ? "image processor's settings"
             : "";
}

absl::StatusOr<std::string> BaseTextChange(const v1::AdapterRecord& record,
                                           const fs::path& folder) {
  if (!record.has_model_text()) return "";
  ASSIGN_OR_RETURN(v1::ModelText text, ReadModelText(folder));
  if (record.has_chat_template()) text.set_chat_template(record.model_text().chat_template());
  return ModelTextChange(record.model_text(), text);
}

absl::StatusOr<std::string> BaseChange(const v1::AdapterRecord& record, const fs::path& folder,
                                       const std::function<bool()>& cancelled) {
  ASSIGN_OR_RETURN(std::string change, BaseTextChange(record, folder));
  if (!change.empty()) return change;
  const absl::StatusOr<std::vector<fs::path>> files = WeightFiles(folder);
  if (!record.has_model_fingerprint() || !files.ok() || !std::ranges::all_of(*files, IsFile))
    return "";
  ASSIGN_OR_RETURN(const uint64_t fingerprint, ReadFingerprint(folder, cancelled));
  return fingerprint == record.model_fingerprint() ? "" : "weights or config";
}

}  // namespace cohort
