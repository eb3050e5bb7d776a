#include "rollout/chat/openai_request.h"

#include <algorithm>
#include <climits>
#include <cmath>

#include "absl/strings/str_split.h"
#include "runtime/base/status.h"
#include "text/argument_types.h"

namespace cohort {
namespace {

constexpr size_t kMostStops = 16;
constexpr size_t kLongestStop = 256;

// Each with the one value that asks for nothing.
constexpr const char* kUnsupported = R"({"n": 1, "best_of": 1, "logprobs": false, "top_logprobs": 0,
  "echo": false, "suffix": "", "frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1,
  "min_p": 0, "logit_bias": {}, "response_format": {"type": "text"}, "modalities": ["text"],
  "add_generation_prompt": true, "continue_final_message": false, "skip_special_tokens": true,
  "ignore_eos": false, "min_tokens": 0, "stop_token_ids": [], "functions": []})";
// These cannot change an answer.
constexpr const char* kBookkeeping =
    "user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention "
    "prediction";

Json FieldOf(const Json& object, const char* name) { return object.value(name, Json()); }

// What is left in the end was not read.
Json TakeOut(Json& object, const std::string& name) {
  Json value = std::move(object[name]);
  object.erase(name);
  return value;
}

template <typename T>
absl::Status TakeNumber(Json& body, const char* name, double low, double high,
                        std::optional<T>& into) {
  const Json value = TakeOut(body, name);
  if (value.is_null()) return absl::OkStatus();
  const double number = value.is_number() ? value.get<double>() : NAN;
  if (!(number >= low && number <= high) ||
      (std::is_integral_v<T> && number != std::trunc(number))) {
    return InputError(name, " must be a ", std::is_integral_v<T> ? "whole " : "", "number from ",
                      low, " to ", high);
  }
  into = value.get<T>();
  return absl::OkStatus();
}

absl::StatusOr<bool> TakeSwitch(Json& body, const char* name, bool unset) {
  const Json value = TakeOut(body, name);
  if (!value.is_null() && !value.is_boolean()) return InputError(name, " must be true or false");
  return value.is_null() ? unset : value.get<bool>();
}

absl::StatusOr<Json> ToTemplatePart(Json part) {
  const std::string type = part.at("type");
  if (type == "image_url") {
    Json& image = part.at("image_url");
    return Json{{"type", "image"},
                {"image", std::move(image.is_string() ? image : image.at("url"))}};
  }
  const char* const field = type == "refusal" ? "refusal" : "text";
  if (!part.contains(field))
    return InputError("a part has the type ", type.substr(0, 40),
                      ", but only text and image_url are supported");
  return Json{{"type", "text"}, {"text", std::move(part[field])}};
}

Json ToTemplateCall(const Json& given) {
  Json arguments = FieldOf(given.at("function"), "arguments");
  if (arguments.is_string()) {
    const std::string text = arguments;
    // Only the first of these parsers limits the number of keys.
    if (ParsePythonJson(text).ok()) arguments = ParseJson(text).value_or(arguments);
    if (text.empty()) arguments = nullptr;
  }
  Json call = {{"type", "function"},
               {"function",
                {{"name", given.at("function").at("name").get<std::string>()},
                 {"arguments", arguments.is_null() ? Json::object() : arguments}}}};
  if (FieldOf(given, "id").is_string()) call["id"] = given["id"];
  return call;
}

absl::StatusOr<Json> ToTemplateMessage(Json given) {
  if (!FieldOf(given, "function_call").is_null())
    return InputError("function_call is not supported. Use tool_calls.");
  Json message = {{"role", given.at("role") == "developer" ? Json("system") : given.at("role")},
                  {"content", given["content"].is_null() ? Json("") : std::move(given["content"])}};
  if (message["content"].is_array()) {
    for (Json& part : message["content"]) {
      ASSIGN_OR_RETURN(part, ToTemplatePart(std::move(part)));
    }
  }
  if (given["reasoning_content"].is_null())
    given["reasoning_content"] = FieldOf(given, "reasoning");
  for (const char* name : {"name", "tool_call_id", "reasoning_content"}) {
    if (given[name].is_string()) message[name] = std::move(given[name]);
  }
  for (const Json& call : given["tool_calls"])
    message["tool_calls"].push_back(ToTemplateCall(call));
  return message;
}

