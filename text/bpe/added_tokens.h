#pragma once

#include <bitset>
#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "text/bpe/model.h"

namespace cohort::bpe {

// Finds the tokens that are matched whole, before the text is split into words.
class AddedTokens {
 public:
  struct Token {
    int32_t id = kNoToken;
    // The token swallows the white space on that side.
    bool strip_left = false;
    bool strip_right = false;
  };

  struct Cut {
    std::string_view before;
    int32_t id;  // kNoToken if `before` runs to the end.
    std::string_view after;
  };

  void Add(std::string_view content, Token token);

  // Cuts at the leftmost token, and there at the longest.
  Cut CutFirst(std::string_view text) const;

 private:
  // A trie over bytes, whose root is node 0.
  std::vector<Token> nodes_ = {Token()};
  absl::flat_hash_map<uint64_t, uint32_t> children_;  // By node * 256 + byte.
  std::bitset<256> first_bytes_;
};

}  // namespace cohort::bpe
