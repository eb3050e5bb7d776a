#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/json.h"

namespace cohort::bpe {

// Ids index tables, so a file cannot be allowed to name any number.
inline constexpr int32_t kMaxTokenId = (1 << 21) - 1;

// tokenizer.json, with its two large tables kept apart from the rest.
struct TokenizerFile {
  Json settings;  // Everything but model.vocab and model.merges.
  std::vector<std::pair<std::string, int32_t>> vocabulary;
  std::vector<std::string> merges;  // The left and the right part of each, in order of rank.
};

absl::StatusOr<TokenizerFile> ParseTokenizerFile(std::string_view text);

}  // namespace cohort::bpe
