#include "services/chat/openai_request.h"

#include <climits>

#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr size_t kMostStops = 16;
constexpr size_t kLongestStop = 256;

// Each with the one value that asks for nothing.
constexpr const char* kUnsupported = R"({"n": 1, "best_of": 1, "logprobs": false, "top_logprobs": 0,
  "echo": false, "suffix": "", "frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1,
  "min_p": 0, "logit_bias": {}, "response_format": {"type": "text"}, "tool_choice": "auto"})";

Json Field(const Json& object, const char* name) { return object.value(name, Json()); }

template <typename T>
absl::Status ReadNumber(const Json& body, const char* name, double low, double high,
                        std::optional<T>& into) {
  const Json value = Field(body, name);
  if (value.is_null()) return absl::OkStatus();
  if (!value.is_number() || value.get<double>() < low || value.get<double>() > high)
    return InputError(name, " must be a number from ", low, " to ", high);
  into = value.get<T>();
  return absl::OkStatus();
}

Json ToTemplatePart(const Json& part) {
  if (part.at("type") != "image_url") return {{"type", "text"}, {"text", part.at("text")}};
  const Json& image = part.at("image_url");
  return {{"type", "image"}, {"image", image.is_string() ? image : image.at("url")}};
}

Json ToTemplateMessage(const Json& given) {
  Json message = {{"role", given.at("role") == "developer" ? Json("system") : given.at("role")},
                  {"content", Field(given, "content").is_null() ? Json("") : given.at("content")}};
  if (message["content"].is_array()) {
    for (Json& part : message["content"]) part = ToTemplatePart(part);
  }
  for (const char* name : {"name", "reasoning_content"}) {
    if (Field(given, name).is_string()) message[name] = given.at(name);
  }
  for (const Json& call : Field(given, "tool_calls")) {
    Json arguments = call.at("function").at("arguments");
    if (arguments.is_string())
      arguments = ParseJson(arguments.get<std::string>()).value_or(arguments);
    message["tool_calls"].push_back(
        {{"type", "function"},
         {"function", {{"name", call.at("function").at("name")}, {"arguments", arguments}}}});
  }
  return message;
}

absl::Status ReadSampling(const Json& body, ChatRequest& chat) {
  std::optional<int> max_tokens;
  std::optional<int64_t> seed;
  RETURN_IF_ERROR(ReadNumber(body, "max_tokens", 1, INT_MAX, max_tokens));
  RETURN_IF_ERROR(ReadNumber(body, "max_completion_tokens", 1, INT_MAX, max_tokens));
  RETURN_IF_ERROR(ReadNumber(body, "temperature", 0, 100, chat.temperature));
  RETURN_IF_ERROR(ReadNumber(body, "top_p", 1e-6, 1, chat.top_p));
  RETURN_IF_ERROR(ReadNumber(body, "top_k", -1, INT_MAX, chat.top_k));
  RETURN_IF_ERROR(ReadNumber(body, "seed", -9e18, 9e18, seed));
  chat.max_tokens = max_tokens.value_or(0);
  chat.seed = seed;
  if (chat.top_k == -1) chat.top_k = 0;
  if (chat.temperature.value_or(1) < 1e-4) chat.temperature = 0;  // The logits would overflow.
  for (const Json& stop : Field(body, "stop")) {
    const std::string text = stop;
    if (text.size() > kLongestStop || chat.stop_strings.size() == kMostStops)
      return InputError("stop takes at most ", kMostStops, " texts of ", kLongestStop, " bytes");
    if (!text.empty()) chat.stop_strings.push_back(text);
  }
  return absl::OkStatus();
}

absl::StatusOr<OpenAiRequest> ReadRequest(Json body, bool is_chat) {
  if (Field(body, "tool_choice") == "none") body["tools"] = body["tool_choice"] = nullptr;
  const Json unsupported = Json::parse(kUnsupported);
  for (const auto& [name, neutral] : unsupported.items()) {
    if (const Json value = Field(body, name.c_str()); !value.is_null() && value != neutral)
      return InputError(name, " is supported only as ", DumpJson(neutral));
  }
  OpenAiRequest request = {.stream = Field(body, "stream") == true};
  if (const Json options = Field(body, "stream_options"); options.is_object())
    request.stream_usage = Field(options, "include_usage") == true;
  ChatRequest& chat = request.chat;
  RETURN_IF_ERROR(ReadSampling(body, chat));
  if (!is_chat) {
    if (!Field(body, "prompt").is_string()) return InputError("prompt must be one text");
    chat.text = body["prompt"];
    if (chat.text.empty()) return InputError("prompt is empty");
    return request;
  }
  for (const Json& message : Field(body, "messages"))
    chat.messages.push_back(ToTemplateMessage(message));
  if (chat.messages.is_null()) return InputError("messages is missing or empty");
  for (const Json& tool : Field(body, "tools")) {
    if (!tool.is_object()) return InputError("each of tools must be an object");
    chat.tools.push_back(tool);
  }
  chat.template_arguments = Field(body, "chat_template_kwargs");
  return request;
}

}  // namespace

absl::StatusOr<OpenAiRequest> ParseOpenAiRequest(const std::string& body, bool is_chat) {
  ASSIGN_OR_RETURN(Json parsed, ParseJson(body));
  try {
    return ReadRequest(std::move(parsed), is_chat);
  } catch (const Json::exception& error) {
    return InputError("this is no completion request: ", error.what());
  }
}

}  // namespace cohort
