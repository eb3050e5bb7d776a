#include "text/tool_calls.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "runtime/base/json.h"
#include "text/argument_types.h"
#include "text/literals.h"

namespace cohort {
namespace {

using Calls = std::vector<ToolCall>;

// The white space before it goes even if the mark is not there.
bool TakeMark(absl::string_view& text, absl::string_view mark) {
  text = absl::StripLeadingAsciiWhitespace(text);
  return absl::ConsumePrefix(&text, mark);
}

// Takes a name that is not empty and holds none of `ends`, if the first of those follows it.
std::optional<std::string> TakeName(absl::string_view& text, absl::string_view ends) {
  constexpr size_t kLongestName = 256;
  const size_t end = text.substr(0, kLongestName).find_first_of(ends);
  if (end == 0 || end == text.npos || text[end] != ends[0]) return std::nullopt;
  return std::string(std::exchange(text, text.substr(end)).substr(0, end));
}

std::optional<Calls> OneCall(const std::string& name, Json arguments, const CallReader& reader) {
  arguments = TypedArguments(std::move(arguments), FindFunction(reader.tools, name),
                             /*are_bare=*/reader.syntax == CallSyntax::kXml);
  return Calls{{name, ExactJson(arguments)}};
}

// Models also write a call in the shape of its schema, or of OpenAI's API.
std::optional<Calls> CallInJson(const Json& written, const CallReader& reader) {
  const bool is_nested = written.contains("function") && written["function"].is_object();
  const Json& call = is_nested ? written["function"] : written;
  if (!call.is_object()) return std::nullopt;
  const Json name = call.value("name", call.value("function", Json()));
  if (!name.is_string()) return std::nullopt;
  Json arguments = call.value("arguments", call.value("parameters", Json()));
  if (arguments.is_null()) arguments = Json::object();
  if (arguments.is_string()) {
    absl::string_view text = arguments.get_ref<const std::string&>();
    std::optional<Json> inner = TakeJsonLiteral(text);
    if (inner && inner->is_object() && text.empty()) arguments = *std::move(inner);
  }
  return OneCall(name, std::move(arguments), reader);
}

std::optional<Calls> TakeJsonInTags(absl::string_view& text, const CallReader& reader) {
  if (!absl::ConsumePrefix(&text, "<tool_call>")) return Calls();
  const std::optional<Json> written = TakeJsonLiteral(text);
  if (!written || !(TakeMark(text, "</tool_call>") || (text.empty() && !reader.ended)))
    return std::nullopt;
  return CallInJson(*written, reader);
}

// A closing tag within a line of the value is part of it.
std::optional<absl::string_view> TakeXmlValue(absl::string_view& text) {
  constexpr absl::string_view kClose = "</parameter>";
  for (size_t end = 0; (end = text.find(kClose, end)) != text.npos; ++end) {
    absl::string_view value = text.substr(0, end);
    const absl::string_view rest =
        absl::StripLeadingAsciiWhitespace(text.substr(end + kClose.size()));
    if (!absl::EndsWith(value, "\n") && !absl::StartsWith(rest, "<parameter=") &&
        !absl::StartsWith(rest, "</function>") && !absl::StartsWith(rest, "</tool_call>")) {
      continue;
    }
    text = rest;
    // The template puts the value on lines of its own.
    return absl::StripSuffix(absl::StripPrefix(value, "\n"), "\n");
  }
  return std::nullopt;
}

std::optional<Calls> TakeXml(absl::string_view& text, const CallReader& reader) {
  if (!absl::ConsumePrefix(&text, "<tool_call>") || !TakeMark(text, "<function=")) return Calls();
  const std::optional<std::string> name = TakeName(text, ">\n");
  if (!name || !TakeMark(text, ">")) return std::nullopt;
  Json arguments = Json::object();
  while (TakeMark(text, "<parameter=")) {
    const std::optional<std::string> key = TakeName(text, ">\n");
    const auto value = key && absl::ConsumePrefix(&text, ">") ? TakeXmlValue(text) : std::nullopt;
    if (!value) return std::nullopt;
    arguments[*key] = std::string(*value);
  }
  const bool is_whole = TakeMark(text, "</function>");
  if (!TakeMark(text, "</tool_call>") && !(is_whole && text.empty())) return std::nullopt;
  return OneCall(*name, std::move(arguments), reader);
}

// Only its keys tell such a call from an answer in JSON.
bool HasKeysOfCall(const Json& written) {
  return written.is_object() &&
         (written.value("type", Json()) == "function" ||
          ((written.contains("name") || written.contains("function")) &&
           (written.contains("parameters") || written.contains("arguments"))));
}

// The calls end the turn. Llama puts semicolons between several.
std::optional<Calls> TakeBareJson(absl::string_view& text, const CallReader& reader) {
  if (!absl::StartsWith(text, "{")) return Calls();
  Calls calls;
  do {
    const std::optional<Json> written = TakeJsonLiteral(text);
    if (!written || !HasKeysOfCall(*written)) {
      const bool has_begun =
          !calls.empty() ||
          (!written && TakeMark(text, "{\"name\":") && TakeMark(text, "\"") &&
           TakeName(text, "\"") && TakeMark(text, "\",") && TakeMark(text, "\"parameters\":"));
      return has_begun ? std::nullopt : std::optional(calls);
    }
    const std::optional<Calls> call = CallInJson(*written, reader);
    if (!call) return std::nullopt;
    calls.push_back(call->front());
  } while (TakeMark(text, ";") && !absl::StripAsciiWhitespace(text).empty());
  if (!reader.ended || !absl::StripAsciiWhitespace(text).empty()) return std::nullopt;
  return calls;
}

std::optional<Calls> TakeGemma(absl::string_view& text, const CallReader& reader) {
  if (!absl::ConsumePrefix(&text, kGemmaCallOpen) || !TakeMark(text, "call:")) return Calls();
  const std::optional<std::string> name = TakeName(text, "{<\n");
  std::optional<Json> arguments = name ? TakeLiteral(text) : std::nullopt;
  if (!arguments || !(TakeMark(text, kGemmaCallClose) || (text.empty() && !reader.ended)))
    return std::nullopt;
  return OneCall(*name, *std::move(arguments), reader);
}

struct CallForm {
  CallSyntax syntax;
  // Each ends where a token does. The last two go around a function's name.
  absl::string_view before_any, before_name, after_name;
  std::optional<Calls> (*take)(absl::string_view&, const CallReader&);
};

constexpr CallForm kCallForms[] = {
    {CallSyntax::kJsonInTags, "<tool_call>\n{\"name\": \"", "",
     "\", \"arguments\":", TakeJsonInTags},
    {CallSyntax::kXml, "<tool_call>\n<function", "=", ">\n", TakeXml},
    {CallSyntax::kBareJson, "{\"name\": \"", "", "\", \"parameters\":", TakeBareJson},
    {CallSyntax::kGemma, "<|tool_call>call:", "", "{", TakeGemma}};

}  // namespace

CallSyntax SyntaxOf(const ChatTemplate& chat) {
  static const Json messages = *ParseJson(R"([{"role": "user", "content": "a"},
      {"role": "assistant", "content": "", "tool_calls": [
        {"type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}]}])");
  static const Json tools = *ParseJson(R"([{"type": "function", "function": {"name": "other",
      "description": "", "parameters": {"type": "object", "properties": {}}}}])");
  const std::string text =
      chat.Render(messages, {{"tools", tools}}, /*add_generation_prompt=*/false).value_or("");
  if (absl::StrContains(text, "<function=probe>")) return CallSyntax::kXml;
  for (const CallSyntax syntax : {CallSyntax::kBareJson, CallSyntax::kGemma}) {
    if (absl::StrContains(text, CallOpening(syntax, "probe"))) return syntax;
  }
  const size_t tag = text.rfind("<tool_call>");
  return tag != text.npos && text.find("\"probe\"", tag) != text.npos ? CallSyntax::kJsonInTags
                                                                      : CallSyntax::kNone;
}

std::string CallOpening(CallSyntax syntax, absl::string_view function) {
  const auto* const form = std::ranges::find(kCallForms, syntax, &CallForm::syntax);
  if (form == std::end(kCallForms)) return "";
  if (function.empty()) return std::string(form->before_any);
  return absl::StrCat(form->before_any, form->before_name, function, form->after_name);
}

absl::string_view CallClosing(CallSyntax syntax) {
  if (syntax == CallSyntax::kJsonInTags || syntax == CallSyntax::kXml) return "</tool_call>";
  return syntax == CallSyntax::kGemma ? kGemmaCallClose : "";
}

std::optional<Calls> CallReader::Take(absl::string_view& text) const {
  const auto* const form = std::ranges::find(kCallForms, syntax, &CallForm::syntax);
  if (form == std::end(kCallForms)) return Calls();
  absl::string_view rest = text;
  std::optional<Calls> calls = form->take(rest, *this);
  if (calls && !calls->empty()) text = absl::StripLeadingAsciiWhitespace(rest);
  return calls;
}

}  // namespace cohort
