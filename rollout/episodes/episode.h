#pragma once

#include <optional>

#include "rewards/scorer.h"
#include "rollout/chat/openai_reply.h"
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
  // Sets `input_` for the agent's next request that is sound, and refuses those before it.
  absl::Status TakeRequest(v1::PlayResponse response);
  absl::Status ReadRequest(const std::string& body);
  absl::StatusOr<v1::PlayResponse> Reply(const OpenAiBody& body);
  int LongestPrompt() const;
  // How many tokens may be sampled after this input. Negative if it is over a limit itself.
  int Room(const Transcript::Input& input) const;
  // Samples after `input_`, and adds the answer to the chat.
  absl::StatusOr<ChatAnswer> TakeTurn(int max_tokens);
  absl::Status PlayWithTools();
  absl::StatusOr<Json> RunCalls(const std::vector<ToolCall>& calls);
  absl::Status PlayForAgent();
  absl::StatusOr<OpenAiBody> AnswerAgent();

  EpisodeContext& context_;
  const v1::Assignment& assignment_;
  const int index_;
  Transcript transcript_;
  TurnSampler sampler_;
  std::unique_ptr<Environment::Stream> stream_;
  absl::Status status_;

  OpenAiRequest request_;  // Only an agent's has more than a chat.
  Json prompt_messages_ = Json::array();
  std::optional<Transcript::Input> input_;  // Of the next turn. It has no tokens if far too long.
  v1::Sample sample_;                       // All but its tokens.
  std::string lead_in_;                     // Of the last turn.
  bool stopped_ = false;
  std::optional<double> reward_;
};

}  // namespace cohort
