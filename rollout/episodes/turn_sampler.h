#pragma once

#include "rollout/episodes/episode_context.h"

namespace cohort {

// Samples one episode's turns, and knows what the engine has cached of them.
class TurnSampler {
 public:
  // The arguments must outlive this.
  TurnSampler(EpisodeContext& context, const v1::Sampling& sampling)
      : context_(context), sampling_(sampling) {}

  // Has the engine cache `prompt` once for all of them.
  static absl::Status Share(std::span<TurnSampler* const> samplers, const v1::Prompt& prompt);

  absl::StatusOr<Engine::Answer> Sample(const v1::Prompt& input, int max_tokens,
                                        uint64_t random_key, std::vector<std::string> stop_strings,
                                        size_t known_routing);
  // Returns once the engine has freed the episode's pages.
  void Close();

  // Of all its inputs, those that the engine had not seen. The first of a group counts the prompt.
  int64_t new_tokens() const { return new_tokens_; }

 private:
  // One of the engine's samples.
  struct Slot {
    uint64_t group = 0;
    int sample = 0;
    int prompt_length = 0;
    v1::Prompt held;
  };

  EpisodeContext& context_;
  const v1::Sampling& sampling_;
  std::vector<Slot> slots_;
  int64_t new_tokens_ = 0;
};

}  // namespace cohort
