#include "data/example.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "data/conversation.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// Returns a column, or a field at a dotted path, and removes it. Null if there is none. A name in
// another case counts, since a spreadsheet's "Image" must not pass for no image.
Json Take(Json& row, const std::string& name, bool remove = true) {
  if (!row.is_object()) return nullptr;
  auto found = row.find(name);
  for (auto it = row.begin(); found == row.end() && it != row.end(); ++it) {
    if (absl::EqualsIgnoreCase(absl::StripAsciiWhitespace(it.key()), name)) found = it;
  }
  if (found != row.end()) {
    if (!remove) return *found;
    Json value = std::move(*found);
    row.erase(found);
    return value;
  }
  const size_t dot = name.find('.');
  if (dot == std::string::npos || !row.contains(name.substr(0, dot))) return nullptr;
  return Take(row[name.substr(0, dot)], name.substr(dot + 1), remove);
}

bool IsAbsent(const Json& value) {
  if (value.is_string()) return absl::StripAsciiWhitespace(StringOf(value)).empty();
  if (value.is_binary()) return value.get_binary().empty();
  // An image struct with no bytes and no path is a null one.
  return value.is_object() ? std::ranges::all_of(value, IsAbsent) : value.empty();
}

absl::Status NoPrompt(const std::vector<std::string>& wanted, std::vector<std::string> present) {
  for (const std::string& name : wanted) {
    if (std::ranges::count(present, name) > 0) return InputError("the prompt is empty");
  }
  constexpr size_t kMostNames = 12;
  for (std::string& name : present) name = DumpJson(name.substr(0, 60));
  if (present.size() > kMostNames) {
    present.resize(kMostNames);
    present.emplace_back("...");
  }
  return InputError("the row has no column \"", absl::StrJoin(wanted, "\" or \""), "\", only [",
                    absl::StrJoin(present, ", "),
                    "]. Set dataset.prompt_column to the one that holds the prompt.");
}

// A table's cell holds a list of messages as JSON. Any other string is left as it is.
absl::StatusOr<Json> UnpackMessages(Json prompt) {
  if (!prompt.is_string()) return prompt;
  absl::string_view rest = absl::StripAsciiWhitespace(StringOf(prompt));
  if (rest == "[]") return Json::array();
  if (!absl::ConsumePrefix(&rest, "[")) return prompt;
  rest = absl::StripLeadingAsciiWhitespace(rest);
  if (absl::StartsWith(rest, "{'role'") || absl::StartsWith(rest, "{'content'")) {
    return InputError(
        "the messages are written as Python prints them, which is not JSON. Store "
        "them with json.dumps, or save the dataset as Parquet.");
  }
  if (!absl::StartsWith(rest, "{") || !absl::StrContains(rest, "\"role\"")) return prompt;
  absl::StatusOr<Json> messages = ParsePythonJson(StringOf(prompt));
  if (!messages.ok()) return WithContext(messages.status(), "the messages in the prompt's string");
  return messages;
}

absl::StatusOr<std::vector<Json>> TakeImages(Json& row) {
  for (const char* name : {"video", "videos", "audios"}) {
    if (row.contains(name) && !IsAbsent(row[name]) && row[name].is_structured()) {
      return InputError("the row has '", name, "', but only text and images are supported");
    }
  }
  Json images = Take(row, "images");
  if (Json image = Take(row, "image"); IsAbsent(images)) images = std::move(image);
  if (images.is_string() && absl::StartsWith(StringOf(images), "[")) {
    if (absl::StatusOr<Json> list = ParsePythonJson(StringOf(images)); list.ok()) {
      images = *std::move(list);
    }
  }
  std::vector<Json> list;
  if (!images.is_array()) {
    list.push_back(std::move(images));
  } else {
    list = std::move(images.get_ref<Json::array_t&>());
  }
  std::erase_if(list, IsAbsent);
  return list;
}

