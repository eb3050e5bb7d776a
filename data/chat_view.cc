#include "data/chat_view.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "data/cells.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// Those that are traced by marks, and those that tell a model nothing: ids, and records of where a
// message came from.
constexpr const char* kKnownFields =
    "role content reasoning_content tool_calls name id "
    "turn turn_identifier index type annotations metadata timestamp created created_at "
    "create_time date language lang country state hashed_ip header toxic redacted model "
    "finish_reason logprobs usage cache_control status source markdown";

// Marks in the parts of a conversation, to be looked for in its rendering.
class Tracers {
 public:
  std::string New(std::string part, int message) {
    traced_.emplace_back(std::move(part), message);
    return absl::StrCat(kStart, traced_.size() - 1, "q");
  }

  // The first whose mark the text lacks, or null.
  const std::pair<std::string, int>* FirstMissing(absl::string_view text) const {
    std::vector<bool> found(traced_.size());
    for (const absl::string_view rest : absl::StrSplit(text, kStart)) {
      size_t number = 0;
      if (absl::SimpleAtoi(rest.substr(0, rest.substr(0, 12).find('q')), &number) &&
          number < found.size())
        found[number] = true;
    }
    const size_t missing = std::ranges::find(found, false) - found.begin();
    return missing == found.size() ? nullptr : &traced_[missing];
  }

 private:
  // No filter changes these letters, and no row has them.
  static constexpr const char* kStart = "qzj7x0wk4v";

  std::vector<std::pair<std::string, int>> traced_;
};

void TraceText(Json& cell, const std::string& part, int index, bool is_assistant,
               Tracers& tracers) {
  if (!cell.is_string() || IsAbsent(cell)) return;
  const std::string& text = StringOf(cell);
  // A thought before it may go: templates drop those of earlier turns, as the model was trained.
  const auto split = is_assistant ? SplitThought(text) : std::nullopt;
  if (split && split->text.empty()) return;
  size_t begin = split ? split->text.data() - text.data() : 0;
  std::string traced = text.substr(0, begin) + tracers.New(part, index);
  cell = traced + text.substr(begin) + tracers.New(part, index);
}

absl::Status TraceMessage(Json& message, int index, bool traces_thought, Tracers& tracers) {
  const std::string role = message["role"];
  const std::string text = message.contains("tool_calls") ? "the text beside the tool_calls"
                                                          : absl::StrCat("the ", role, "'s text");
  if (Json& content = message["content"]; content.is_array()) {
    for (Json& part : content) {
      if (part.contains("text")) TraceText(part["text"], text, index, false, tracers);
    }
  } else {
    TraceText(content, text, index, role == "assistant", tracers);
  }
  if (message.contains("reasoning_content") && (traces_thought || role != "assistant"))
    TraceText(message["reasoning_content"], "the reasoning_content", index, false, tracers);
  if (!message.contains("tool_calls")) return absl::OkStatus();
  for (Json& call : message["tool_calls"]) {
    Json& function = call["function"];
    if (!function["arguments"].is_object()) {
      return InputError("message ", index + 1, ": the arguments of its call of ",
                        QuoteCell(function["name"]), " are not a JSON object");
    }
    function["name"] = StringOf(function["name"]) + tracers.New("the tool_calls", index);
    const std::string mark = tracers.New("the arguments of the tool_calls", index);
    if (function["arguments"].empty()) {
      function["name"] = StringOf(function["name"]) + mark;
    } else {
      function["arguments"]["traced"] = mark;
    }
  }
  return absl::OkStatus();
}

// One name for all of a role's messages tells no speakers apart.
std::set<std::string> RolesWithSeveralNames(const Json& messages) {
  std::map<std::string, Json> names;
  std::set<std::string> roles;
  for (const Json& message : messages) {
    if (!message.contains("name") || message["role"] == "tool" || message["role"] == "ipython")
      continue;
    if (names.try_emplace(message["role"], message["name"]).first->second != message["name"])
      roles.insert(message["role"]);
  }
  return roles;
}

// As Python's json.dumps, and so most models, write it.
std::string SpacedJson(const Json& value) {
  return absl::StrReplaceAll(DumpJson(value, /*indent=*/0), {{",\n", ", "}, {"\n", ""}});
}

// Null if the template takes the message's own.
const char* RoleFor(const TemplateHabits& habits, const Json& message) {
  const std::string& role = StringOf(message["role"]);
  if (role == "developer" && !habits.shows_developer) return "system";
  return role == "ipython" && !habits.shows_ipython ? "tool" : nullptr;
}

Json Adapted(const TemplateHabits& habits, Json messages) {
  for (Json& message : messages) {
    if (const char* const role = RoleFor(habits, message)) message["role"] = role;
    // Some templates read only this name.
    if (message.contains("reasoning_content"))
      message["reasoning"] = Json(message["reasoning_content"]);
    if (!message.contains("tool_calls")) continue;
    if (habits.calls_without_content && IsAbsent(message["content"])) message["content"] = nullptr;
    for (Json& call : message["tool_calls"]) {
      Json& written = call["function"]["arguments"];
      if (habits.arguments_as_text && !written.is_string()) written = SpacedJson(written);
    }
  }
  return messages;
}

