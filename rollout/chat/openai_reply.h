#pragma once

#include <ctime>
#include <string>

#include "rollout/chat/openai_request.h"

namespace cohort {

struct OpenAiBody {
  int status = 200;
  std::string content_type = "application/json";
  std::string text;
};

// 400 for wrong input, and otherwise 503.
OpenAiBody OpenAiError(const absl::Status& error, absl::string_view code = "invalid_request");

// Writes the reply to one request.
class OpenAiReply {
 public:
  static constexpr const char* kEventsType = "text/event-stream";

  // The ids of the calls are made from `id`.
  OpenAiReply(const OpenAiRequest& request, std::string model, std::string id);

  // All of it, as the request asks for it.
  OpenAiBody Whole(const ChatAnswer& answer);

  // These give the server-sent events for what has not been sent yet, which may be none.
  std::string Progress(const ModelAnswer& settled);
  std::string End(const ChatAnswer& answer);
  static std::string Failure(const absl::Status& error);

 private:
  Json Envelope(Json choices) const;
  Json WithChoice(Json message, Json finish_reason) const;
  Json TakeUnsent(const ModelAnswer& answer);
  Json CallsOf(const ModelAnswer& answer) const;

  bool is_chat_, stream_, stream_usage_;
  std::string model_, id_;
  int64_t created_ = std::time(nullptr);
  bool has_begun_ = false;
  size_t thought_sent_ = 0, text_sent_ = 0;
};

}  // namespace cohort
