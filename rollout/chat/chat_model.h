#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "cohort/v1/job.pb.h"
#include "rollout/chat/turn.h"

namespace cohort {

class JobDevice;

// A model with an adapter, which answers many requests at once in one decode batch. Thread-safe.
class ChatModel {
 public:
  // Takes what is settled of an answer, as it grows and while it waits. False gives the answer up.
  using OnProgress = std::function<bool(const ModelAnswer&)>;
  // Samples the answer to a request that has been accepted.
  using Pending = std::function<absl::StatusOr<ChatAnswer>(const OnProgress&)>;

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

  virtual uint64_t base_fingerprint() const = 0;
};

}  // namespace cohort
