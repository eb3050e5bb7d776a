#include "model/lora/base_weights.h"

#include "absl/strings/match.h"
#include "runtime/base/hash.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// The head is here because OwnHead decides about it.
bool MayGoUnread(const ModelConfig& config, const std::string& name) {
  const bool tower =
      absl::StrContains(name, "vision_tower.") || absl::StrContains(name, "multi_modal_projector.");
  return name.ends_with("rotary_emb.inv_freq") || name.ends_with("lm_head.weight") ||
         (tower && config.model_type == "gemma3");
}

}  // namespace

std::string TensorPrefix(const ModelConfig& config, const WeightSource& weights) {
  return weights.Has(config.module_prefix + "norm.weight") ? config.module_prefix
                                                           : config.tensor_prefix;
}

absl::StatusOr<std::optional<std::string>> OwnHead(const ModelConfig& config,
                                                   const WeightSource& weights) {
  const char* const nested = "language_model.lm_head.weight";
  const std::string head = weights.Has(nested) ? nested : "lm_head.weight";
  if (!config.tied_embeddings) return head;
  ASSIGN_OR_RETURN(const bool own,
                   weights.Differs(head, TensorPrefix(config, weights) + "embed_tokens.weight"));
  return own ? std::optional(head) : std::nullopt;
}

absl::Status CheckAllRead(const ModelConfig& config, const WeightSource& weights,
                          const fs::path& folder) {
  for (const std::string& name : weights.Unread()) {
    if (MayGoUnread(config, name)) continue;
    return InputError(folder.string(), " has the tensor ", name,
                      ", which its config.json gives no place. ",
                      "Correct the config, or save the model again with transformers.");
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> FingerprintOf(const WeightSource& weights, const fs::path& folder) {
  uint64_t fingerprint = weights.fingerprint();
  for (const char* name : {"config.json", "tokenizer.json"}) {
    ASSIGN_OR_RETURN(const std::string text, ReadFile(folder / name));
    fingerprint += Checksum(text);
  }
  return fingerprint;
}

absl::StatusOr<uint64_t> ReadFingerprint(const fs::path& folder, std::function<bool()> cancelled) {
  ASSIGN_OR_RETURN(const ModelConfig config, LoadModelConfig(folder));
  ASSIGN_OR_RETURN(WeightSource weights, WeightSource::Open(folder, {}));
  weights.set_cancelled(std::move(cancelled));
  ASSIGN_OR_RETURN(const std::optional<std::string> head, OwnHead(config, weights));
  for (const std::string& name : weights.Unread()) {
    if (name == head || !MayGoUnread(config, name))
      RETURN_IF_ERROR(weights.GetStored(name).status());
  }
  return FingerprintOf(weights, folder);
}

}  // namespace cohort
