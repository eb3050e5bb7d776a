#pragma once

#include <atomic>
#include <functional>
#include <future>

#include "data/prompt_builder.h"
#include "rewards/remote/environment.h"
#include "rollout/engine/engine.h"

namespace cohort {

// Has the engine's thread run a command between two decode steps. An error ends the run.
using PostToEngine = std::function<void(std::function<absl::Status(Engine&)>)>;

// What all of a run's episodes share. Thread-safe.
struct EpisodeContext {
  // Waits for what another of the run's threads gives. kCancelled once the run is closing.
  template <typename T>
  absl::StatusOr<T> Await(std::future<T> result) const {
    while (!closing) {
      if (result.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) continue;
      try {
        return result.get();
      } catch (const std::future_error&) {
        break;  // The engine has gone.
      }
    }
    return absl::CancelledError("the run has ended");
  }

  const Model& model;
  const v1::JobSpec spec;
  const PromptBuilder builder;
  const CallSyntax syntax;
  const Json tools;  // The job's schemas, or null.
  const PostToEngine post;
  Environment environment;
  std::atomic<bool> closing = false;
  std::atomic<uint64_t> last_engine_group = 0;
};

}  // namespace cohort
