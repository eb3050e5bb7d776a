#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "data/row_layout.h"

namespace cohort {

// A row, with the differences between the layouts taken out.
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

  // With RowLayout::has_answers. The text that goes on from `text`, or else the messages that
  // follow `messages`, from the last answer on. The indexes count through both lists.
  Json completion;
  std::vector<int> answers, masked;

  // Its prompt is text, and only this row's system message, history, tools or image make it a chat.
  bool is_made_chat = false;
  std::string layout;
  std::vector<std::string> unread_columns;
  std::string new_rule;  // As in v1::Prompt.
};

// Every error is the row's fault.
absl::StatusOr<Example> ParseExample(Json row, const RowLayout& layout);

}  // namespace cohort
