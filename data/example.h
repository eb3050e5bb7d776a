#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/json.h"
#include "text/prompt_template.h"

namespace cohort {

// A row, with the differences between TRL's, verl's and ms-swift's layouts taken out.
struct Example {
  // One of these is the prompt. A message's content is a string, unless it has images: then it is
  // a list of {"type": "image"} and {"type": "text", "text": ...}.
  std::string text;
  Json messages;
  // In the prompt's order, each as the row gives it. See image_source.h.
  std::vector<Json> images;
  // The other columns, with byte strings in base64.
  Json columns;
  // The prompt under its column's name: the cell if that is text, or else the messages.
  Json prompt_column;
  // What the chat template gets as `tools`. Null if the row has none.
  Json tools;

  // With RowLayout::has_answers. The text that goes on from `text`, or else the assistant message
  // that follows `messages`, and the indexes of all answers, with that one.
  Json completion;
  std::vector<int> answers;
};

struct RowLayout {
  std::string prompt_column;  // Empty takes `prompt`, or else `messages`.
  std::string system_prompt;  // For rows that have none of their own.
  bool takes_images = false;
  bool has_answers = false;  // The rows are for sft.
  std::string completion_column = "completion";
  bool is_chat = false;      // A text prompt is a user message, as episodes need.
  bool needs_prompt = true;  // Or else a row may be just a `text`.
  // It takes the place of a prompt column. It gives a user message if the model can read one.
  std::optional<PromptTemplate> prompt_template;
  bool has_chat_template = true;

  // The columns that may hold the prompt, in the order that they are tried.
  std::vector<std::string> PromptColumns() const;
};

// Every error is the row's fault.
absl::StatusOr<Example> ParseExample(Json row, const RowLayout& layout);

}  // namespace cohort