Json TrialMessage(const char* role, const char* content) {
  return {{"role", role}, {"content", content}};
}

}  // namespace

TemplateHabits TemplateHabits::Of(const ChatTemplate& chat_template) {
  constexpr const char* kSought = "qzj7x0wk4v";
  TemplateHabits habits = {.shows_developer = true, .shows_ipython = true};
  const ChatView view = {chat_template, habits, "", Json::object()};
  const auto render = [&](const Json& messages) {
    return view.Render(messages, false).value_or("");
  };
  const auto shows = [&](const Json& messages) {
    const std::string text = render(messages);
    // A template that expects text prints an object as Python does.
    return absl::StrContains(text, kSought) && !absl::StrContains(text, "{'x': ");
  };
  const Json question = TrialMessage("user", "a");
  const auto call = [](const char* value) {
    Json message = TrialMessage("assistant", "");
    const Json function = {{"name", "f"}, {"arguments", {{"x", value}}}};
    message["tool_calls"] =
        Json::array({{{"id", "123456789"}, {"type", "function"}, {"function", function}}});
    return message;
  };
  for (int form = 0; form <= 4; ++form) {
    habits.arguments_as_text = form & 1;
    habits.calls_without_content = form & 2;
    if (shows(Json::array({question, call(kSought)}))) break;
  }
  habits.shows_developer = shows(Json::array({TrialMessage("developer", kSought), question}));
  habits.shows_ipython =
      shows(Json::array({question, call("b"), TrialMessage("ipython", kSought)}));
  Json thinking = TrialMessage("assistant", "b");
  thinking["reasoning_content"] = kSought;
  const std::string with_thought = render(Json::array({question, thinking}));
  const size_t thought = with_thought.find(kSought);
  // It opens a thought for the model, or writes one with these marks, or drops one that has them.
  habits.thought = ThoughtOpenedBy(view.Render(Json::array({question}), true).value_or(""));
  for (const ThoughtMarks& marks : kThoughtMarks) {
    const std::string answer = absl::StrCat(marks.open, kSought, marks.close, "kept");
    const std::string later =
        render(Json::array({question, TrialMessage("assistant", answer.c_str()), question}));
    if (absl::StrContains(absl::ClippedSubstr(with_thought, thought), marks.close) ||
        (absl::StrContains(later, "kept") && !absl::StrContains(later, kSought)))
      habits.thought = &marks;
  }
  habits.thinks = habits.thought != nullptr || thought != std::string::npos;
  return habits;
}

absl::StatusOr<std::string> ChatView::Render(const Json& messages,
                                             bool add_generation_prompt) const {
  const auto reasons = [](const Json& message) { return message.contains("reasoning_content"); };
  const bool differs = Adapts(messages) || std::ranges::any_of(messages, reasons);
  const Json adapted = differs ? Adapted(habits, messages) : Json();
  absl::StatusOr<std::string> text =
      chat_template.Render(differs ? adapted : messages, arguments, add_generation_prompt, now);
  absl::string_view error = text.status().message();
  if (absl::ConsumePrefix(&error, "chat template ")) return InputError(name, ", ", error);
  return text;
}

bool ChatView::Adapts(const Json& messages) const {
  const bool adapts_calls = habits.arguments_as_text || habits.calls_without_content;
  return std::ranges::any_of(messages, [&](const Json& message) {
    return RoleFor(habits, message) != nullptr || (adapts_calls && message.contains("tool_calls"));
  });
}

absl::Status ChatView::NotShown(absl::string_view part, int message) const {
  return InputError(name, " does not show ", part, " of message ", message + 1,
                    ". Remove that, or set chat_template to one that does.");
}

absl::Status ChatView::CheckShown(const Json& messages, bool add_generation_prompt,
                                  int first) const {
  static const auto* const known = new std::set<std::string>(absl::StrSplit(kKnownFields, ' '));
  const std::set<std::string> named = RolesWithSeveralNames(messages);
  std::set<std::pair<std::string, std::string>> tried;  // Each role's fields, once.
  Tracers tracers;
  Json traced = messages;
  for (int index = first; index < std::ssize(messages); ++index) {
    RETURN_IF_ERROR(TraceMessage(traced[index], index, !habits.thinks, tracers));
    for (const auto& [field, value] : messages[index].items()) {
      const bool matters = field == "name" ? named.contains(messages[index]["role"])
                                           : !known->contains(field) && !field.ends_with("_id");
      if (!matters || IsAbsent(value) || value == false) continue;
      if (!tried.emplace(StringOf(messages[index]["role"]), field).second) continue;
      Json without = messages;
      without[index].erase(field);
      if (Render(without, add_generation_prompt) == Render(messages, add_generation_prompt))
        return NotShown(absl::StrCat("the field ", QuoteCell(field)), index);
    }
  }
  ASSIGN_OR_RETURN(const std::string text, Render(traced, add_generation_prompt));
  const auto* const missing = tracers.FirstMissing(text);
  return missing == nullptr ? absl::OkStatus() : NotShown(missing->first, missing->second);
}

}  // namespace cohort
