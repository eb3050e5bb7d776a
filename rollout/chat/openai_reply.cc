#include "rollout/chat/openai_reply.h"

#include <algorithm>
#include <utility>

#include "runtime/base/status.h"

namespace cohort {
namespace {

std::string AsEvent(const std::string& data) { return "data: " + data + "\n\n"; }

const char* FinishReason(const ChatAnswer& answer) {
  return answer.truncated ? "length" : answer.calls.empty() ? "stop" : "tool_calls";
}

Json UsageOf(const ChatAnswer& answer) {
  return {{"prompt_tokens", answer.prompt_tokens},
          {"completion_tokens", answer.completion_tokens},
          {"total_tokens", answer.prompt_tokens + answer.completion_tokens}};
}

}  // namespace

OpenAiBody OpenAiError(const absl::Status& error, absl::string_view code) {
  const bool is_wrong = ExitCode(error) == 2;
  const Json body = {{"message", std::string(error.message())},
                     {"type", is_wrong ? "invalid_request_error" : "server_error"},
                     {"code", is_wrong ? Json(std::string(code)) : Json()}};
  return {.status = is_wrong ? 400 : 503, .text = DumpJson({{"error", body}})};
}

OpenAiReply::OpenAiReply(const OpenAiRequest& request, std::string model, std::string id)
    : is_chat_(!request.text),
      stream_(request.stream),
      stream_usage_(request.stream_usage),
      model_(std::move(model)),
      id_(std::move(id)) {}

Json OpenAiReply::Envelope(Json choices) const {
  const char* const chat_object = stream_ ? "chat.completion.chunk" : "chat.completion";
  return {{"id", (is_chat_ ? "chatcmpl-" : "cmpl-") + id_},
          {"object", is_chat_ ? chat_object : "text_completion"},
          {"created", created_},
          {"model", model_},
          {"choices", std::move(choices)}};
}

Json OpenAiReply::WithChoice(Json message, Json finish_reason) const {
  Json choice = {{"index", 0}, {"logprobs", nullptr}, {"finish_reason", std::move(finish_reason)}};
  if (is_chat_) {
    choice[stream_ ? "delta" : "message"] = std::move(message);
  } else {
    choice["text"] = message.value("content", "");
  }
  return Envelope(Json::array({std::move(choice)}));
}

Json OpenAiReply::TakeUnsent(const ModelAnswer& answer) {
  Json message = Json::object();
  if (!std::exchange(has_begun_, true))
    message = {{"role", "assistant"}, {"content", answer.calls.empty() ? Json("") : Json()}};
  const auto add = [&](const char* field, const std::string& text, size_t& sent) {
    if (text.size() > sent) message[field] = text.substr(std::exchange(sent, text.size()));
  };
  add("reasoning_content", answer.thought, thought_sent_);
  add("content", answer.text, text_sent_);
  if (!answer.calls.empty()) message["tool_calls"] = CallsOf(answer);
  return message;
}

Json OpenAiReply::CallsOf(const ModelAnswer& answer) const {
  Json calls = Json::array();
  for (const ToolCall& call : answer.calls) {
    Json written = {{"id", absl::StrCat("call_", id_, "_", calls.size())},
                    {"type", "function"},
                    {"function", {{"name", call.name}, {"arguments", call.arguments}}}};
    if (stream_) written["index"] = calls.size();
    calls.push_back(std::move(written));
  }
  return calls;
}

OpenAiBody OpenAiReply::Whole(const ChatAnswer& answer) {
  if (stream_) return {.content_type = kEventsType, .text = End(answer)};
  Json message = TakeUnsent(answer);
  message["refusal"] = nullptr;
  Json body = WithChoice(std::move(message), FinishReason(answer));
  body["usage"] = UsageOf(answer);
  return {.text = DumpJson(body)};
}

std::string OpenAiReply::Progress(const ModelAnswer& settled) {
  if (settled.thought.size() <= thought_sent_ && settled.text.size() <= text_sent_) return "";
  return AsEvent(DumpJson(WithChoice(TakeUnsent(settled), nullptr)));
}

std::string OpenAiReply::End(const ChatAnswer& answer) {
  std::string events = AsEvent(DumpJson(WithChoice(TakeUnsent(answer), FinishReason(answer))));
  Json usage = Envelope(Json::array());
  usage["usage"] = UsageOf(answer);
  if (stream_usage_) events += AsEvent(DumpJson(usage));
  return events + AsEvent("[DONE]");
}

std::string OpenAiReply::Failure(const absl::Status& error) {
  return AsEvent(OpenAiError(error).text);
}

}  // namespace cohort
