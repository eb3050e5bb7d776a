#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "data/cells.h"
#include "text/prompt_template.h"

// Which of a row's columns say what. docs/datasets.md has the layouts.
namespace cohort {

struct RowLayout {
  std::string prompt_column;  // Empty takes that of the row's layout.
  std::string system_prompt;  // For rows that have none of their own.
  bool takes_images = false;
  bool has_answers = false;       // The rows are for sft.
  std::string completion_column;  // Empty takes that of the row's layout.
  bool trains_all = false;        // assistant_only_loss is false,
  bool wants_roles = false;       // or was set to true.
  bool is_chat = false;           // A text prompt is a user message, in all of the job's rows.
  bool follows_rows = false;      // That is so only because other rows are chats.
  bool may_be_blank = false;      // An environment adds to the last message.
  bool needs_prompt = true;       // Or else a row may be just a `text`.
  // It takes the place of a prompt column. It gives a user message if the model can read one.
  std::optional<PromptTemplate> prompt_template;
  bool has_chat_template = true;

  // The columns that may hold the prompt, in the order that they are tried, and the answer.
  std::vector<std::string> PromptColumns() const;
  std::vector<std::string> CompletionColumns() const;
};

struct RowParts {
  std::string layout;            // Its name, for `cohort check`.
  std::string column;            // The prompt's.
  Json prompt;                   // Text, or messages as they were written. Null for a document.
  bool is_instruction = false;   // Its layout is made for chats, though the prompt is text.
  Json earlier = Json::array();  // Messages from other columns, which go before the prompt.
  Json tools;
  std::vector<Json> images;
  // Text or messages. Null if the row has none, and then the column may be there but empty.
  Json completion;
  std::string completion_column;
  bool has_empty_completion = false;
  bool is_empty_list = false;  // The completion is the text of one.
  std::string new_rule;        // As in v1::Prompt.
};

// Every error is the row's fault.
absl::StatusOr<RowParts> FindParts(Cells& cells, const RowLayout& layout);

}  // namespace cohort
