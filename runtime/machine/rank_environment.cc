#include "runtime/machine/rank_environment.h"

#include "absl/strings/numbers.h"
#include "runtime/base/host.h"
#include "runtime/base/status.h"

namespace cohort {

absl::StatusOr<RankEnvironment> FindRank(const RankFlags& flags,
                                         const std::function<const char*(const char*)>& variable) {
  const auto text = [&](const char* name) {
    const char* const value = variable(name);
    return std::string(value == nullptr ? "" : value);
  };
  const auto read = [&](std::optional<int> flag, const char* name, int& target) {
    if (flag) {
      target = *flag;
    } else if (!text(name).empty() && !absl::SimpleAtoi(text(name), &target)) {
      return InputError(name, " is '", text(name), "', which is not a number");
    }
    return absl::OkStatus();
  };
  // srun sets the step's size. A batch script alone has SLURM_NTASKS, but is one process.
  const bool slurm = text("RANK").empty() && !text("SLURM_STEP_NUM_TASKS").empty();
  RankEnvironment place;
  RETURN_IF_ERROR(read(flags.rank, slurm ? "SLURM_PROCID" : "RANK", place.rank));
  RETURN_IF_ERROR(
      read(flags.world_size, slurm ? "SLURM_STEP_NUM_TASKS" : "WORLD_SIZE", place.world_size));
  RETURN_IF_ERROR(read(flags.master_port, "MASTER_PORT", place.master_port));
  if (place.rank < 0 || place.rank >= place.world_size) {
    return InputError("the rank is ", place.rank, ", but the world size is ", place.world_size,
                      ". Ranks count from 0.");
  }
  const std::string master =
      flags.master_address.empty() ? text("MASTER_ADDR") : flags.master_address;
  if (!master.empty()) {
    place.master_address = master;
  } else if (slurm && place.world_size > 1 && text("SLURM_STEP_NUM_NODES") != "1") {
    return InputError(
        "ranks on several nodes need rank 0's host: set MASTER_ADDR or --master-addr");
  }
  // Ranks that meet on loopback are all on this machine.
  if (flags.rank && (place.master_address == "localhost" || IsLoopbackHost(place.master_address)))
    place.local_rank = place.rank;
  RETURN_IF_ERROR(read({}, slurm ? "SLURM_LOCALID" : "LOCAL_RANK", place.local_rank));
  place.agent_store = !flags.master_port && text("TORCHELASTIC_USE_AGENT_STORE") == "True";
  place.attempt = text("TORCHELASTIC_RESTART_COUNT");
  return place;
}

}  // namespace cohort
