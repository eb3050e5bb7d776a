#include "data/row_layout.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "data/messages.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

struct KnownLayout {
  const char* name;
  const char* prompt;
  std::vector<const char*> answers;  // Beside `completion`.
  bool is_instruction = false;
};

const std::vector<KnownLayout>& KnownLayouts() {
  static const auto* const layouts = new std::vector<KnownLayout>{
      {"prompt", "prompt"},
      {"messages", "messages"},
      {"ShareGPT", "conversations"},
      {"ShareGPT", "conversation"},
      {"Alpaca", "instruction", {"output", "response"}, true},
      {"ms-swift's query", "query", {"response"}, true},
      {"Alpaca", "input", {"output"}, true}};
  return *layouts;
}

absl::Status NoPrompt(const RowLayout& layout, Cells& cells) {
  const std::vector<std::string> wanted = layout.PromptColumns();
  std::vector<std::string> present = cells.names();
  for (const std::string& name : wanted) {
    if (cells.Has(name) && (name != "input" || cells.Has("output")))
      return InputError("the prompt is empty");
  }
  constexpr size_t kMostNames = 12;
  for (std::string& name : present) name = DumpJson(name.substr(0, 60));
  if (present.size() > kMostNames) {
    present.resize(kMostNames);
    present.emplace_back("...");
  }
  return InputError("the row has no column \"",
                    wanted.size() == 1 ? wanted[0] : R"(prompt" or "messages)", "\", only [",
                    absl::StrJoin(present, ", "),
                    "]. Set dataset.prompt_column to the one that holds the prompt, or "
                    "dataset.prompt_template if it takes several.");
}

// A table's cell holds a list of messages as JSON. Any other string is left as it is.
absl::StatusOr<Json> UnpackMessages(Json prompt) {
  if (!prompt.is_string()) return prompt;
  absl::string_view rest = absl::StripAsciiWhitespace(StringOf(prompt));
  if (rest == "[]") return Json::array();
  if (!absl::ConsumePrefix(&rest, "[")) return prompt;
  rest = absl::StripLeadingAsciiWhitespace(rest);
  for (const char* start : {"{'role'", "{'content'", "{'from'", "{'value'"}) {
    if (!absl::StartsWith(rest, start)) continue;
    return InputError(
        "the messages are written as Python prints them, which is not JSON. Store "
        "them with json.dumps, or save the dataset as Parquet.");
  }
  const auto has = [&](const char* key) { return absl::StrContains(rest, key); };
  if (!absl::StartsWith(rest, "{") ||
      !(has("\"role\"") || (has("\"from\"") && has("\"value\"")) || (has("\"human\"") && has("\"assistant\""))))
    return prompt;
  absl::StatusOr<Json> messages = ParsePythonJson(StringOf(prompt));
  if (!messages.ok()) return WithContext(messages.status(), "the messages in the prompt's string");
  return messages;
}

