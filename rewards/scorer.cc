#include "rewards/scorer.h"

#include <atomic>
#include <deque>
#include <thread>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "rewards/builtins/builtins.h"
#include "rewards/columns.h"
#include "rewards/remote/remote_reward.h"
#include "rewards/spec/reward_spec.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// Built-ins compute, so more threads would only take cores from decoding.
constexpr int kBuiltinThreads = 2;

// A group on its way through the rewards. Each writes its own outcome, and the last calls `done`.
struct Task {
  RewardGroup group;
  Scorer::Done done;
  std::vector<v1::RewardOutcome> outcomes;
  std::atomic<size_t> rewards_left;
};

// Keeps the place of the reward that an environment or an agent gives.
class LeftToEpisodes : public Reward {
  absl::StatusOr<v1::RewardOutcome> Score(const RewardGroup& group) override {
    v1::RewardOutcome outcome;
    for (size_t i = 0; i < group.completions.size(); ++i) outcome.add_scores();
    return outcome;
  }
};

// Fills in the defaults of a job that may already hold its tokens.
absl::StatusOr<v1::JobSpec> Normalized(const v1::JobSpec& job) {
  v1::JobSpec result = job;
  for (v1::RewardSpec& reward : *result.mutable_rewards()) {
    reward.clear_token();
    reward.clear_tls_certificate();
  }
  RETURN_IF_ERROR(NormalizeRewards(result));
  for (int i = 0; i < job.rewards_size(); ++i) {
    const v1::RewardSpec& given = job.rewards(i);
    if (given.has_token()) result.mutable_rewards(i)->set_token(given.token());
    if (given.has_tls_certificate())
      result.mutable_rewards(i)->set_tls_certificate(given.tls_certificate());
  }
  return result;
}

}  // namespace

// One reward with its own queue and threads, so that a slow reward holds up no other. Threads start
// as they are needed. The queue is bounded by the groups that the learner has handed out.
class Scorer::Lane {
 public:
  Lane(int index, std::string name, std::unique_ptr<Reward> reward, int max_threads)
      : index_(index),
        name_(std::move(name)),
        reward_(std::move(reward)),
        max_threads_(max_threads) {}

  ~Lane() {
    for (std::thread& thread : threads_) thread.join();
  }

  void Push(std::shared_ptr<Task> task) {
    absl::MutexLock lock(&mutex_);
    if (stopping_) return;
    queue_.push_back(std::move(task));
    if (threads_.size() < max_threads_ && threads_.size() < busy_ + queue_.size()) {
      threads_.emplace_back(&Lane::Work, this);
    }
  }

  void Stop() {
    {
      absl::MutexLock lock(&mutex_);
      stopping_ = true;
    }
    reward_->Cancel();
  }

 private:
  bool HasNews() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return stopping_ || !queue_.empty(); }

  void Work() {
    for (;;) {
      std::shared_ptr<Task> task;
      {
        absl::MutexLock lock(&mutex_, absl::Condition(this, &Lane::HasNews));
        if (stopping_) return;
        task = std::move(queue_.front());
        queue_.pop_front();
        ++busy_;
      }
      task->outcomes[index_] = Score(task->group);
      {
        absl::MutexLock lock(&mutex_);
        if (stopping_) return;
        --busy_;
      }
      if (--task->rewards_left == 0) task->done(std::move(task->outcomes));
    }
  }

  v1::RewardOutcome Score(const RewardGroup& group) {
    const absl::Time start = absl::Now();
    absl::StatusOr<v1::RewardOutcome> result = Catching([&] { return reward_->Score(group); });
    v1::RewardOutcome outcome;
    if (result.ok()) {
      outcome = *std::move(result);
    } else {
      for (size_t i = 0; i < group.completions.size(); ++i) outcome.add_scores()->set_failed(true);
      outcome.set_error(std::string(result.status().message()));
      outcome.set_down(true);
    }
    if (!outcome.error().empty()) {
      outcome.set_error(absl::StrCat("reward ", name_, ": ", outcome.error()));
    }
    outcome.set_seconds(absl::ToDoubleSeconds(absl::Now() - start));
    return outcome;
  }

  const int index_;
  const std::string name_;
  const std::unique_ptr<Reward> reward_;
  const size_t max_threads_;

  absl::Mutex mutex_;
  std::deque<std::shared_ptr<Task>> queue_ ABSL_GUARDED_BY(mutex_);
  size_t busy_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_;  // Grows under the lock, until stopping_.
};

Scorer::Scorer() = default;

Scorer::~Scorer() {
  for (const auto& lane : lanes_) lane->Stop();
}

absl::StatusOr<std::unique_ptr<Scorer>> Scorer::Create(const v1::JobSpec& job) {
  ASSIGN_OR_RETURN(const v1::JobSpec normal, Normalized(job));
  std::unique_ptr<Scorer> scorer(new Scorer());
  for (const v1::RewardSpec& spec : normal.rewards()) {
    if (spec.has_python()) {
      return absl::InternalError("the Python reward " + spec.name() + " has not been started");
    }
    std::unique_ptr<Reward> reward;
    if (spec.has_builtin()) {
      ASSIGN_OR_RETURN(reward, MakeBuiltin(normal, spec));
    } else if (spec.has_episode()) {
      reward = std::make_unique<LeftToEpisodes>();
    } else {
      reward = std::make_unique<RemoteReward>(normal, spec);
    }
    const int threads = spec.has_max_concurrency() ? spec.max_concurrency() : kBuiltinThreads;
    scorer->lanes_.push_back(
        std::make_unique<Lane>(scorer->lanes_.size(), spec.name(), std::move(reward), threads));
  }
  return scorer;
}

void Scorer::Score(std::shared_ptr<const v1::Prompt> prompt, std::vector<ScoredText> completions,
                   Done done, int32_t step, int32_t max_length, uint64_t group) {
  if (lanes_.empty()) return done({});
  const auto task = std::make_shared<Task>();
  task->group = {std::move(prompt), std::move(completions), step, max_length, group};
  task->done = std::move(done);
  task->outcomes.resize(lanes_.size());
  task->rewards_left = lanes_.size();
  for (const auto& lane : lanes_) lane->Push(task);
}

absl::Status CheckRewardColumns(const v1::JobSpec& job, const v1::Prompt& prompt) {
  for (const v1::RewardSpec& spec : job.rewards()) {
    if (!spec.has_column()) continue;
    const absl::Status status = spec.has_builtin() ? CheckReference(spec, prompt)
                                                   : ReadColumn(prompt, spec.column()).status();
    if (!status.ok()) return WithContext(status, "reward " + spec.name());
  }
  return absl::OkStatus();
}

}  // namespace cohort
