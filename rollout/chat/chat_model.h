#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cohort/v1/job.pb.h"
#include "runtime/base/json.h"

namespace cohort {

class JobDevice;

// What is unset is as in the job.
struct ChatRequest {
  Json messages;     // As in Chat. Null for a plain text.
  std::string text;  // Goes to the model with no template.
  Json tools;
  Json template_arguments;
  int max_tokens = 0;  // 0 is all the room that is left.
  std::optional<double> temperature, top_p;
  std::optional<int> top_k;
  std::optional<uint64_t> seed;
  std::vector<std::string> stop_strings;
};

struct ChatAnswer {
  Json message;  // With `tool_calls` and `reasoning_content` only if the request had tools.
  bool truncated = false;
  int prompt_tokens = 0;
  int completion_tokens = 0;
};

// A model with an adapter, which answers many requests at once in one decode batch. Thread-safe.
class ChatModel {
 public:
  // Takes the text of an answer as it grows. With tools it gets only empty pieces, since a call can
  // be told from text only at the end. False gives the answer up.
  using OnText = std::function<bool(absl::string_view)>;
  // Samples the answer to a request that has been accepted.
  using Pending = std::function<absl::StatusOr<ChatAnswer>(const OnText&)>;

  static constexpr int kMostAtOnce = 16;

  // `job` has the model, the adapter in lora.init_from, and the settings for prompts and sampling.
  // A prompt and its answer may have `max_context` tokens together, or what the model allows.
  static absl::StatusOr<std::unique_ptr<ChatModel>> Load(JobDevice& device, v1::JobSpec job,
                                                         int max_context,
                                                         const std::function<bool()>& cancelled);
  virtual ~ChatModel() = default;

  // kInvalidArgument is the request's fault.
  virtual absl::StatusOr<Pending> Accept(ChatRequest request) = 0;
  // An error once the engine has failed, after which it answers nothing.
  virtual absl::Status health() const = 0;
};

}  // namespace cohort
