#pragma once

#include <functional>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace cohort {

// A learner process's place among the ranks.
struct RankEnvironment {
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;
  std::string master_address = "127.0.0.1";
  int master_port = 29500;
  // torchrun's agent serves the store, and keeps it across restarts, which `attempt` tells apart.
  bool agent_store = false;
  std::string attempt;
};

struct RankFlags {
  std::optional<int> rank, world_size, master_port;
  std::string master_address;
};

// Flags win over torchrun's variables, and those over Slurm's.
absl::StatusOr<RankEnvironment> FindRank(
    const RankFlags& flags, const std::function<const char*(const char*)>& variable = std::getenv);

}  // namespace cohort
