#include "text/tool_calls.h"

#include <optional>
#include <string_view>

#include "absl/strings/match.h"
#include "runtime/base/json.h"
#include "runtime/base/strings.h"
#include "text/unicode/unicode.h"

namespace cohort {
namespace {

using std::string_view;

constexpr size_t kNowhere = string_view::npos;

string_view SkipSpace(string_view text) { return unicode::StripStart(text, unicode::IsWhiteSpace); }

std::string Stripped(string_view text) {
  return std::string(unicode::StripEnd(SkipSpace(text), unicode::IsWhiteSpace));
}

bool Take(string_view& text, string_view start) {
  if (!text.starts_with(start)) return false;
  text.remove_prefix(start.size());
  return true;
}

// Takes a name that is not empty and holds none of `ends`, and then the first of those.
std::optional<string_view> TakeName(string_view& text, string_view ends) {
  const size_t end = text.find_first_of(ends);
  if (end == 0 || end == kNowhere || text[end] != ends[0]) return std::nullopt;
  return std::exchange(text, text.substr(end + 1)).substr(0, end);
}

// Takes all up to `close`, and that with the space after it. Returns whether it was there.
bool TakeUntil(string_view& text, string_view close, string_view& body) {
  const size_t end = unicode::Find(text, close);
  body = text.substr(0, end);
  text = end == kNowhere ? string_view() : SkipSpace(text.substr(end + close.size()));
  return end != kNowhere;
}

bool WantsText(const Json& tools, string_view function, string_view parameter) {
  for (const Json& tool : tools) {
    const Json* schema = tool.contains("function") ? &tool["function"] : &tool;
    if (!schema->contains("name") || schema->at("name") != function) continue;
    for (const string_view key :
         {string_view("parameters"), string_view("properties"), parameter, string_view("type")}) {
      if (!schema->contains(key)) return false;
      schema = &schema->at(key);
    }
    return *schema == "string";
  }
  return false;
}

Json XmlArguments(string_view body, string_view function, const Json& tools) {
  constexpr string_view kOpen = "<parameter=";
  Json arguments = Json::object();
  for (size_t at; (at = unicode::Find(body, kOpen)) != kNowhere;) {
    body.remove_prefix(at + kOpen.size());
    const std::optional<string_view> name = TakeName(body, ">\n");
    string_view value;
    if (!name || !TakeUntil(body, "</parameter>", value)) continue;
    const std::string text = Stripped(value);
    arguments[std::string(*name)] =
        WantsText(tools, function, *name) ? Json(text) : ParseJson(text).value_or(Json(text));
  }
  return arguments;
}

class TurnParser {
 public:
  TurnParser(const SampledTurn& turn, CallSyntax syntax, const Json& tools)
      : ended_(turn.ended), syntax_(syntax), tools_(tools), rest_(StdView(turn.text)) {
    if (turn.starts_in_thought) ReadThought();
  }

  Json Parse() && {
    // Of several pieces of text between the other parts, the last is the content.
    for (size_t at = 0; at <= rest_.size();) {
      const string_view before = rest_.substr(0, at);
      string_view after = rest_.substr(at);
      std::optional<string_view> name;
      const bool is_thought = syntax_ != CallSyntax::kBareJson && Take(after, "<think>");
      if (!is_thought && at < rest_.size() && !TakeCallOpening(after, name)) {
        at = std::min(rest_.find_first_of("<{", at + 1), rest_.size());
        continue;
      }
      if (!before.empty()) message_["content"] = Stripped(before);
      if (at == rest_.size()) break;
      rest_ = after;
      at = 0;
      if (is_thought) {
        ReadThought();
      } else if (!ReadCall(name)) {
        return nullptr;
      }
    }
    return std::move(message_);
  }

 private:
  bool TakeCallOpening(string_view& text, std::optional<string_view>& name) const {
    if (syntax_ == CallSyntax::kBareJson) {
      return Take(text, "{\"name\":") && Take(text = SkipSpace(text), "\"") &&
             (name = TakeName(text, "\"")) && Take(text, ",") &&
             Take(text = SkipSpace(text), "\"parameters\":");
    }
    if (syntax_ == CallSyntax::kNone || !Take(text, "<tool_call>")) return false;
    return syntax_ == CallSyntax::kJsonInTags ||
           (Take(text = SkipSpace(text), "<function=") && (name = TakeName(text, ">\n")));
  }

  void ReadThought() {
    string_view body;
    TakeUntil(rest_, "</think>", body);
    message_["reasoning_content"] = Stripped(body);
    if (Stripped(body).empty()) message_.erase("reasoning_content");
  }

  bool ReadCall(std::optional<string_view> name) {
    string_view body;
    bool is_closed = false;
    if (syntax_ == CallSyntax::kBareJson) {
      body = std::exchange(rest_, {});
      is_closed = ended_ && body.ends_with('}');
      body.remove_suffix(is_closed);
    } else {
      is_closed = TakeUntil(rest_, "</tool_call>", body);
    }
    Json function;
    if (syntax_ == CallSyntax::kXml) {
      function = {{"name", *name}, {"arguments", XmlArguments(body, *name, tools_)}};
    } else {
      absl::StatusOr<Json> json = ParseJson(AbslView(body));
      if (!json.ok() || (ended_ && !is_closed)) return false;
      function = name ? Json{{"name", *name}, {"arguments", *std::move(json)}} : *std::move(json);
    }
    if (!function.contains("name") || !function["name"].is_string()) return false;
    if (function["arguments"].is_null()) function["arguments"] = Json::object();
    message_["tool_calls"].push_back({{"type", "function"}, {"function", std::move(function)}});
    return true;
  }

  const bool ended_;
  const CallSyntax syntax_;
  const Json& tools_;
  string_view rest_;
  Json message_ = {{"role", "assistant"}, {"content", ""}};
};

}  // namespace

CallSyntax SyntaxOf(const ChatTemplate& chat) {
  static const Json messages = *ParseJson(R"([{"role": "user", "content": "a"},
      {"role": "assistant", "content": "", "tool_calls": [
        {"type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}]}])");
  const Json tools = Json::array({{{"type", "function"}, {"function", {{"name", "other"}}}}});
  const std::string text =
      chat.Render(messages, {{"tools", tools}}, /*add_generation_prompt=*/false).value_or("");
  if (absl::StrContains(text, "<function=probe>")) return CallSyntax::kXml;
  if (absl::StrContains(text, R"({"name": "probe", "parameters")")) return CallSyntax::kBareJson;
  const size_t tag = text.rfind("<tool_call>");
  return tag != kNowhere && text.find("\"probe\"", tag) != kNowhere ? CallSyntax::kJsonInTags
                                                                    : CallSyntax::kNone;
}

Json ParseTurn(const SampledTurn& turn, CallSyntax syntax, const Json& tools) {
  return TurnParser(turn, syntax, tools).Parse();
}

}  // namespace cohort
