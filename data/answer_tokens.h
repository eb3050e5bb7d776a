#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "data/answers.h"
#include "text/tokenizer.h"

namespace cohort {

struct AnsweredTokens {
  std::vector<int32_t> ids;
  std::vector<bool> is_target;
  size_t last_answer = 0;  // Where it begins.
  bool has_seam = false;   // It and its prompt were encoded apart.
};

struct AnswerEncoder {
  // The last answer follows the very tokens of its prompt. The result ends with that answer's end
  // token, or where all is trained with what the template writes after it. `prompt` has those
  // tokens, or is null.
  absl::StatusOr<AnsweredTokens> Encode(const AnsweredText& text,
                                        const std::vector<int32_t>* prompt) const;

  // As AnsweredChat::splits_at.
  bool SplitsAt(const std::string& text, size_t at) const;

  const Tokenizer& tokenizer;
  std::span<const int32_t> end_ids;  // Those that stop the sampler, the usual one first.
  // For a text from its start, and for a later part of it.
  std::function<absl::StatusOr<std::vector<int32_t>>(const std::string&)> encode, encode_part;
};

}  // namespace cohort
