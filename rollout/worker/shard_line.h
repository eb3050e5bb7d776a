#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "cohort/v1/shard.pb.h"
#include "runtime/comm/shard_group.h"
#include "runtime/comm/socket.h"

namespace cohort {

// Carries a worker's calls from its first shard to the others, for one run. It has no heartbeat:
// the leader hears from each shard, and drops them all if one falls silent.
class ShardLine {
 public:
  struct Options {
    Collective::Options place;  // Its timeout also bounds each wait here.
    bool needs_meeting = true;  // A learner's shards have a group already.
    std::function<bool()> cancelled;
  };

  // Gives `publish` the ticket for the others, and waits for them.
  static absl::StatusOr<ShardLine> Open(const Options& options,
                                        const std::function<void(std::string)>& publish);
  static absl::StatusOr<ShardLine> Join(const Options& options, const std::string& ticket);

  const std::optional<ShardGroup::Meeting>& meeting() const { return meeting_; }

  absl::Status Send(const v1::EngineCall& call) const;
  // Nothing once the first shard has closed the line, or once `stop` is true between two calls.
  absl::StatusOr<std::optional<v1::EngineCall>> Receive(const std::function<bool()>& stop) const;

 private:
  std::vector<Socket> peers_;
  std::optional<ShardGroup::Meeting> meeting_;
};

}  // namespace cohort
