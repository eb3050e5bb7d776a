#pragma once

#include "rollout/chat/chat_model.h"

namespace cohort {

struct OpenAiRequest {
  ChatRequest chat;
  bool stream = false;
  bool stream_usage = false;
};

// The body of a request for a chat completion or, without `is_chat`, a plain one. A parameter that
// would change the answer, and that Cohort lacks, is an error.
absl::StatusOr<OpenAiRequest> ParseOpenAiRequest(const std::string& body, bool is_chat);

}  // namespace cohort
