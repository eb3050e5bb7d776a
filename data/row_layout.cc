#include "data/row_layout.h"

#include <re2/re2.h>

#include <algorithm>
#include <span>
#include <utility>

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
  static const auto* const layouts =
      new std::vector<KnownLayout>{{"prompt", "prompt"},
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
    if (cells.Has(name) && !cells.IsSet(name) && (name != "input" || cells.Has("output")))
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
absl::StatusOr<Json> UnpackMessages(Json cell) {
  if (!cell.is_string()) return cell;
  absl::string_view rest = absl::StripAsciiWhitespace(StringOf(cell));
  if (!absl::ConsumePrefix(&rest, "[")) return cell;
  rest = absl::StripLeadingAsciiWhitespace(rest);
  const auto has_keys = [&](const char* quote) {
    const auto has = [&](const char* key) {
      return absl::StrContains(rest, absl::StrCat(quote, key, quote));
    };
    return absl::StartsWith(rest, "{") &&
           ((has("role") && (has("content") || has("tool_calls"))) ||
            (has("from") && has("value")) || (has("human") && has("assistant")));
  };
  if (absl::StartsWith(rest, "{'") && has_keys("'")) {
    return InputError(
        "the messages are written as Python prints them, which is not JSON. Store "
        "them with json.dumps, or save the dataset as Parquet.");
  }
  if (!has_keys("\"")) return cell;
  absl::StatusOr<Json> messages = ParsePythonJson(StringOf(cell));
  if (!messages.ok()) return WithContext(messages.status(), "the messages in the cell's string");
  return messages;
}

// A column with such a name may also hold a title or a transcript.
bool IsVideoOrSound(const Json& cell) {
  static const LazyRE2 kFile = {
      R"((?i)\.(mp4|m4[av]|mov|avi|mkv|webm|mpe?g|wav|mp3|flac|ogg|opus)\W*$)"};
  return !IsAbsent(cell) && (cell.is_string() ? RE2::PartialMatch(StringOf(cell), *kFile)
                                              : cell.is_structured() || cell.is_binary());
}

absl::StatusOr<std::vector<Json>> TakeImages(Cells& cells) {
  for (const char* name : {"video", "videos", "audio", "audios"}) {
    if (!IsVideoOrSound(cells.Peek(name))) continue;
    return InputError("the row has '", name, "', but only text and images are supported. If the ",
                      "model need not see it, rename the column.");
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
absl::Status ReadTools(Cells& cells, RowParts& parts) {
  for (const std::string name : {"tools", "functions"}) {
    ASSIGN_OR_RETURN(Json tools, cells.PeekList(name));
    bool is_wrapped = false;
    if (Json one = cells.Peek(name); tools.is_null()) {
      if (one.is_string()) one = ParsePythonJson(StringOf(one)).value_or(Json());
      is_wrapped = one.contains("function") || (one.contains("name") && one.contains("parameters"));
      if (is_wrapped) tools = Json::array({std::move(one)});
    }
    for (Json& tool : tools) {
      if (tool.is_string()) tool = ParsePythonJson(StringOf(tool)).value_or(Json());
      if (!tool.contains("name") || (name == "tools" && parts.layout != "ShareGPT")) continue;
      tool = {{"type", "function"}, {"function", std::move(tool)}};
      is_wrapped = true;
    }
    const auto is_schema = [&](const Json& tool) {
      return name == "tools" ? tool.is_object() : tool.contains("function");
    };
    if (tools.is_null() || !std::ranges::all_of(tools, is_schema)) continue;
    cells.Read(name);
    parts.tools = std::move(tools);
    if (is_wrapped || name != "tools") parts.new_rule = "its '" + name + "'";
    break;
  }
  return absl::OkStatus();
}

// Alpaca and ms-swift keep the turns before a prompt in `history`, as pairs, and `system`.
absl::Status ReadEarlier(Cells& cells, RowParts& parts) {
  ASSIGN_OR_RETURN(const Json history, cells.PeekList("history"));
  Json& messages = parts.earlier;
  for (const Json& turn : history) {
    if (turn.contains("role") || turn.contains("human") || LooksLikeMessage(turn)) {
      if (!turn.contains("role")) parts.new_rule = "its 'history'";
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
  // A `prompt` of TRL's or verl's is often built from other columns, which stay in the row.
  const bool is_trls = parts.column == "prompt" && messages.empty();
  if (is_trls && parts.prompt.is_array() && !parts.prompt.empty() && parts.prompt[0].is_object() &&
      parts.prompt[0].value("role", Json()) == "system")
    return absl::OkStatus();
  for (const std::string name : {"system", "system_prompt"}) {
    const Json system = cells.Peek(name);
    if (IsAbsent(system) || !(system.is_string() || system.is_array())) continue;
    if (is_trls || system.is_array() || name != "system" || !cells.rest().contains(name))
      parts.new_rule = "its '" + name + "'";
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", cells.Read(name)}});
    break;
  }
  return absl::OkStatus();
}

// An answer is text, unless it is written as messages. After a chat, a role may be misspelt.
absl::StatusOr<Json> AsCompletion(Json cell, const std::string& column, bool follows_chat) {
  if (cell.is_binary()) return InputError("'", column, "' holds bytes, not text");
  const auto is_message = [&](const Json& item) {
    return LooksLikeMessage(item) ||
           (follows_chat && item.size() == 2 && item.contains("role") && item.contains("content"));
  };
  const auto is_messages = [&](const Json& list) {
    return list.is_array() && std::ranges::any_of(list, is_message);
  };
  if (is_message(cell)) return Json::array({std::move(cell)});
  if (!cell.is_string()) return is_messages(cell) ? cell : Json(DumpJson(cell));
  const absl::StatusOr<Json> unpacked = UnpackMessages(cell);
  if (unpacked.ok()) return is_messages(*unpacked) ? *unpacked : cell;
  return absl::StrContains(StringOf(cell), "assistant") ? unpacked : cell;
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
      parts.has_empty_completion |= cells.Has(name) || !layout.completion_column.empty();
      continue;
    }
    parts.is_empty_list = cell.is_array() && cell.empty();
    ASSIGN_OR_RETURN(parts.completion, AsCompletion(cell, name, parts.prompt.is_array()));
    break;
  }
  // If messages end with a question, these say that their assistant's turns are only examples.
  const bool is_whole = parts.prompt.is_array() && parts.column != "prompt";
  for (const char* name : {"output", "response", "chosen", "answer", "solution"})
    parts.has_empty_completion |= is_whole && !IsAbsent(cells.Peek(name));
  return absl::OkStatus();
}

absl::Status RefuseBadExample(const Cells& cells, const RowParts& parts) {
  for (const char* name : {"label", "kto_tag"}) {
    const Json mark = cells.Peek(name);
    const bool is_false =
        mark == false || (mark.is_string() && absl::EqualsIgnoreCase(StringOf(mark), "false"));
    if (!is_false || absl::EqualsIgnoreCase(parts.completion_column, name)) continue;
    return InputError("its '", name, "' is false, which in KTO's rows marks an answer to avoid. ",
                      "Leave such rows out or, if it means something else, rename the column.");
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
    parts.new_rule = absl::StrCat("its '", name, "'");
    const std::string text = input.is_string() ? StringOf(input) : DumpJson(input);
    parts.prompt = IsAbsent(parts.prompt) ? text : StringOf(parts.prompt) + "\n" + text;
  }
  return absl::OkStatus();
}

absl::Status FillTemplate(Cells& cells, const RowLayout& layout, RowParts& parts) {
  ASSIGN_OR_RETURN(std::string text, layout.prompt_template->Fill([&](const std::string& name) {
    return cells.Read(name);
  }));
  cells.rest().erase("prompt");
  parts = {.layout = "dataset.prompt_template", .column = "prompt", .prompt = std::move(text)};
  if (layout.has_chat_template)
    parts.prompt = Json::array({{{"role", "user"}, {"content", std::move(parts.prompt)}}});
  return absl::OkStatus();
}

bool Fits(const KnownLayout& known, const Cells& cells) {
  if (!cells.IsSet(known.prompt)) return false;
  // These names are too common to stand for a layout by themselves.
  if (known.prompt == absl::string_view("input")) return cells.Has("output");
  if (known.name != absl::string_view("ShareGPT")) return true;
  const Json cell = cells.Peek(known.prompt);
  return cell.is_array() ||
         (cell.is_string() && absl::StartsWith(absl::StripAsciiWhitespace(StringOf(cell)), "["));
}

// Some of Alpaca's copies have a `prompt` that is the whole row as one text.
bool PromptHasTheAnswer(const Cells& cells) {
  const auto text = [&](const char* name) {
    const Json cell = cells.Peek(name);
    return cell.is_string() ? std::string(absl::StripAsciiWhitespace(StringOf(cell))) : "";
  };
  const std::string output = text("output"), instruction = text("instruction");
  if (output.empty() || instruction.empty()) return false;
  const std::string prompt = text("prompt"), input = text("input");
  return prompt.ends_with(output) && absl::StrContains(prompt, instruction) &&
         !prompt.ends_with(input.empty() ? instruction : input);
}

// The column that holds the prompt. Empty if none does.
std::string PromptColumnOf(const Cells& cells, const RowLayout& layout) {
  if (const auto names = layout.PromptColumns(); names.size() == 1)
    return cells.IsSet(names[0]) ? names[0] : "";
  const auto has = [&](const char* name) { return cells.Has(name); };
  const std::string completion =
      layout.completion_column.empty() ? "completion" : layout.completion_column;
  const bool has_completion = !IsAbsent(cells.Peek(completion));
  if (layout.has_answers && !has_completion) {
    // Beside a whole conversation, many datasets keep its first question as `prompt`.
    for (const KnownLayout& known : std::span(KnownLayouts()).subspan(1)) {
      if (Fits(known, cells) && (!known.is_instruction || std::ranges::any_of(known.answers, has)))
        return known.prompt;
    }
  }
  if (!has_completion && PromptHasTheAnswer(cells)) return "instruction";
  const bool has_text = !layout.needs_prompt && cells.IsSet("text");
  for (const KnownLayout& known : KnownLayouts()) {
    // An instruction without an answer only describes the row's `text`.
    if (Fits(known, cells) && !(known.is_instruction && has_text && !has_completion))
      return known.prompt;
  }
  return has_text ? "text" : "";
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
    const auto found =
        std::ranges::find(all, absl::AsciiStrToLower(parts.column), &KnownLayout::prompt);
    if (found != all.end()) known = &*found;
    parts.layout = known != nullptr ? known->name : parts.column;
    // A column that the job names is read as it is written.
    parts.is_instruction =
        known != nullptr && known->is_instruction && layout.PromptColumns().size() > 1;
    if (layout.PromptColumns().size() > 1 && (parts.is_instruction || parts.layout == "ShareGPT"))
      parts.new_rule = "its '" + parts.column + "'";
    ASSIGN_OR_RETURN(parts.prompt, UnpackMessages(cells.Take(parts.column)));
    if (parts.prompt == "[]") parts.prompt = Json::array();
    if (known != nullptr && known->prompt == absl::string_view("instruction"))
      RETURN_IF_ERROR(AddInput(cells, parts));
  }
  RETURN_IF_ERROR(ReadCompletion(cells, layout, known, parts));
  ASSIGN_OR_RETURN(parts.images, TakeImages(cells));
  if (parts.column == "text" && !layout.needs_prompt && parts.completion.is_null() &&
      !parts.has_empty_completion) {
    parts.layout = "text";
    parts.completion = std::exchange(parts.prompt, Json());
    return parts;
  }
  if (layout.has_answers) RETURN_IF_ERROR(RefuseBadExample(cells, parts));
  RETURN_IF_ERROR(ReadTools(cells, parts));
  RETURN_IF_ERROR(ReadEarlier(cells, parts));
  return parts;
}

}  // namespace cohort
