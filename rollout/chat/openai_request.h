#pragma once

#include "rollout/chat/turn.h"

namespace cohort {

struct OpenAiRequest : ChatRequest {
  std::string model;
  bool stream = false;
  bool stream_usage = false;
};

// The body of a request for a chat completion or, without `is_chat`, a plain one. A parameter that
// could change the answer, and that Cohort lacks, is an error.
absl::StatusOr<OpenAiRequest> ParseOpenAiRequest(absl::string_view body, bool is_chat);

}  // namespace cohort
