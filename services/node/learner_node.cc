#include "services/node/learner_node.h"

#include <atomic>

#include "absl/strings/str_split.h"
#include "learner/cluster/follower.h"
#include "learner/leader/reporter.h"
#include "learner/leader/training_run.h"
#include "learner/output/output_folder.h"
#include "runtime/base/hash.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/comm/gathering.h"
#include "services/trackers/trackers.h"

namespace cohort {
namespace {

// The store's key for the address of the leader's RankService, and its token.
constexpr const char* kLeaderKey = "leader";

absl::StatusOr<std::unique_ptr<OutputFolder>> OpenOutput(const v1::JobSpec& spec,
                                                         const JobControl& control) {
  for (const char* name : {kCheckpointsFolder, kAdapterFolder, kTrackersFolder}) {
    RETURN_IF_ERROR(control.paths.Check(fs::path(spec.output_dir()) / name));
  }
  return OutputFolder::Open(spec,
                            [&control](const std::string& text) { Reporter(control).Warn(text); });
}

std::jthread StartWorker(Process& process, WorkerOptions options) {
  options.name = process.colocated() ? absl::StrCat("rank ", *options.rank) : "local worker";
  options.quiet = true;
  return std::jthread([worker = process.MakeWorker(options)](const std::stop_token& stop) {
    const absl::Status status = worker.run([&] { return stop.stop_requested(); });
    if (!status.ok()) ExitAtOnce(status);
  });
}

}  // namespace

absl::StatusOr<std::unique_ptr<LeaderNode>> LeaderNode::Start(Process& process, Options options) {
  std::unique_ptr<LeaderNode> node(new LeaderNode);
  node->python_ = options.python;
  node->worker_token_ = RandomHex(16);
  const RankEnvironment& place = options.place;
  const std::string host = options.advertise_host;
  std::optional<Rendezvous> rendezvous;
  if (place.world_size > 1) {
    ASSIGN_OR_RETURN(const Gathering gathering,
                     Gathering::Attend(place, host, options.secret.value_or(node->worker_token_),
                                       options.cluster.deadlines.join));
    rendezvous = gathering.rendezvous;
    node->master_port_ = gathering.master_port;
    node->notice_ = gathering.notice;
  }
  options.cluster.ranks = place.world_size;
  options.cluster.colocated = process.colocated();
  // Python rewards listen where the workers' stream does, and no further.
  const bool everywhere = options.listen_host == "0.0.0.0" || options.listen_host == "::";
  options.cluster.rewards = {options.python, everywhere ? host : options.listen_host,
                             options.listen_host};
  node->cluster_ =
      std::make_unique<Cluster>(std::move(options.cluster),
                                process.MakeRank(place, host, rendezvous ? &*rendezvous : nullptr));

  if (rendezvous) {
    // Like the collectives beside it, this is not encrypted.
    const ServerAccess access{.token = RandomHex(16), .insecure = true};
    const Address own{Address{host}.IsLoopback() ? host : "::"};
    ASSIGN_OR_RETURN(node->rank_server_, RpcServer::Start(own.ToString(), access,
                                                          {node->cluster_->rank_service(),
                                                           node->cluster_->rollout_service()}));
    RETURN_IF_ERROR(rendezvous->Set(
        kLeaderKey,
        absl::StrCat(Address{host, node->rank_server_->port()}.ToString(), " ", access.token)));
  }
  ASSIGN_OR_RETURN(node->worker_server_,
                   RpcServer::Start("127.0.0.1:0", {.token = node->worker_token_},
                                    {node->cluster_->rollout_service()}));
  if (!options.local_worker) return node;
  node->worker_ = StartWorker(process, {.learner = node->worker_address(),
                                        .access = {.token = node->worker_token_},
                                        .advertise_host = host,
                                        .rank = 0});
  return node;
}

LeaderNode::~LeaderNode() = default;

absl::Status LeaderNode::AwaitRanks(const std::function<bool()>& stop) {
  const absl::Status status = cluster_->ranks().Connect(stop);
  notice_.reset();
  return status;
}

absl::Status LeaderNode::Train(const v1::Job& job, JobControl control, Monitor& monitor) {
  const v1::JobSpec& spec = job.spec();
  std::unique_ptr<OutputFolder> output;
  monitor.BeginJob(job, [&output](const std::string& html) {
    return output ? output->WriteReport(html) : absl::OkStatus();
  });
  std::optional<Trackers> trackers;
  control.report = [&, report = control.report](const v1::JobEvent& event) {
    report(event);
    monitor.Record(job.id(), event);
    if (trackers) trackers->Record(event);
  };
  const absl::Status status = Catching([&]() -> absl::Status {
    RETURN_IF_ERROR(Trackers::Check(spec, python_));
    ASSIGN_OR_RETURN(output, OpenOutput(spec, control));
    trackers.emplace(spec, *output, python_);
    return TrainJob(*cluster_, spec, *output, control);
  });
  monitor.EndJob(job.id(), status);
  if (trackers) trackers->End(status);
  return status;
}

absl::Status RunFollower(Process& process, const RankEnvironment& place, const std::string& host,
                         const std::string& secret, Monitor::Options monitor, bool quiet,
                         const std::function<std::function<bool()>()>& watch_signals) {
  std::atomic<const LocalRank*> joined = nullptr;
  monitor.role = "rank";
  monitor.status = [&] {
    v1::ClusterStatus status;
    status.set_phase(joined == nullptr ? "starting" : "idle");
    if (const LocalRank* const local = joined) {
      v1::RankStatus& rank = *status.add_ranks();
      rank.set_rank(local->rank);
      rank.set_device(local->device);
      *rank.mutable_memory() = local->memory();
    }
    return status;
  };
  ASSIGN_OR_RETURN(const auto shown, Monitor::Start(std::move(monitor)));
  ASSIGN_OR_RETURN(const Gathering gathering,
                   Gathering::Attend(place, host, secret, process.deadlines().join));
  const Rendezvous& rendezvous = gathering.rendezvous;
  const absl::StatusOr<std::string> leader = rendezvous.Get(kLeaderKey);
  RETURN_IF_ERROR(WithContext(leader.status(), "waiting for learner rank 0"));
  const std::pair<std::string, std::string> words = absl::StrSplit(*leader, ' ');
  const LocalRank local = process.MakeRank(place, host, &rendezvous);
  joined = &local;
  if (!quiet) LogInfo("following rank 0 at ", words.first);
  const ClientAccess access = {.token = words.second, .insecure = true};
  std::jthread worker;
  if (process.colocated()) {
    worker = StartWorker(
        process,
        {.learner = words.first, .access = access, .advertise_host = host, .rank = place.rank});
  }
  // Until here a signal ends the process, as nothing would be lost and the waits cannot be cut
  // short.
  Follow(local, words.first, access, process.deadlines(), watch_signals(),
         [quiet](const absl::Status& status) {
           ExitAtOnce(quiet ? absl::Status(status.code(), "") : status);
         });
}

}  // namespace cohort
