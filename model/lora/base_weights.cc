#include "model/lora/base_weights.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "runtime/base/hash.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

bool IsOptional(const ModelConfig& config, const std::string& name) {
  return std::ranges::any_of(config.optional_tensors,
                             [&](const auto& part) { return absl::StrContains(name, part); });
}

// The head is here because OwnHead decides about it.
bool MayGoUnread(const ModelConfig& config, const std::string& name) {
  return name.ends_with("rotary_emb.inv_freq") || name.ends_with("lm_head.weight") ||
         IsOptional(config, name);
}

}  // namespace

std::string TensorPrefix(const ModelConfig& config, const WeightSource& weights) {
  return weights.Has(config.module_prefix + "norm.weight") ? config.module_prefix
                                                           : config.tensor_prefix;
}

std::string StoredName(const ModelConfig& config, const WeightSource& weights,
                       const std::string& name) {
  for (const auto& [stored, own] : config.vision->Spellings()) {
    if (name.starts_with(own) && weights.HasAnyUnder(stored))
      return stored + name.substr(own.size());
  }
  return name;
}

std::string PeftName(const ModelConfig& config, const WeightSource& weights,
                     const std::string& stored) {
  std::vector<std::pair<std::string, std::string>> spellings;
  if (config.vision) spellings = config.vision->Spellings();
  spellings.emplace_back(TensorPrefix(config, weights), config.module_prefix);
  for (const auto& [start, own] : spellings) {
    if (stored.starts_with(start)) return own + stored.substr(start.size());
  }
  return stored;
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

absl::StatusOr<uint64_t> FingerprintOf(const ModelConfig& config, const WeightSource& weights,
                                       const fs::path& folder) {
  uint64_t fingerprint = 0;
  for (const auto& [name, checksum] : weights.checksums())
    fingerprint += IsOptional(config, name) ? 0 : checksum;
  for (const char* name : {"config.json", "tokenizer.json"}) {
    ASSIGN_OR_RETURN(const std::string text, ReadFile(folder / name));
    // In the shards' sum this counts once, and only if they all have the same text.
    fingerprint += Checksum(text) * (config.shard.index == 0 ? 2 - config.shard.count : 1);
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
  return FingerprintOf(config, weights, folder);
}

}  // namespace cohort
