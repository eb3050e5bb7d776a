#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/json_fwd.h"
#include "text/bpe/regex.h"

// The stages of tokenizer.json around its model. Each Parse takes the file's entry for that stage,
// refuses an unsupported component by name, and throws Json::exception if a field is malformed.
namespace cohort::bpe {

struct Replacement {
  std::string from;
  std::string to;
};

class Normalizer {
 public:
  static absl::StatusOr<Normalizer> Parse(const Json& stage);
  std::string Apply(std::string_view text) const;

 private:
  bool nfc_ = false;
  std::optional<Replacement> replacement_;  // After NFC.
};

class PreTokenizer {
 public:
  static absl::StatusOr<PreTokenizer> Parse(const Json& stage);
  absl::StatusOr<std::vector<std::string_view>> Words(std::string_view text) const;
  // Whether the model wants words in the byte-level alphabet.
  bool byte_level() const { return byte_level_; }

 private:
  struct Split {
    Regex pattern;
    bool joins_previous;  // A match ends the word before it, and is not a word of its own.
  };

  absl::Status Add(const Json& step);

  std::vector<Split> splits_;
  bool byte_level_ = false;
};

// The ids that `add_special_tokens` puts around a text.
struct PostProcessor {
  static absl::StatusOr<PostProcessor> Parse(const Json& stage);

  std::vector<int32_t> before;
  std::vector<int32_t> after;
};

class Decoder {
 public:
  static absl::StatusOr<Decoder> Parse(const Json& stage);
  // Gives valid UTF-8.
  std::string Apply(std::span<const std::string_view> tokens) const;

 private:
  // With this, tokens are in the SentencePiece style, and without it byte-level.
  std::optional<Replacement> replacement_;
};

}  // namespace cohort::bpe