void EncodeBytes(Json& value) {
  if (value.is_binary()) {
    const std::vector<uint8_t>& bytes = value.get_binary();
    value = absl::Base64Escape({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  } else if (value.is_structured()) {
    for (Json& item : value) EncodeBytes(item);
  }
}

// The built-in rewards read the first by default, and ms-swift's read the second.
void SetReference(const Json& reference, Json& row) {
  for (const char* name : {"answer", "solution"}) {
    if (row[name].is_null()) row[name] = reference;
  }
}

// ms-swift ends a conversation with the reference answer.
absl::Status TakeReference(Conversation& conversation, const std::string& column, Json& row) {
  if (conversation.LastRole() != "assistant") return absl::OkStatus();
  if (column == "prompt") {
    return InputError(
        "the prompt ends with an assistant message. Remove it or, if it is the "
        "reference answer, rename the column to 'messages'.");
  }
  SetReference(conversation.PopText(), row);
  return absl::OkStatus();
}

// A column that holds a list, which a table's cell gives as JSON. Null for anything else.
absl::StatusOr<Json> PeekList(const Json& row, const std::string& name) {
  Json value;
  for (const auto& [key, cell] : row.items()) {
    if (absl::EqualsIgnoreCase(key, name)) value = cell;
  }
  if (value.is_string()) {
    const absl::string_view text = absl::StripLeadingAsciiWhitespace(StringOf(value));
    if (absl::StartsWith(text, "[{'") || absl::StartsWith(text, "[['") ||
        absl::StartsWith(text, "[('")) {
      return InputError(
          "'", name,
          "' is written as Python prints it, which is not JSON. Store it with json.dumps.");
    }
    if (absl::StartsWith(text, "[")) value = ParsePythonJson(text).value_or(Json());
  }
  return value.is_array() && !value.empty() ? value : Json();
}

// Schemas of functions, each an object or its JSON. A list of anything else is a column like
// others.
absl::StatusOr<Json> ReadTools(const Json& row) {
  ASSIGN_OR_RETURN(Json tools, PeekList(row, "tools"));
  for (Json& tool : tools) {
    if (tool.is_string()) tool = ParsePythonJson(StringOf(tool)).value_or(Json());
    if (!tool.is_object()) return Json();
  }
  return tools;
}

// ms-swift keeps the turns before a prompt in `history`, as pairs, and `system`.
absl::StatusOr<Json> EarlierMessages(const Json& row, const std::string& column) {
  ASSIGN_OR_RETURN(const Json history, PeekList(row, "history"));
  Json messages = Json::array();
  for (const Json& turn : history) {
    if (turn.contains("role")) {
      messages.push_back(turn);
    } else if (turn.is_array() && turn.size() == 2 && turn[0].is_string() && turn[1].is_string()) {
      messages.push_back({{"role", "user"}, {"content", turn[0]}});
      messages.push_back({{"role", "assistant"}, {"content", turn[1]}});
    } else if (turn.is_array() || !messages.empty()) {
      return InputError("'history' is not a list of [question, answer] pairs. Mend or rename it.");
    } else {
      break;
    }
  }
  // Beside TRL's and verl's `prompt`, a column of that name is only data.
  const auto system = row.find("system");
  if ((column != "prompt" || !messages.empty()) && system != row.end() && system->is_string() &&
      !IsAbsent(*system)) {
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", *system}});
  }
  return messages;
}

// The row's answer as text or as messages, which stays a column too. Null if it has none.
absl::StatusOr<Json> ReadCompletion(Json& row, const RowLayout& layout) {
  if (!layout.has_answers) return Json();
  ASSIGN_OR_RETURN(Json cell,
                   UnpackMessages(Take(row, layout.completion_column, /*remove=*/false)));
  if (IsAbsent(cell)) return Json();
  if (cell.contains("role") && cell.contains("content")) return Json::array({std::move(cell)});
  if (cell.is_string() || (cell.is_array() && cell[0].contains("role"))) return cell;
  if (cell.is_binary()) return InputError("'", layout.completion_column, "' holds bytes, not text");
  return Json(DumpJson(cell));
}

// With a completion, only that is trained on. The prompt's assistant messages are examples.
absl::Status AddAnswers(Conversation& conversation, Json completion, const RowLayout& layout) {
  if (completion.is_null()) {
    conversation.MarkAnswers();
    return absl::OkStatus();
  }
  if (conversation.LastRole() == "assistant") {
    return InputError("the messages end with an answer, and '", layout.completion_column,
                      "' holds another. Remove one.");
  }
  if (completion.is_string())
    completion = Json::array({{{"role", "assistant"}, {"content", std::move(completion)}}});
  absl::StatusOr<Conversation> answer = Conversation::Parse(std::move(completion));
  if (!answer.ok()) return WithContext(answer.status(), layout.completion_column);
  answer->MarkAnswers();
  conversation.Append(*std::move(answer));
  return absl::OkStatus();
}

absl::Status NoTarget(const RowLayout& layout) {
  return InputError("the row has no target to train on: no assistant message, and nothing in '",
                    layout.completion_column,
                    "'. Set dataset.completion_column to the column that holds the answer.");
}

// A document, all of whose tokens are targets.
absl::StatusOr<Example> TextExample(Json text, Json row, const RowLayout& layout) {
  if (!text.is_string() || IsAbsent(text)) return NoTarget(layout);
  ASSIGN_OR_RETURN(const std::vector<Json> images, TakeImages(row));
  if (!images.empty()) return InputError("a row with an image needs a prompt, not just a 'text'");
  return Example{.columns = Json::object(), .completion = std::move(text)};
}

absl::StatusOr<Json> FillTemplate(Json& row, const RowLayout& layout) {
  ASSIGN_OR_RETURN(std::string text, layout.prompt_template->Fill([&](const std::string& name) {
    return Take(row, name, /*remove=*/false);
  }));
  row.erase("prompt");
  if (!layout.has_chat_template) return Json(std::move(text));
  return Json::array({{{"role", "user"}, {"content", std::move(text)}}});
}

}  // namespace

std::vector<std::string> RowLayout::PromptColumns() const {
  if (prompt_template) return prompt_template->columns();
  if (!prompt_column.empty() && prompt_column != "prompt") return {prompt_column};
  if (needs_prompt) return {"prompt", "messages"};
  return {"prompt", "messages", "text"};
}

absl::StatusOr<Example> ParseExample(Json row, const RowLayout& layout) {
  std::vector<std::string> present;
  for (auto it = row.begin(); it != row.end(); ++it) present.push_back(it.key());
  ASSIGN_OR_RETURN(const Json completion, ReadCompletion(row, layout));
  std::vector<std::string> names = layout.PromptColumns();
  // Beside whole conversations, many datasets keep the first question as `prompt`.
  if (layout.has_answers && completion.is_null() && names.size() > 1) std::swap(names[0], names[1]);
  Json prompt;
  std::string column = "prompt";
  if (layout.prompt_template) {
    ASSIGN_OR_RETURN(prompt, FillTemplate(row, layout));
  }
  for (const std::string& name : names) {
    if (prompt.is_null()) prompt = Take(row, column = name);
  }
  if (prompt.is_null()) return NoPrompt(layout.PromptColumns(), std::move(present));
  if (column == "text" && names.size() > 1 && completion.is_null())
    return TextExample(std::move(prompt), std::move(row), layout);
  if (!layout.prompt_template) {
    ASSIGN_OR_RETURN(prompt, UnpackMessages(std::move(prompt)));
  }
  ASSIGN_OR_RETURN(std::vector<Json> images, TakeImages(row));

  Example example;
  ASSIGN_OR_RETURN(example.tools, ReadTools(row));
  ASSIGN_OR_RETURN(Json earlier, EarlierMessages(row, column));
  const Json cell = prompt.is_string() ? prompt : Json();
  const bool is_text = prompt.is_string() && !layout.is_chat && earlier.empty() &&
                       example.tools.is_null() && (!layout.has_answers || completion.is_string());
  ASSIGN_OR_RETURN(Conversation conversation, Conversation::Parse(std::move(prompt)));
  ASSIGN_OR_RETURN(Conversation history, Conversation::Parse(std::move(earlier)));
  conversation.Prepend(std::move(history));
  RETURN_IF_ERROR(layout.has_answers ? AddAnswers(conversation, completion, layout)
                                     : TakeReference(conversation, column, row));
  conversation.ReadImageTags();
  if (layout.takes_images) {
    RETURN_IF_ERROR(conversation.PlaceImages(std::move(images)));
  } else if (!images.empty() || conversation.HasImages()) {
    return InputError("the row has an image, but the model takes only text");
  }
  if (layout.has_answers && conversation.EndAtLastAnswer().empty()) return NoTarget(layout);
  if (conversation.IsEmpty()) return InputError("the prompt is empty");

  if (is_text && layout.system_prompt.empty() && !conversation.HasImages()) {
    if (layout.has_answers) SetReference(example.completion = conversation.PopText(), row);
    example.text = conversation.PopText();
  } else {
    conversation.AddSystemPrompt(layout.system_prompt);
    example.answers = conversation.EndAtLastAnswer();
    example.messages = std::move(conversation).ToMessages(example.images);
    EncodeBytes(example.messages);
    if (layout.has_answers) {
      example.completion = std::move(example.messages.back());
      example.messages.erase(example.answers.back());
      SetReference(example.completion["content"], row);
    }
  }
  example.prompt_column[column] = cell.is_null() ? example.messages : cell;
  EncodeBytes(row);
  example.columns = std::move(row);
  return example;
}

}  // namespace cohort
