#include <unistd.h>

#include "cli/access_flags.h"
#include "cli/process_flags.h"
#include "cli/stop_signal.h"
#include "runtime/base/host.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "services/monitor/monitor.h"
#include "services/node/process.h"

namespace cohort {
namespace {

struct RolloutFlags {
  ProcessOptions process;
  WorkerOptions worker{.learner = "127.0.0.1:7000"};
  std::string http;
  AccessFlags access;
};

absl::Status RunWorker(RolloutFlags& flags) {
  if (flags.worker.name.empty()) flags.worker.name = absl::StrCat(HostName(), ":", ::getpid());
  ConfigureLog(flags.worker.name, LogJsonRequested());
  ASSIGN_OR_RETURN(flags.worker.access, flags.access.Client(flags.worker.learner));
  ASSIGN_OR_RETURN(const ServerAccess http_access, flags.access.Server(flags.http));
  ASSIGN_OR_RETURN(const RankEnvironment place, FindRank({}));
  ASSIGN_OR_RETURN(const auto process, Process::Start(flags.process, {.generates = true},
                                                      place.local_rank, !flags.worker.quiet));
  const LocalWorker worker = process->MakeWorker(flags.worker);
  ASSIGN_OR_RETURN(const auto monitor, Monitor::Start({.http_address = flags.http,
                                                       .access = http_access,
                                                       .role = "worker",
                                                       .status = worker.status,
                                                       .machine = process->machine()}));
  monitor->Announce();
  return worker.run(StopOnSignal());
}

}  // namespace

void DefineRollout(Command& command) {
  auto& flags = command.Keep<RolloutFlags>();
  command.Add("--learner", &flags.worker.learner, "The address that learner rank 0 listens on",
              {.value_name = "HOST:PORT"});
  command.Add("--name", &flags.worker.name,
              "The name in messages and metrics. Without it, HOST:PID");
  command.Add("--http", &flags.http, "Serve /metrics and health here", {.value_name = "HOST:PORT"});
  command.Add("--advertise", &flags.worker.advertise_host,
              "This machine's address for a worker's other shards, if not that toward the learner",
              {.value_name = "HOST"});
  AddProcessFlags(command, flags.process);
  flags.access.AddClientFlags(command);
  flags.access.AddServerFlags(command);
  command.Add("--child", &flags.worker.quiet, "Started by the leader, which reports errors",
              {.hidden = true});
  command.Run([&flags] { return RunWorker(flags); });
}

}  // namespace cohort
