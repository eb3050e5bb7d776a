#include "rewards/scorer.h"

#include <atomic>
#include <deque>
#include <thread>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "rewards/reward.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// A group on its way through the rewards. Each writes its own outcome, and the last calls `done`.
struct Task {
  RewardGroup group;
  Scorer::Done done;
  std::vector<v1::RewardOutcome> outcomes;
  std::atomic<size_t> rewards_left;
};

}  // namespace

// One reward with its own queue and threads, so that a slow reward holds up no other. Threads start
// as they are needed. The queue is bounded by the groups that the learner has handed out.
class Scorer::Lane {
 public:
  Lane(int index, Part part)
      : index_(index),
        name_(std::move(part.name)),
        reward_(std::move(part.reward)),
        max_threads_(part.max_threads) {}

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
  void Work() {
    const auto has_news = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return stopping_ || !queue_.empty();
    };
    for (;;) {
      std::shared_ptr<Task> task;
      {
        absl::MutexLock lock(&mutex_, absl::Condition(&has_news));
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

Scorer::Scorer(std::vector<Part> parts) {
  for (Part& part : parts) lanes_.push_back(std::make_unique<Lane>(lanes_.size(), std::move(part)));
}

Scorer::~Scorer() {
  for (const auto& lane : lanes_) lane->Stop();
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

}  // namespace cohort
