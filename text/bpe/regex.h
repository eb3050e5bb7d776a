#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

struct pcre2_real_code_8;

namespace cohort::bpe {

// A pattern of tokenizer.json, which is written for Oniguruma, run by PCRE2. Thread-safe.
class Regex {
 public:
  static absl::StatusOr<Regex> Compile(std::string_view pattern);
  // Matches `text` as it stands.
  static absl::StatusOr<Regex> Literal(std::string_view text);

  // Appends the non-empty matches in `text`, which must be valid UTF-8. Fails on a pattern that
  // backtracks without end.
  absl::Status FindAll(std::string_view text, std::vector<std::string_view>& matches) const;

 private:
  static absl::StatusOr<Regex> Create(const std::string& pattern, uint32_t options);

  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace cohort::bpe