absl::Status TakeSampling(Json& body, ChatRequest& request) {
  std::optional<int64_t> max_tokens, seed;
  RETURN_IF_ERROR(TakeNumber(body, "max_tokens", 1, 9e18, max_tokens));
  RETURN_IF_ERROR(TakeNumber(body, "max_completion_tokens", 1, 9e18, max_tokens));
  RETURN_IF_ERROR(TakeNumber(body, "temperature", 0, 100, request.temperature));
  RETURN_IF_ERROR(TakeNumber(body, "top_p", 0, 1, request.top_p));
  RETURN_IF_ERROR(TakeNumber(body, "top_k", -1, INT_MAX, request.top_k));
  if (body["seed"].is_number_unsigned()) request.seed = TakeOut(body, "seed").get<uint64_t>();
  RETURN_IF_ERROR(TakeNumber(body, "seed", -9.22e18, 9.22e18, seed));
  request.max_tokens = static_cast<int>(std::min<int64_t>(max_tokens.value_or(0), INT_MAX));
  if (seed) request.seed = seed;
  if (request.top_k == -1) request.top_k = 0;
  if (request.top_p) request.top_p = std::max(*request.top_p, 1e-6);
  if (request.temperature) request.temperature = UsableTemperature(*request.temperature);
  for (const Json& stop : TakeOut(body, "stop")) {
    const std::string text = stop;
    if (text.size() > kLongestStop || request.stop_strings.size() == kMostStops)
      return InputError("stop takes at most ", kMostStops, " texts of ", kLongestStop, " bytes");
    if (!text.empty()) request.stop_strings.push_back(text);
  }
  return absl::OkStatus();
}

absl::Status TakeTools(Json& body, ChatRequest& request) {
  Json& tools = request.chat.tools;
  for (Json& tool : TakeOut(body, "tools")) {
    if (!tool.is_object() || tool.value("type", Json("function")) != "function")
      return InputError("each of tools must be an object of the type function");
    tools.push_back(std::move(tool));
  }
  ASSIGN_OR_RETURN(const bool parallel, TakeSwitch(body, "parallel_tool_calls", true));
  request.one_call = !parallel;
  const Json choice = TakeOut(body, "tool_choice");
  if (choice == "none") tools = nullptr;
  if (choice.is_null() || choice == "auto" || choice == "none") return absl::OkStatus();
  request.needs_call = true;
  if (choice == "required")
    return tools.is_null() ? InputError("tool_choice is required, but there are no tools")
                           : absl::OkStatus();
  if (!choice.contains("function"))
    return InputError("tool_choice must be none, auto, required or a function");
  request.function = choice["function"].at("name");
  if (FindFunction(tools, request.function) == nullptr)
    return InputError("tool_choice names a function that is not among the tools");
  return absl::OkStatus();
}

absl::Status TakeChat(Json& body, ChatRequest& request) {
  Chat& chat = request.chat;
  for (Json& message : TakeOut(body, "messages")) {
    ASSIGN_OR_RETURN(chat.messages.emplace_back(), ToTemplateMessage(std::move(message)));
  }
  if (chat.messages.empty()) return InputError("messages is missing or empty");
  chat.template_arguments = TakeOut(body, "chat_template_kwargs");
  if (!chat.template_arguments.is_null() && !chat.template_arguments.is_object())
    return InputError("chat_template_kwargs must be an object");
  if (chat.template_arguments.empty()) chat.template_arguments = nullptr;
  return TakeTools(body, request);
}

absl::Status TakePlainText(Json& body, ChatRequest& request) {
  Json prompt = TakeOut(body, "prompt");
  if (prompt.is_array() && prompt.size() == 1) prompt = Json(std::move(prompt[0]));
  if (!prompt.is_string()) return InputError("prompt must be one text");
  request.text = std::move(prompt.get_ref<std::string&>());
  return request.text->empty() ? InputError("prompt is empty") : absl::OkStatus();
}

absl::Status RefuseTheRest(Json& body) {
  for (const absl::string_view name : absl::StrSplit(kBookkeeping, ' '))
    body.erase(std::string(name));
  const Json neutral = Json::parse(kUnsupported);
  for (const auto& [name, value] : body.items()) {
    if (value.is_null()) continue;
    if (!neutral.contains(name)) return InputError(name.substr(0, 40), " is not supported");
    if (value != neutral[name])
      return InputError(name, " is supported only as ", DumpJson(neutral[name]));
  }
  return absl::OkStatus();
}

absl::StatusOr<OpenAiRequest> ReadRequest(Json body, bool is_chat) {
  if (!body.is_object()) return InputError("the request must be a JSON object");
  OpenAiRequest request;
  if (const Json model = TakeOut(body, "model"); model.is_string()) request.model = model;
  ASSIGN_OR_RETURN(request.stream, TakeSwitch(body, "stream", false));
  if (const Json options = TakeOut(body, "stream_options"); options.is_object())
    request.stream_usage = FieldOf(options, "include_usage") == true;
  RETURN_IF_ERROR(TakeSampling(body, request));
  RETURN_IF_ERROR(is_chat ? TakeChat(body, request) : TakePlainText(body, request));
  RETURN_IF_ERROR(RefuseTheRest(body));
  return request;
}

}  // namespace

absl::StatusOr<OpenAiRequest> ParseOpenAiRequest(absl::string_view body, bool is_chat) {
  // A parsed value takes far more room than its text.
  constexpr int kMostValues = 1'000'000;
  if (std::ranges::count_if(body, [](char c) { return c == ',' || c == '[' || c == '{'; }) >
      kMostValues)
    return InputError("the request has over a million commas and brackets");
  ASSIGN_OR_RETURN(Json parsed, ParsePythonJson(body));
  try {
    return ReadRequest(std::move(parsed), is_chat);
  } catch (const Json::exception& error) {
    return InputError("this is no completion request: ", error.what());
  }
}

}  // namespace cohort
