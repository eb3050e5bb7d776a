#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "runtime/base/json.h"

namespace cohort {

// What a checkpoint says about its tokenizer outside tokenizer.json. Both files are optional.
struct TokenizerConfig {
  Json special_tokens;  // As in {"bos_token": "<s>"}, with strings only.
  Json chat_template;   // Null, a string, or a list of {"name": ..., "template": ...}.
  Json added_tokens;    // Those of added_tokens_decoder, in the order of their ids.
};

// Reads tokenizer_config.json and special_tokens_map.json.
absl::StatusOr<TokenizerConfig> LoadTokenizerConfig(const std::filesystem::path& folder);

}  // namespace cohort
