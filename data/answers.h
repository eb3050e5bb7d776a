#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "data/chat_view.h"

// Finds a row's answers in its text, under any chat template. Each follows the very text that it
// would be sampled after. docs/sft.md gives the rules.
namespace cohort {

// An answer may cost a few renderings of the conversation, and a sequence of its own.
inline constexpr int kMaxAnswers = 512;

struct ByteRange {
  size_t begin = 0;
  size_t end = 0;
};

// A text, and where its answers are, from the last to the first. Each image has one placeholder.
struct AnsweredText {
  std::string text;
  std::vector<ByteRange> answers;
  bool ends_with_answer = true;
  // If so, every token is a target but those of the messages that are left out.
  bool trains_all = false;
  std::vector<ByteRange> left_out;
  // The text or its targets are not simply those of the template's rendering of the conversation.
  bool is_reshaped = false;
};

struct AnsweredChat {
  // Marks each answer once. The first result has the whole conversation, and an answer that it does
  // not show as it would be sampled ends another.
  absl::StatusOr<std::vector<AnsweredText>> Render() const;

  const ChatView& view;
  const Json& messages;
  const std::string& last_prompt;  // The last answer's generation prompt.
  std::span<const int> answers, masked;
  bool trains_all = false;  // Or else the messages end with an answer.
  std::string mark;         // A text that no message holds.
  // Whether a token of the text ends at this byte, as it would if the text ended there.
  std::function<bool(const std::string& text, size_t at)> splits_at;
};

}  // namespace cohort
