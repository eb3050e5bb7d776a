#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/json.h"
#include "text/tokenizer.h"

// Finds the tokens of a row's answers, under any chat template. docs/sft.md gives the rules.
namespace cohort {

// Each answer costs a few renderings of the conversation.
inline constexpr int kMaxAnswers = 512;

struct ByteRange {
  size_t begin = 0;
  size_t end = 0;
};

// A text, and where its answers are, from the last to the first. Each image has one placeholder.
struct AnsweredText {
  std::string text;
  std::vector<ByteRange> answers;
  int messages = 0;  // It shows the conversation's first so many.
};

using RenderChat =
    std::function<absl::StatusOr<std::string>(const Json& messages, bool add_generation_prompt)>;

// Renders `messages`, which end with an answer, so that each answer is marked once. The first
// result is the whole conversation. An answer that it does not show in full ends another. `mark` is
// a text that no message holds.
absl::StatusOr<std::vector<AnsweredText>> RenderAnswers(const Json& messages,
                                                        std::span<const int> answers,
                                                        const RenderChat& render,
                                                        const std::string& mark);

struct AnsweredTokens {
  std::vector<int32_t> ids;
  std::vector<bool> is_target;
};

struct AnswerEncoder {
  // The result ends with the last answer's end token, or with the tail.
  absl::StatusOr<AnsweredTokens> Encode(const AnsweredText& text) const;

  const Tokenizer& tokenizer;
  std::span<const int32_t> end_ids;  // Those that stop the sampler, the usual one first.
  std::function<absl::StatusOr<std::vector<int32_t>>(const std::string&)> encode;
  bool keeps_tail;  // What the template writes after the last end token stays.
};

}  // namespace cohort
