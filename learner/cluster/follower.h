#pragma once

#include <functional>
#include <string>

#include "learner/cluster/rank_group.h"
#include "runtime/rpc/access.h"

namespace cohort {

// The other end of a RankGroup: runs the leader's commands until it is dismissed or the leader is
// lost. Then it calls `end`, which must end the process, since a thread may be stuck in a
// collective. Asked to stop, it waits a little for the leader, which is usually stopping too.
[[noreturn]] void Follow(const LocalRank& local, const std::string& leader,
                         const ClientAccess& access, const Deadlines& deadlines,
                         const std::function<bool()>& stop_requested,
                         const std::function<void(const absl::Status&)>& end);

}  // namespace cohort
