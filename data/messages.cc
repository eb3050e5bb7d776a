#include "data/messages.h"

#include <algorithm>
#include <optional>
#include <set>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "data/cells.h"
#include "runtime/base/status.h"
#include "text/thoughts.h"

namespace cohort {
namespace {

// A message of its own for one or more calls, as JSON.
constexpr absl::string_view kCallRole = "function_call";

// A template leaves out, without a word, a message whose role it does not know.
constexpr std::pair<absl::string_view, absl::string_view> kRoleSpellings[] = {
    {"system", "system"},
    {"user", "user human"},
    {"assistant", "assistant gpt model bot chatgpt"},
    {"tool", "tool function observation tool_response function_response function-response"},
    {"developer", "developer"},
    {"ipython", "ipython"},
    {kCallRole, "function_call function-call tool_call"}};

using FieldNames = std::initializer_list<const char*>;
const FieldNames kRoleFields = {"role", "from"};
const FieldNames kContentFields = {"content", "value"};
const FieldNames kReasoningFields = {"reasoning_content", "reasoning", "thinking", "thought"};
const FieldNames kCallFields = {"tool_calls", "function_call"};
const FieldNames kMaskFields = {"train",     "training",   "trainable", "loss",
                                "loss_mask", "loss_scale", "weight"};

// Parquet and Arrow give every message and part each field that any of them has, as null.
void DropNulls(Json& object) {
  for (auto it = object.begin(); it != object.end();) it = it->is_null() ? object.erase(it) : ++it;
}

// Removes all the spellings of one field, which must agree.
absl::StatusOr<Json> TakeField(Json& object, FieldNames spellings) {
  Json value;
  const char* first = nullptr;
  for (const char* name : spellings) {
    const auto found = object.find(name);
    if (found == object.end()) continue;
    if (IsAbsent(value)) {
      value = std::move(*found);
      first = name;
    } else if (!IsAbsent(*found) && *found != value) {
      return InputError("its '", first, "' and its '", name, "' differ. Remove one.");
    }
    object.erase(found);
  }
  return value;
}

std::optional<absl::string_view> RoleOf(const Json& written) {
  if (!written.is_string()) return std::nullopt;
  const std::string name = absl::AsciiStrToLower(absl::StripAsciiWhitespace(StringOf(written)));
  for (const auto& [role, spellings] : kRoleSpellings) {
    for (const absl::string_view spelling : absl::StrSplit(spellings, ' ')) {
      if (spelling == name) return role;
    }
  }
  return std::nullopt;
}

// Empty for a value that is neither on nor off.
std::optional<bool> SwitchOf(const Json& value) {
  if (value.is_boolean()) return value.get<bool>();
  double number = value.is_number() ? value.get<double>() : -1;
  if (bool on = false; value.is_string() && !absl::SimpleAtod(StringOf(value), &number)) {
    if (absl::SimpleAtob(absl::StripAsciiWhitespace(StringOf(value)), &on)) return on;
    return std::nullopt;
  }
  return number == 0 || number == 1 ? std::optional(number == 1) : std::nullopt;
}

absl::Status ReadMask(Json& fields, Message& message) {
  for (const char* name : {"train_detail", "training_detail"}) {
    if (!IsAbsent(fields.value(name, Json())))
      return InputError("it has '", name, "', but only whole messages can be left out");
  }
  for (const std::string name : kMaskFields) {
    const Json value = fields.value(name, Json());
    fields.erase(name);
    if (IsAbsent(value)) continue;
    const std::optional<bool> on = SwitchOf(value);
    if (!on) {
      return InputError("its '", name, "' is ", DumpJson(value).substr(0, 40),
                        ", but a message is either trained on, with 1, or left out, with 0");
    }
    message.is_masked |= !*on;
    // The others count only for assistants, in the programs that they come from.
    message.is_forced |= *on && (name == "train" || name == "training");
  }
  return absl::OkStatus();
}

void AddReasoning(std::string text, Message& message) {
  // Some files keep the marks around it.
  if (const auto split = SplitThought(text); split && split->text.empty())
    text = std::string(split->thought);
  if (absl::StripAsciiWhitespace(text).empty()) return;
  const std::string before = message.fields.value("reasoning_content", "");
  message.fields["reasoning_content"] = before.empty() ? text : before + "\n" + text;
}

// Returns the first of these that is text.
const std::string* TextIn(const Json& part, FieldNames names) {
  for (const char* name : names) {
    if (part.contains(name) && part[name].is_string()) return &StringOf(part[name]);
  }
  return nullptr;
}

absl::Status AddPart(Json part, Message& message) {
  if (part.is_string()) {
    message.parts.push_back({.text = StringOf(part)});
    return absl::OkStatus();
  }
  if (!part.is_object()) return InputError("a part of its content is a ", part.type_name());
  DropNulls(part);
  for (const char* name : kMaskFields) {
    if (part.contains(name) && SwitchOf(part[name]) != true)
      return InputError("a part has '", name, "', but only whole messages can be left out");
  }
  const Json type = part.value("type", Json(part.contains("text") ? "text" : "image"));
  const bool is_thought = type == "thinking" || type == "reasoning";
  if (is_thought || type == "text" || type == "input_text" || type == "output_text" ||
      type == "refusal") {
    const std::string* const text =
        TextIn(part, {"text", StringOf(type).c_str(), "value", "content"});
    if (text == nullptr) return InputError("a text part has no string in 'text'");
    is_thought ? AddReasoning(*text, message) : message.parts.push_back({.text = *text});
    return absl::OkStatus();
  }
  if (type != "image" && type != "image_url" && type != "input_image") {
    return InputError("it has a part of type ", QuoteCell(type),
                      ", but only text and image are supported");
  }
  if (!IsAbsent(part.value("text", Json())))
    return InputError("an image part also has 'text'. Give that a part of its own.");
  Json& image = message.parts.emplace_back(Message::Part{.is_image = true}).image;
  for (const char* field : {"image", "image_url", "url", "path", "base64"}) {
    // NOLINTNEXTLINE(readability-container-size-empty): no JSON string is empty().
    if (image.is_null() && part.contains(field) && part[field] != "")
      image = std::move(part[field]);
  }
  return absl::OkStatus();
}

// Arguments that are no JSON stay a string, since a model in an episode may have written them.
absl::StatusOr<Json> ReadCall(Json written) {
  if (written.is_string()) written = ParsePythonJson(StringOf(written)).value_or(Json());
  if (!written.is_object()) return InputError("a tool call is not a JSON object");
  DropNulls(written);
  Json function = written.contains("function") ? std::move(written["function"]) : written;
  if (function.is_string()) function = ParsePythonJson(StringOf(function)).value_or(Json());
  if (!function.is_object() || !function.value("name", Json()).is_string() ||
      IsAbsent(function["name"]))
    return InputError("a tool call has no 'name'");
  // The arguments may lie beside the function.
  for (const auto& [name, value] : written.items()) {
    if (name != "function" && !function.contains(name)) function[name] = value;
  }
  ASSIGN_OR_RETURN(Json arguments,
                   TakeField(function, {"arguments", "parameters", "args", "input"}));
  for (const auto& [name, value] : function.items()) {
    const bool is_label =
        name == "name" || name == "type" || name == "index" || name.ends_with("id");
    if (arguments.is_null() && !is_label && !IsAbsent(value))
      return InputError("a tool call has ", QuoteCell(name), " but no 'arguments'");
  }
  if (arguments.is_null() || (arguments.is_string() && IsAbsent(arguments)))
    arguments = Json::object();
  // Some files encode them more than once.
  for (Json inner = arguments; inner.is_string();) {
    inner = ParsePythonJson(StringOf(inner)).value_or(Json());
    if (inner.is_object()) arguments = inner;
  }
  Json call = Json::object();
  if (written.contains("id")) call["id"] = written["id"];
  call["type"] = "function";
  call["function"] = {{"name", function["name"]}, {"arguments", std::move(arguments)}};
  return call;
}

absl::Status AddCalls(Json calls, Message& message) {
  if (IsAbsent(calls)) return absl::OkStatus();
  if (calls.is_string()) {
    absl::StatusOr<Json> parsed = ParsePythonJson(StringOf(calls));
    if (!parsed.ok()) return WithContext(parsed.status(), "its tool call");
    calls = *std::move(parsed);
  }
  if (!calls.is_array()) calls = Json::array({std::move(calls)});
  for (Json& written : calls) {
    ASSIGN_OR_RETURN(Json call, ReadCall(std::move(written)));
    message.fields["tool_calls"].push_back(std::move(call));
  }
  return absl::OkStatus();
}

// A tool's result may also be a list of records that happen to have a `type` or a `text`.
bool IsPart(const Json& item) {
  static const auto* const types = new std::set<std::string>(absl::StrSplit(
      "text input_text output_text image image_url input_image video audio input_audio file", ' '));
  static const auto* const fields = new std::set<std::string>(absl::StrSplit(
      "type text value content annotations cache_control image image_url url path base64 detail "
      "video audio input_audio file",
      ' '));
  if (!item.is_object()) return false;
  const Json type = item.value("type", Json());
  if (type.is_null() ? !item.contains("text")
                     : !type.is_string() || !types->contains(StringOf(type)))
    return false;
  for (const auto& [name, value] : item.items()) {
    if (!value.is_null() && (type.is_null() ? name != "text" : !fields->contains(name)))
      return false;
  }
  return true;
}

absl::Status AddContent(Json content, Message& message) {
  if (message.role == kCallRole) {
    if (const auto split = content.is_string() ? SplitThought(StringOf(content)) : std::nullopt;
        split && absl::StrContains("{[", split->text.substr(0, 1)) &&
        !ParsePythonJson(StringOf(content)).ok()) {
      AddReasoning(std::string(split->thought), message);
      content = std::string(split->text);
    }
    return AddCalls(std::move(content), message);
  }
  const bool is_result = message.role == "tool" || message.role == "ipython";
  const auto fits = [](const Json& item) { return item.is_string() || IsPart(item); };
  const bool has_parts =
      content.is_array() &&
      (!is_result || (std::ranges::any_of(content, IsPart) && std::ranges::all_of(content, fits)));
  message.is_respelt |= content.is_array() && !has_parts;
  if (has_parts) {
    for (Json& part : content) RETURN_IF_ERROR(AddPart(std::move(part), message));
  } else if (content.is_string()) {
    message.parts.push_back({.text = StringOf(content)});
  } else if (content.is_number() || (is_result && !content.is_null() && !content.is_binary())) {
    message.parts.push_back({.text = DumpJson(content)});
  } else if (!content.is_null()) {
    return InputError("its content is a ", content.type_name(), ", not text or a list of parts");
  }
  return absl::OkStatus();
}

absl::StatusOr<Message> ReadMessage(Json fields) {
  if (fields.is_object()) DropNulls(fields);
  const auto has = [&](FieldNames names) {
    return std::ranges::any_of(names, [&](const char* name) { return fields.contains(name); });
  };
  if (!has(kRoleFields) ||
      !(has(kContentFields) || has(kCallFields) || has(kReasoningFields) || has({"refusal"})))
    return InputError("it is not an object with a 'role' and a 'content'");
  ASSIGN_OR_RETURN(const Json role, TakeField(fields, kRoleFields));
  if (!RoleOf(role)) {
    return InputError("its role is ", QuoteCell(role),
                      ", not one of system, user, assistant, tool, developer, ipython");
  }
  Message message = {.role = std::string(*RoleOf(role))};
  const bool is_plainly_masked =
      fields.value("loss", Json()) == false || fields.value("weight", Json()) == 0;
  RETURN_IF_ERROR(ReadMask(fields, message));
  nlohmann::json written;
  for (const auto& [name, value] : fields.items()) {
    if (name != "content" && !IsAbsent(value)) written[name] = value;
  }
  ASSIGN_OR_RETURN(const Json reasoning, TakeField(fields, kReasoningFields));
  if (!reasoning.is_string() && !IsAbsent(reasoning))
    return InputError("its reasoning is a ", reasoning.type_name(), ", not text");
  if (reasoning.is_string()) AddReasoning(StringOf(reasoning), message);
  ASSIGN_OR_RETURN(Json content, TakeField(fields, {"content", "value", "refusal"}));
  // Some files say the same twice.
  if (fields.value("text", Json()) == content) fields.erase("text");
  if (reasoning.is_string()) fields.erase("reasoning_details");
  RETURN_IF_ERROR(AddContent(std::move(content), message));
  ASSIGN_OR_RETURN(Json calls, TakeField(fields, kCallFields));
  RETURN_IF_ERROR(AddCalls(std::move(calls), message));
  message.fields.update(fields);
  const auto is_kept = [&](const auto& field) {
    return nlohmann::json(message.fields.value(field.key(), Json())) == field.value();
  };
  message.is_respelt |= message.is_masked != is_plainly_masked;
  for (const auto& field : written.items()) message.is_respelt |= !is_kept(field);
  return message;
}

// ms-swift has a question and its answer in one object.
Json WithPairsApart(Json list) {
  Json messages = Json::array();
  for (Json& item : list) {
    if (item.contains("role") || !item.contains("human")) {
      messages.push_back(std::move(item));
      continue;
    }
    Json answer = {{"role", "assistant"}, {"content", std::move(item["assistant"])}};
    messages.push_back({{"role", "user"}, {"content", std::move(item["human"])}});
    for (const char* name : {"human", "assistant"}) item.erase(name);
    answer.update(item);
    if (!answer["content"].is_null()) messages.push_back(std::move(answer));
  }
  return messages;
}

}  // namespace

bool Message::IsBlank() const {
  return std::ranges::all_of(parts, [](const Part& part) {
    return !part.is_image && absl::StripAsciiWhitespace(part.text).empty();
  });
}

std::string Message::Text() const {
  std::string text;
  for (const Part& part : parts) text += part.text;
  return text;
}

bool LooksLikeMessage(const Json& value) {
  const auto has = [&](const char* name) { return value.contains(name); };
  const auto is_role = [&](const char* name) { return has(name) && RoleOf(value[name]); };
  if (std::ranges::none_of(kRoleFields, is_role)) return false;
  // Parquet leaves only the role of a message whose content is null.
  return value.size() == 1 || std::ranges::any_of(kContentFields, has) ||
         std::ranges::any_of(kCallFields, has) || std::ranges::any_of(kReasoningFields, has);
}

absl::StatusOr<std::vector<Message>> ReadMessages(Json list) {
  std::vector<Message> messages;
  int number = 0;
  for (Json& written : WithPairsApart(std::move(list))) {
    absl::StatusOr<Message> message = ReadMessage(std::move(written));
    ++number;
    if (!message.ok()) return WithContext(message.status(), absl::StrCat("message ", number));
    const bool joins = message->role == kCallRole && !messages.empty() &&
                       messages.back().role == "assistant" && message->fields.size() == 1 &&
                       message->is_masked == messages.back().is_masked;
    if (joins) {
      RETURN_IF_ERROR(AddCalls(message->fields.value("tool_calls", Json()), messages.back()));
      if (message->fields.contains("tool_calls")) continue;
    }
    if (message->role == kCallRole) message->role = "assistant";
    messages.push_back(*std::move(message));
  }
  return messages;
}

}  // namespace cohort
