#pragma once

#include <optional>
#include <string>

#include "absl/strings/string_view.h"

// How the families of models set a thought apart from their answer.
namespace cohort {

// A model writes: open, lead, the thought, trail, close, gap, and then its answer.
struct ThoughtMarks {
  absl::string_view open, lead, trail, close, gap;
};

inline constexpr ThoughtMarks kThoughtMarks[] = {
    {"<|channel>", "thought\n", "\n", "<channel|>", ""},  // Gemma 4
    {"[THINK]", "", "", "[/THINK]", ""},                  // Mistral
    {"<think>", "\n", "\n", "</think>", "\n\n"}};

// The marks of the thought that a generation prompt ends by opening. Null if it opens none.
const ThoughtMarks* ThoughtOpenedBy(absl::string_view prompt);

struct ThoughtAndText {
  const ThoughtMarks* marks = nullptr;
  absl::string_view thought, text;  // Without the white space around them.
};

// For an answer that begins with a whole thought, whose opening mark may have been the prompt's.
std::optional<ThoughtAndText> SplitThought(absl::string_view answer);

}  // namespace cohort
