#pragma once

#include <functional>
#include <map>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "job/placement/cost_model.h"
#include "learner/cluster/cluster.h"

namespace cohort {

// Ranks and workers that answer a real leader after the time that the cost model gives their work.
// Each message is serialised on the leader's side, and crosses the leader's one link in its turn.
class SimulatedGpus {
 public:
  struct Link {
    double bytes_per_second = 0;  // Each way.
    absl::Duration latency;
  };

  // `plan` has the split's number of shards, and must outlive this.
  SimulatedGpus(const CostModel& plan, Split split, Link link);

  LocalRank FirstRank();
  void Connect(Cluster& cluster);

 private:
  using Clock = std::multimap<absl::Time, std::function<void()>>;

  struct Worker {
    uint64_t id = 0;
    absl::Time free;
  };

  void At(absl::Time time, std::function<void()> event);
  void RunClock();
  // When a message that is ready at `time` has crossed the link.
  absl::Time Cross(absl::Time& link_free, absl::Time time, size_t bytes);
  template <typename Message>
  void FromLeader(const Message& message, std::function<void(const Message&)> receive);
  template <typename Message>
  void ToLeader(absl::Time time, const Message& message, std::function<void(Message&)> receive);

  absl::Duration Obey(const v1::RankCommand& command, v1::RankResult& result) const;
  void Serve(int index, const v1::LeaderMessage& message);

  const CostModel& plan_;
  const Split split_;
  const Link link_;
  double seconds_per_token_ = 0, all_reduce_seconds_ = 0, send_seconds_ = 0;
  Cluster* cluster_ = nullptr;
  // These two belong to the clock's thread.
  std::vector<Worker> workers_;
  std::vector<v1::ComputeGradient> parts_;
  absl::Mutex mutex_;
  Clock clock_ ABSL_GUARDED_BY(mutex_);
  absl::Time out_free_, in_free_;
  std::thread thread_;
};

}  // namespace cohort
