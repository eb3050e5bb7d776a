#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"

namespace cohort::bpe {

inline constexpr int32_t kNoToken = -1;

// A vocabulary with its ranked merges. Thread-safe.
class Model {
 public:
  struct Options {
    std::string unknown_token;   // If empty, a character without a token is left out.
    bool fuse_unknown = false;   // A run of such characters gives one token.
    bool byte_fallback = false;  // They are spelled with the tokens <0x00> to <0xFF> instead.
    bool ignore_merges = false;  // A word that is a token is not merged.
  };

  // `merges` holds the left and the right part of each.
  static absl::StatusOr<Model> Create(
      const std::vector<std::pair<std::string, int32_t>>& vocabulary,
      const std::vector<std::string>& merges, const Options& options);

  // Appends the ids of one word of valid UTF-8, in O(n log n).
  void Encode(std::string_view word, std::vector<int32_t>& ids) const;

  int32_t Find(std::string_view token) const;

 private:
  // A token's own text need not merge into it. That is found out when it first comes as a word.
  enum class Merges : uint8_t { kNotKnown, kWhole, kOtherwise };

  struct Token {
    int32_t id;
    mutable Merges merges = Merges::kNotKnown;  // Used atomically.
  };

  struct Merge {
    int32_t rank;
    int32_t id;
  };

  void Spell(std::string_view word, std::vector<int32_t>& ids) const;
  void MergeFrom(size_t start, std::vector<int32_t>& ids) const;

  Options options_;
  absl::flat_hash_map<std::string, Token> tokens_;
  absl::flat_hash_map<uint64_t, Merge> merges_;  // By the ids of both parts.
  std::array<int32_t, 0x180> character_ids_;     // Covers the byte-level alphabet.
  std::array<int32_t, 256> byte_ids_;
  int32_t unknown_id_ = kNoToken;
};

}  // namespace cohort::bpe
