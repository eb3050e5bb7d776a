#pragma once

#include <optional>

#include "rewards/scorer.h"
#include "rollout/episodes/transcript.h"
#include "rollout/episodes/turn_sampler.h"

namespace cohort {

// One attempt at one sample of a group. It goes through Start, Play and Finish, each of which
// blocks. Once one has failed, the others do nothing.
class Episode {
 public:
  // The arguments must outlive the episode.
  Episode(EpisodeContext& context, const v1::Assignment& assignment, int index);

  // Resets the environment, or runs the agent up to its first request.
  void Start(v1::PlayRequest::Reset reset);
  void Play();
  // Asks for the environment's or the agent's reward.
  void Finish();
  // Lets the environment go.
  void Close() { stream_.reset(); }

  // kUnavailable if the server lost the episode, and kCancelled if the run has ended.
  const absl::Status& status() const { return status_; }
  // After Start. Null if there will be no turn.
  const v1::Prompt* first_input() const { return status_.ok() && input_ ? &input_->path : nullptr; }
  TurnSampler& sampler() { return sampler_; }
  const Transcript& transcript() const { return transcript_; }
  std::optional<double> reward() const { return reward_; }
  // An agent that was stopped at a limit has returned no reward.
  bool was_stopped() const { return stopped_; }

  ScoredText ForRewards() const;
  v1::Sample Export(int shared, std::string& shared_routing) const;

 private:
  absl::StatusOr<v1::PlayResponse> Ask(const v1::PlayRequest& request);
  absl::Status Begin(v1::PlayRequest::Reset reset);
  absl::Status TakeRequest(const v1::PlayResponse& response);
  // How many tokens may be sampled after this input. Negative if it is over a limit itself.
  int Room(const Transcript::Input& input) const;
  // Samples after `input_`, and adds the answer to `chat_`.
  absl::Status TakeTurn(int max_tokens, std::vector<std::string> stop_strings);
  absl::Status PlayWithTools();
  absl::StatusOr<Json> RunCalls(const Json& calls);
  absl::Status PlayForAgent();
  absl::StatusOr<Json> AnswerAgent();

  EpisodeContext& context_;
  const v1::Assignment& assignment_;
  const int index_;
  Transcript transcript_;
  TurnSampler sampler_;
  std::unique_ptr<Environment::Stream> stream_;
  absl::Status status_;

  Chat chat_;
  Json prompt_messages_ = Json::array();
  std::optional<Transcript::Input> input_;  // Of the next turn.
  Json request_;                            // The agent's, for that turn.
  v1::Sample sample_;                       // All but its tokens.
  int last_turn_tokens_ = 0;
  bool stopped_ = false;
  std::optional<double> reward_;
};

}  // namespace cohort
