#include "cli/access_flags.h"
#include "cli/job_server_flags.h"
#include "cli/process_flags.h"
#include "cli/stop_signal.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/comm/addresses.h"
#include "services/jobs/job_server.h"
#include "services/node/learner_node.h"

namespace cohort {
namespace {

struct LearnerFlags {
  std::string listen = "127.0.0.1:7000";
  std::string http;
  std::string advertise;
  RankFlags rank;
  ProcessOptions process;
  JobServerFlags jobs;
  AccessFlags access;
  std::string python;
  bool local_worker = false;
  bool colocate = false;
  int min_workers = 1;
  double worker_wait_seconds = absl::ToDoubleSeconds(Deadlines().no_worker);
  bool child = false;
};

absl::Status Lead(const LearnerFlags& flags, Process& process, const RankEnvironment& place,
                  const Address& listen, const JobServerOptions& service, const std::string& secret,
                  Monitor::Options shown) {
  ASSIGN_OR_RETURN(const auto jobs, JobServer::Open(service));
  const int workers = std::max(flags.min_workers, flags.colocate ? place.world_size : 1);
  Cluster::Options options{.deadlines = process.deadlines(),
                           .expected_workers = [workers] { return workers; },
                           .most_jobs = service.limits.concurrent_jobs};
  options.deadlines.no_worker = absl::Seconds(flags.worker_wait_seconds);
  ASSIGN_OR_RETURN(
      const auto leader,
      LeaderNode::Start(process, {place, std::move(options), flags.local_worker || flags.colocate,
                                  flags.python, flags.advertise, listen.host, secret}));
  Cluster& cluster = leader->cluster();
  const auto workers_service = MakeRolloutService(
      cluster.workers(), process.deadlines().heartbeat, [&](const grpc::ServerContext& call) {
        return CallerOf(call, service.access, "cohort.v1.RolloutService").status();
      });
  ASSIGN_OR_RETURN(const auto server, RpcServer::Start(flags.listen, service.access,
                                                       {jobs->service(), workers_service.get()}));
  shown.status = [&] { return cluster.status(); };
  shown.jobs = std::bind_front(&JobServer::Recent, jobs.get());
  shown.is_deleted = std::bind_front(&JobServer::Lacks, jobs.get());
  shown.usage = std::bind_front(&JobServer::Usage, jobs.get());
  shown.last_failure = std::bind_front(&JobServer::LastFailure, jobs.get());
  ASSIGN_OR_RETURN(const auto monitor, Monitor::Start(std::move(shown)));
  const std::function<bool()> signalled = StopOnSignal();
  monitor->Announce();
  LogInfo("listening on ", server->address().ToString());

  RankGroup& ranks = cluster.ranks();
  absl::Status status = leader->AwaitRanks(signalled);
  if (status.ok()) {
    cluster.SetReady();
    const auto train = [&](const v1::Job& job, JobControl& control) {
      return leader->Train(job, control, *monitor);
    };
    status = jobs->Run(train, [&] { return signalled() || !ranks.health().ok(); });
  }
  if (absl::IsCancelled(status)) status = absl::OkStatus();
  // Under a launcher all ranks get the signal, and one that leaves first is no fault.
  if (!signalled()) status.Update(ranks.health());
  ranks.Dismiss(status);
  if (!ranks.health().ok()) ExitAtOnce(status);
  return status;
}

absl::Status Learner(LearnerFlags& flags) {
  ASSIGN_OR_RETURN(const RankEnvironment place, FindRank(flags.rank));
  if (place.world_size > 1) ConfigureLog(absl::StrCat("rank ", place.rank), LogJsonRequested());
  Monitor::Options shown{.http_address = flags.http};
  ASSIGN_OR_RETURN(shown.access, flags.access.Server(flags.http));
  // Only rank 0 listens there.
  ASSIGN_OR_RETURN(const JobServerOptions service,
                   flags.jobs.Complete(flags.access, place.rank == 0 ? flags.listen : ""));
  shown.access.users = service.access.users;
  ASSIGN_OR_RETURN(const Address listen, Address::Parse(flags.listen));
  RETURN_IF_ERROR(service.access.Check(listen));
  if (flags.advertise.empty()) {
    ASSIGN_OR_RETURN(flags.advertise, GuessOwnAddress(place, listen.host));
  }
  ASSIGN_OR_RETURN(const std::string secret, place.world_size > 1 ? flags.access.RankSecret() : "");
  std::vector<std::filesystem::path> folders;
  if (place.rank == 0) folders = {service.state_dir, service.admission.data_root};
  const bool generates = flags.colocate || (flags.local_worker && place.rank == 0);
  const Process::Roles roles = {
      .learns = true,
      .generates = generates,
      .colocated = flags.colocate,
      .networked = place.world_size > 1 || !generates || flags.min_workers > 1};
  ASSIGN_OR_RETURN(const auto process,
                   Process::Start(flags.process, roles, place.local_rank, !flags.child, folders));
  shown.machine = process->machine();
  if (place.rank == 0)
    return Lead(flags, *process, place, listen, service, secret, std::move(shown));

  // A launcher gives all of a node's ranks one command line.
  if (!flags.http.empty()) {
    ASSIGN_OR_RETURN(Address http, Address::Parse(flags.http));
    if (http.port != 0) http.port += place.local_rank;
    shown.http_address = http.ToString();
  }
  return RunFollower(*process, place, flags.advertise, secret, std::move(shown), flags.child,
                     StopOnSignal);
}

}  // namespace

void DefineLearner(Command& command) {
  auto& flags = command.Keep<LearnerFlags>();
  command.Add("--listen", &flags.listen, "Where rank 0 serves clients and workers",
              {.value_name = "HOST:PORT"});
  command.Add("--http", &flags.http,
              "Serve the page, /metrics and health here. A rank adds its local rank to the port",
              {.value_name = "HOST:PORT"});
  command.Add("--advertise", &flags.advertise,
              "This machine's address, as other ranks and workers reach it",
              {.value_name = "HOST"});
  AddJobServerFlags(command, flags.jobs);
  AddProcessFlags(command, flags.process);
  command.Add("--rank", &flags.rank.rank,
              "This process's rank. Without these four, torchrun's or Slurm's apply");
  command.Add("--world-size", &flags.rank.world_size, "The number of ranks");
  command.Add("--master-addr", &flags.rank.master_address, "The host of rank 0",
              {.value_name = "HOST"});
  command.Add("--master-port", &flags.rank.master_port, "The port on which the ranks meet",
              {.range = {1, 65535}});
  command.Add("--local-worker", &flags.local_worker,
              "Also generate in rank 0's process, for a single GPU");
  command.Add("--colocate", &flags.colocate, "Every rank also generates, in turns");
  command.Add("--min-workers", &flags.min_workers,
              "How many generating processes a job waits for before it begins",
              {.range = {1, 100'000}});
  command.Add("--worker-wait", &flags.worker_wait_seconds,
              "Seconds without any worker after which a job fails", {.range = {1, 1e9}});
  AddPythonFlag(command, flags.python);
  flags.access.AddServerFlags(command);
  command.Add("--child", &flags.child, "Started by the leader, which reports errors",
              {.hidden = true});
  command.Run([&flags] { return Learner(flags); });
}

}  // namespace cohort
