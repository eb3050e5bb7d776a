#include "rollout/worker/serve_runs.h"

#include <algorithm>
#include <map>

namespace cohort {
namespace {

using WorkerRuns = std::map<uint64_t, std::unique_ptr<WorkerRun>>;

void PassToRun(v1::LeaderMessage& message, WorkerRuns& runs, const RunHooks& hooks) {
  const uint64_t id = message.run();
  const auto run = runs.find(id);
  if (run == runs.end()) {
    if (message.has_start()) runs[id] = hooks.begin(id, std::move(*message.mutable_start()));
  } else if (message.has_end()) {
    run->second->End(/*orderly=*/true);
  } else if (!message.has_start()) {
    run->second->Obey(std::move(message));
  }
}

absl::string_view PhaseOf(const WorkerRuns& runs) {
  if (runs.empty()) return "idle";
  const auto is_loading = [](const auto& run) { return run.second->loading(); };
  return std::ranges::all_of(runs, is_loading) ? "loading" : "generating";
}

}  // namespace

void ServeRuns(LeaderStream& stream, WorkerState& state, const RunHooks& hooks) {
  WorkerRuns runs;
  bool heard = false;
  for (v1::LeaderMessage message; stream.Read(&message) && !hooks.stop_requested();) {
    if (!heard) hooks.on_first_message();
    heard = true;
    PassToRun(message, runs, hooks);
    std::erase_if(runs, [](const auto& run) { return run.second->is_over(); });
    state.SetPhase(PhaseOf(runs));
  }
  for (const auto& [id, run] : runs) run->End(/*orderly=*/false);
  stream.Close();
}

}  // namespace cohort
