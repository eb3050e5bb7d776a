#include "services/chat/openai_routes.h"

#include <ctime>

#include "runtime/base/hash.h"
#include "runtime/base/status.h"
#include "services/chat/openai_request.h"

namespace cohort {
namespace {

using WriteBody = std::function<bool(absl::string_view)>;

HttpServer::Reply JsonReply(const Json& body, int status = 200) {
  return {status, "application/json", DumpJson(body)};
}

Json ErrorBody(const absl::Status& error) {
  return {{"error",
           {{"message", std::string(error.message())},
            {"type", ExitCode(error) == 2 ? "invalid_request_error" : "server_error"}}}};
}

HttpServer::Reply ErrorReply(const absl::Status& error) {
  return JsonReply(ErrorBody(error), ExitCode(error) == 2 ? 400 : 503);
}

const char* FinishReason(const ChatAnswer& answer) {
  if (answer.message.contains("tool_calls")) return "tool_calls";
  return answer.truncated ? "length" : "stop";
}

Json UsageOf(const ChatAnswer& answer) {
  return {{"prompt_tokens", answer.prompt_tokens},
          {"completion_tokens", answer.completion_tokens},
          {"total_tokens", answer.prompt_tokens + answer.completion_tokens}};
}

Json ToOpenAiMessage(Json message) {
  if (!message.contains("tool_calls")) return message;
  int index = 0;
  for (Json& call : message["tool_calls"]) {
    call["function"]["arguments"] = DumpJson(call["function"]["arguments"]);
    call.update({{"id", "call_" + RandomHex(8)}, {"type", "function"}, {"index", index++}});
  }
  return message;
}

// One request, from its acceptance on.
struct Exchange {
  Json Envelope(Json choices) const {
    const char* const chat_object = stream ? "chat.completion.chunk" : "chat.completion";
    return {{"id", id},
            {"object", is_chat ? chat_object : "text_completion"},
            {"created", created},
            {"model", model},
            {"choices", std::move(choices)}};
  }

  Json WithChoice(const Json& message, Json finish_reason) const {
    Json choice = {
        {"index", 0}, {"logprobs", nullptr}, {"finish_reason", std::move(finish_reason)}};
    if (is_chat) choice[stream ? "delta" : "message"] = ToOpenAiMessage(message);
    if (!is_chat) choice["text"] = message.value("content", "");
    return Envelope(Json::array({std::move(choice)}));
  }

  HttpServer::Reply Whole() const {
    const auto answer =
        Catching([&] { return pending([&](absl::string_view) { return !stopping(); }); });
    if (!answer.ok()) return ErrorReply(answer.status());
    Json body = WithChoice(answer->message, FinishReason(*answer));
    body["usage"] = UsageOf(*answer);
    return JsonReply(body);
  }

  void Stream(const WriteBody& write) const {
    const auto send = [&](const Json& event) { return write("data: " + DumpJson(event) + "\n\n"); };
    if (is_chat) send(WithChoice({{"role", "assistant"}, {"content", ""}}, nullptr));
    const auto on_text = [&](absl::string_view text) {
      return !stopping() &&
             (text.empty() ? write("")
                           : send(WithChoice({{"content", std::string(text)}}, nullptr)));
    };
    const auto answer = Catching([&] { return pending(on_text); });
    if (!answer.ok()) {
      send(ErrorBody(answer.status()));
      return;
    }
    Json rest = has_tools ? answer->message : Json::object();
    rest.erase("role");
    send(WithChoice(rest, FinishReason(*answer)));
    Json usage = Envelope(Json::array());
    usage["usage"] = UsageOf(*answer);
    if (stream_usage) send(usage);
    write("data: [DONE]\n\n");
  }

  ChatModel::Pending pending;
  std::function<bool()> stopping;
  std::string model;
  bool is_chat, has_tools, stream, stream_usage;
  std::string id = "cmpl-" + RandomHex(12);
  int64_t created = std::time(nullptr);
};

}  // namespace

std::vector<HttpServer::Route> OpenAiRoutes(ChatModel& model, const std::string& name,
                                            const std::function<bool()>& stopping) {
  const auto complete = [&](bool is_chat) {
    return [&model, name, stopping, is_chat](const std::string& body) -> HttpServer::Reply {
      const absl::StatusOr<OpenAiRequest> request = ParseOpenAiRequest(body, is_chat);
      if (!request.ok()) return ErrorReply(InputError(request.status().message()));
      const auto pending = Catching([&] { return model.Accept(request->chat); });
      if (!pending.ok()) return ErrorReply(InputError(pending.status().message()));
      const Exchange exchange = {*pending,
                                 stopping,
                                 name,
                                 is_chat,
                                 !request->chat.tools.is_null(),
                                 request->stream,
                                 request->stream_usage};
      if (!exchange.stream) return exchange.Whole();
      return {.content_type = "text/event-stream",
              .stream = [exchange](const WriteBody& write) { exchange.Stream(write); }};
    };
  };
  const Json listed = {
      {"id", name}, {"object", "model"}, {"created", std::time(nullptr)}, {"owned_by", "cohort"}};
  return {
      {"/healthz", true, [](const auto&) { return HttpServer::Reply{200, "text/plain", "ok\n"}; }},
      {"/v1/models", false,
       [listed](const auto&) {
         return JsonReply({{"object", "list"}, {"data", Json::array({listed})}});
       }},
      {.path = "/v1/chat/completions", .post = complete(true)},
      {.path = "/v1/completions", .post = complete(false)},
  };
}

}  // namespace cohort
