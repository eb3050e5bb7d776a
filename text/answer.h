#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "text/thoughts.h"
#include "text/tool_calls.h"

// Tells the thought, the text and the calls of a model's answer apart, for every family.
namespace cohort {

// Whether the token sets a thought or a call apart, so that decoding must keep it.
bool IsAnswerMark(absl::string_view token);

struct SampledText {
  absl::string_view text;                // Without the end token.
  const ThoughtMarks* opened = nullptr;  // Of the thought that the prompt ends by opening.
  bool ended = true;                     // Or else it was cut off.
};

struct ModelAnswer {
  // An assistant's, with `reasoning_content` and `tool_calls` if it has any.
  Json ToMessage() const;

  std::string thought, text;
  std::vector<ToolCall> calls;
};

// All that is outside the thoughts is text, with its white space.
ModelAnswer ReadAnswer(const SampledText& sampled);

// The text is what transformers' parse_response gives: the last piece between the other parts.
// `tools` is null or the schemas. An answer with a malformed call is read as one without calls.
ModelAnswer ReadAnswer(const SampledText& sampled, CallSyntax syntax, const Json& tools);

// The part of a growing text that later tokens cannot change, and that begins no stop string and no
// thought's mark. The thought and the text of that part begin those of the whole.
absl::string_view SettledPart(absl::string_view text, std::span<const std::string> stop_strings);

// What is to be graded: the text after the last thought, even one that nothing opened. There is
// none if it begins with a thought that is never closed.
std::optional<absl::string_view> AfterThoughts(const SampledText& sampled);

// Whether it has a thought whose marks are no tags.
bool HasUntaggedThought(const SampledText& sampled);

}  // namespace cohort
