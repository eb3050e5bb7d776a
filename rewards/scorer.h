#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cohort/v1/job.pb.h"
#include "cohort/v1/prompt.pb.h"
#include "cohort/v1/scores.pb.h"

namespace cohort {

class Reward;

struct ScoredText {
  std::string text;  // With the marks of its thoughts and calls.
  std::vector<int32_t> token_ids;
  bool truncated = false;
  // Of an episode, as in ScoreRequest.Completion.
  std::string messages_json, prompt_messages_json;
  int32_t sample = 0;
  // Of an episode: the end of what the model read before `text`. Otherwise that is the prompt.
  std::string lead_in;
};

// Runs all of a job's rewards on groups of completions, on threads of its own. Thread-safe.
class Scorer {
 public:
  // Gets one outcome for each reward, in the job's order.
  using Done = std::function<void(std::vector<v1::RewardOutcome>)>;

  struct Part {
    std::string name;
    std::unique_ptr<Reward> reward;
    int max_threads;
  };

  explicit Scorer(std::vector<Part> parts);
  // `job` is RewardServers::spec(), in which no Python reward is left.
  static absl::StatusOr<std::unique_ptr<Scorer>> Create(const v1::JobSpec& job);

  // Cancels the calls under way. Their `done` is not called, and none runs after this returns.
  ~Scorer();

  // Returns at once, and calls `done` on another thread. Every call to a server has a deadline, and
  // what fails is marked so in its outcome. `step` is the number of steps before this group's, and
  // `max_length` the limit that it was sampled under, if not the job's. `group` is that of
  // episodes.
  void Score(std::shared_ptr<const v1::Prompt> prompt, std::vector<ScoredText> completions,
             Done done, int32_t step = 0, int32_t max_length = 0, uint64_t group = 0);

 private:
  class Lane;

  std::vector<std::unique_ptr<Lane>> lanes_;
};

// Fails with kInvalidArgument if the row lacks a reference answer that a reward needs, or has one
// that the reward cannot read.
absl::Status CheckRewardColumns(const v1::JobSpec& job, const v1::Prompt& prompt);

}  // namespace cohort