absl::StatusOr<std::vector<Json>> TakeImages(Cells& cells) {
  for (const char* name : {"video", "videos", "audios"}) {
    if (const Json cell = cells.Peek(name); !IsAbsent(cell) && cell.is_structured())
      return InputError("the row has '", name, "', but only text and images are supported");
  }
  Json images = cells.Take("images");
  if (Json image = cells.Take("image"); IsAbsent(images)) images = std::move(image);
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

// Schemas of functions, each an object or its JSON. A list of anything else is a column like
// others. ShareGPT's and OpenAI's older `functions` lack the wrapper that templates expect.
absl::StatusOr<Json> ReadTools(Cells& cells, bool wraps) {
  for (const std::string name : {"tools", "functions"}) {
    ASSIGN_OR_RETURN(Json tools, cells.PeekList(name));
    for (Json& tool : tools) {
      if (tool.is_string()) tool = ParsePythonJson(StringOf(tool)).value_or(Json());
      if (tool.contains("name") && (wraps || name == "functions"))
        tool = {{"type", "function"}, {"function", std::move(tool)}};
    }
    const auto is_schema = [&](const Json& tool) {
      return name == "tools" ? tool.is_object() : tool.contains("function");
    };
    if (tools.is_null() || !std::ranges::all_of(tools, is_schema)) continue;
    cells.Read(name);
    return tools;
  }
  return Json();
}

// Alpaca and ms-swift keep the turns before a prompt in `history`, as pairs, and `system`.
absl::Status ReadEarlier(Cells& cells, bool has_answers, RowParts& parts) {
  ASSIGN_OR_RETURN(const Json history, cells.PeekList("history"));
  Json& messages = parts.earlier;
  for (const Json& turn : history) {
    if (turn.contains("role") || LooksLikeMessage(turn)) {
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
  if (!messages.empty()) cells.Read("history");
  // Beside TRL's and verl's `prompt` for sampling, a column of that name is only data.
  if (parts.column == "prompt" && messages.empty() && !has_answers && !cells.Has("completion"))
    return absl::OkStatus();
  for (const char* name : {"system", "system_prompt"}) {
    if (const Json system = cells.Peek(name); !system.is_string() || IsAbsent(system)) continue;
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", cells.Read(name)}});
    break;
  }
  return absl::OkStatus();
}

// An answer is text, unless it is written as messages.
absl::StatusOr<Json> AsCompletion(Json cell, const std::string& column) {
  if (cell.is_binary()) return InputError("'", column, "' holds bytes, not text");
  const auto is_messages = [](const Json& list) {
    return list.is_array() && !list.empty() && std::ranges::all_of(list, LooksLikeMessage);
  };
  if (LooksLikeMessage(cell)) return Json::array({std::move(cell)});
  if (!cell.is_string()) return is_messages(cell) ? cell : Json(DumpJson(cell));
  const absl::StatusOr<Json> unpacked = UnpackMessages(cell);
  if (unpacked.ok()) return is_messages(*unpacked) ? *unpacked : cell;
  const bool meant_messages = absl::StrContains(StringOf(cell), "assistant") &&
                              absl::StrContains(StringOf(cell), "content");
  return meant_messages ? unpacked : cell;
}

// The answer stays a column too, for rewards. Under sampling only an instruction's is read.
absl::Status ReadCompletion(Cells& cells, const RowLayout& layout, const KnownLayout* known,
                            RowParts& parts) {
  std::vector<std::string> names;
  if (known != nullptr) names.assign(known->answers.begin(), known->answers.end());
  if (layout.has_answers) names.insert(names.begin(), "completion");
  if (!layout.completion_column.empty()) names = {layout.completion_column};
  for (const std::string& name : names) {
    if (parts.completion_column.empty() || cells.Has(name)) parts.completion_column = name;
    const Json cell = cells.Read(name);
    if (cell.is_null() || (cell.is_string() && IsAbsent(cell))) {
      parts.has_empty_completion |= cells.Has(name);
      continue;
    }
    ASSIGN_OR_RETURN(parts.completion, AsCompletion(cell, name));
    break;
  }
  return absl::OkStatus();
}

// Alpaca's `input` follows its instruction on a new line, as in LLaMA-Factory and ms-swift.
absl::Status AddInput(Cells& cells, RowParts& parts) {
  for (const char* name : {"input", "context"}) {
    const Json input = cells.Read(name);
    if (IsAbsent(input)) continue;
    if (!parts.prompt.is_string() || input.is_binary())
      return InputError("'", name, "' can only follow an instruction as text");
    const std::string text = input.is_string() ? StringOf(input) : DumpJson(input);
    parts.prompt = IsAbsent(parts.prompt) ? text : StringOf(parts.prompt) + "\n" + text;
  }
  return absl::OkStatus();
}

absl::Status FillTemplate(Cells& cells, const RowLayout& layout, RowParts& parts) {
  ASSIGN_OR_RETURN(std::string text, layout.prompt_template->Fill(
                                         [&](const std::string& name) { return cells.Read(name); }));
  cells.rest().erase("prompt");
  parts = {.layout = "dataset.prompt_template", .column = "prompt", .prompt = std::move(text)};
  if (layout.has_chat_template)
    parts.prompt = Json::array({{{"role", "user"}, {"content", std::move(parts.prompt)}}});
  return absl::OkStatus();
}

// The first column that holds a prompt. Empty if none does.
std::string PromptColumnOf(Cells& cells, const RowLayout& layout) {
  std::vector<std::string> names = layout.PromptColumns();
  const bool has_completion = !IsAbsent(
      cells.Peek(layout.completion_column.empty() ? "completion" : layout.completion_column));
  // Beside whole conversations, many datasets keep the first question as `prompt`.
  if (layout.has_answers && !has_completion && names.size() > 1)
    std::rotate(names.begin(), names.begin() + 1, std::ranges::find(names, "instruction"));
  for (const std::string& name : names) {
    // Alone, `input` is too common a name to stand for Alpaca's.
    if (name == "input" && names.size() > 1 && !cells.Has("output")) continue;
    if (cells.IsSet(name)) return name;
  }
  return "";
}

}  // namespace

std::vector<std::string> RowLayout::PromptColumns() const {
  if (prompt_template) return prompt_template->columns();
  if (!prompt_column.empty() && prompt_column != "prompt") return {prompt_column};
  std::vector<std::string> names;
  for (const KnownLayout& known : KnownLayouts()) names.emplace_back(known.prompt);
  if (!needs_prompt) names.emplace_back("text");
  return names;
}

std::vector<std::string> RowLayout::CompletionColumns() const {
  if (!has_answers) return {};
  if (!completion_column.empty()) return {completion_column};
  return {"completion", "output", "response"};
}

absl::StatusOr<RowParts> FindParts(Cells& cells, const RowLayout& layout) {
  RowParts parts;
  const KnownLayout* known = nullptr;
  if (layout.prompt_template) {
    RETURN_IF_ERROR(FillTemplate(cells, layout, parts));
  } else {
    parts.column = PromptColumnOf(cells, layout);
    if (parts.column.empty()) return NoPrompt(layout, cells);
    const auto& all = KnownLayouts();
    const auto found = std::ranges::find(all, absl::AsciiStrToLower(parts.column), &KnownLayout::prompt);
    if (found != all.end()) known = &*found;
    parts.layout = known != nullptr ? known->name : parts.column;
    // A column that the job names is read as it is written.
    parts.is_instruction = known != nullptr && known->is_instruction && layout.PromptColumns().size() > 1;
    ASSIGN_OR_RETURN(parts.prompt, UnpackMessages(cells.Take(parts.column)));
    if (known != nullptr && known->prompt == absl::string_view("instruction"))
      RETURN_IF_ERROR(AddInput(cells, parts));
  }
  RETURN_IF_ERROR(ReadCompletion(cells, layout, known, parts));
  ASSIGN_OR_RETURN(parts.images, TakeImages(cells));
  if (parts.column == "text" && !layout.needs_prompt && parts.completion.is_null() &&
      !parts.has_empty_completion) {
    parts.completion = std::exchange(parts.prompt, Json());
    return parts;
  }
  ASSIGN_OR_RETURN(parts.tools, ReadTools(cells, /*wraps=*/parts.layout == "ShareGPT"));
  RETURN_IF_ERROR(ReadEarlier(cells, layout.has_answers, parts));
  return parts;
}

}  // namespace cohort
