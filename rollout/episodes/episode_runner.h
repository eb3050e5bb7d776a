#pragma once

#include <list>

#include "absl/synchronization/mutex.h"
#include "rewards/scorer.h"
#include "rollout/episodes/episode_context.h"

namespace cohort {

// Plays and scores a run's groups of episodes. Each episode has a thread, so one that waits for a
// tool holds up no other. Thread-safe.
class EpisodeRunner {
 public:
  using Done = std::function<void(absl::StatusOr<v1::Group>)>;

  // `model` and `scorer` must outlive the runner, and `post` must work until it is gone.
  static absl::StatusOr<std::unique_ptr<EpisodeRunner>> Create(const Model& model, uint64_t job,
                                                               const v1::StartRollout& start,
                                                               Scorer& scorer, PostToEngine post,
                                                               Done done);
  // Gives up the groups under way.
  ~EpisodeRunner();

  // Returns at once. `done` is called on another thread.
  void Play(v1::Assignment assignment);

 private:
  EpisodeRunner(std::unique_ptr<EpisodeContext> context, Scorer& scorer, Done done)
      : context_(std::move(context)), scorer_(scorer), done_(std::move(done)) {}

  // Waits until the groups before `serial` have begun, and environment.max_concurrency has room for
  // this one.
  absl::StatusOr<v1::Group> PlayInTurn(int64_t serial, const v1::Assignment& assignment);

  const std::unique_ptr<EpisodeContext> context_;
  Scorer& scorer_;
  const Done done_;
  absl::Mutex mutex_;
  int64_t groups_given_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t groups_begun_ ABSL_GUARDED_BY(mutex_) = 0;
  int episodes_under_way_ ABSL_GUARDED_BY(mutex_) = 0;
  // Last, since destroying it waits for threads that use the rest.
  std::list<std::future<void>> groups_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort
