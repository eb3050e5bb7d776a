#include "services/node/local_cluster.h"

#include <cstdlib>

#include "absl/strings/str_join.h"
#include "job/methods.h"
#include "job/placement/placement.h"
#include "runtime/base/cpu_board.h"
#include "runtime/base/host.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/base/subprocess.h"
#include "runtime/device/device.h"
#include "runtime/machine/readings.h"
#include "services/checks/forecast.h"
#include "services/node/job_plan.h"

namespace cohort {
namespace {

// Processes that share a card have equal parts of it.
double TensorGibOnSharedCard(const v1::MachineReadings& machine, const std::string& device,
                             int processes, bool learner, int shards) {
  const int index = c10::Device(device).index();
  if (index >= machine.gpus_size()) return 0;
  const int64_t part = NominalCard(machine.gpus(index)).memory_bytes / processes;
  const int64_t beside = BytesBesideTensors({.learns = learner, .networked = true}, shards);
  return static_cast<double>(std::max<int64_t>(part - beside, 1 << 20)) / (1 << 30);
}

// On-policy, learners and workers take turns, so each side can have all the CPUs.
bool TakeTurns(const Placement& placement, const v1::JobSpec& spec) {
  return placement.colocated ? placement.workers.empty() : spec.max_staleness() == 0;
}

// Sides that run at once seldom have equal work, so the CPUs go to whichever is computing.
LocalClusterOptions WithCpuBoard(LocalClusterOptions options, const Placement& placement,
                                 const v1::JobSpec& spec) {
  ProcessOptions& process = options.process;
  if (process.threads == 0 && placement.learners[0] == "cpu" && !TakeTurns(placement, spec))
    process.cpu_board = CpuBoard::Create(UsableCpus()).value_or(-1);
  return options;
}

// What one process of a placement is told.
ProcessOptions OptionsFor(const std::string& device, bool learner, const Placement& placement,
                          const v1::MachineReadings& machine, const v1::JobSpec& spec,
                          ProcessOptions options) {
  options.device = device;
  const size_t own = learner ? placement.learners.size() : placement.workers.size();
  const size_t all = placement.learners.size() + std::max<size_t>(placement.workers.size(), 1);
  const auto rivals = static_cast<int>(TakeTurns(placement, spec) ? own : all);
  if (options.threads == 0) options.threads = std::max(UsableCpus() / rivals, 1);
  if (const int sharing = placement.Sharing(device);
      device.starts_with("cuda:") && sharing > 1 && options.gpu_memory_gib == 0) {
    options.gpu_memory_gib =
        TensorGibOnSharedCard(machine, device, sharing, learner, placement.shards);
  }
  return options;
}

// All processes are on this machine, so NCCL's sockets stay on loopback. It refuses two ranks on
// one GPU, unless it takes them for two machines.
std::map<std::string, std::string> NcclEnvironment(const Placement& placement,
                                                   const std::string& name) {
  const auto shared = [&](const std::string& device) {
    return device != "cpu" && placement.Sharing(device) > 1;
  };
  if (std::ranges::none_of(placement.learners, shared) &&
      std::ranges::none_of(placement.workers, shared))
    return {{"NCCL_SOCKET_IFNAME", "lo"}};
  return {{"NCCL_HOSTID", name}, {"NCCL_SOCKET_IFNAME", "lo"}, {"NCCL_IB_DISABLE", "1"}};
}

class Children {
 public:
  ~Children() { Stop(); }

  absl::Status Start(const LocalClusterOptions& options, const Placement& placement,
                     const v1::MachineReadings& machine, const v1::JobSpec& spec,
                     const LeaderNode& leader) {
    shards_ = placement.shards;
    colocated_ = placement.colocated ? static_cast<int>(placement.learners.size()) : 0;
    const auto start = [&](bool learner, int index,
                           std::vector<std::string> arguments) -> absl::Status {
      const std::string name = absl::StrCat(learner ? "learner rank " : "worker ", index);
      const ProcessOptions own =
          OptionsFor((learner ? placement.learners : placement.workers)[index], learner, placement,
                     machine, spec, options.process);
      arguments.insert(arguments.begin(), std::filesystem::read_symlink("/proc/self/exe"));
      arguments.insert(
          arguments.end(),
          {"--child", "--device=" + own.device, "--kernels=" + own.kernels,
           absl::StrCat("--threads=", own.threads), absl::StrCat("--cpu-board=", own.cpu_board),
           absl::StrCat("--gpu-memory-gib=", own.gpu_memory_gib),
           absl::StrCat("--heartbeat-timeout=", own.heartbeat_seconds)});
      if (learner && placement.colocated) arguments.emplace_back("--colocate");
      if (!own.profile_folder.empty())
        arguments.push_back("--profile-folder=" + own.profile_folder);
      if (options.log_json) arguments.emplace_back("--log-json");
      auto environment = NcclEnvironment(placement, name);
      environment[kTokenVariable] = leader.worker_token();
      ASSIGN_OR_RETURN(auto process,
                       Subprocess::Start({std::move(arguments), std::move(environment)}));
      children_.push_back({name, learner, std::move(process)});
      return absl::OkStatus();
    };
    for (int rank = 1; rank < std::ssize(placement.learners); ++rank) {
      RETURN_IF_ERROR(
          start(true, rank,
                {"learner", absl::StrCat("--rank=", rank),
                 absl::StrCat("--world-size=", placement.learners.size()),
                 "--master-addr=127.0.0.1", absl::StrCat("--master-port=", leader.master_port())}));
    }
    for (int index = 0; index < std::ssize(placement.workers); ++index) {
      RETURN_IF_ERROR(start(false, index,
                            {"rollout", "--learner=" + leader.worker_address(),
                             absl::StrCat("--name=worker ", index)}));
    }
    return absl::OkStatus();
  }

  // The processes that still generate. An error if a rank has ended, or the last worker.
  absl::StatusOr<int> Check() {
    absl::MutexLock lock(&checking_);
    int workers = colocated_;
    absl::Status last_worker;
    for (Child& child : children_) {
      const std::optional<int> code = child.process->Wait(absl::ZeroDuration());
      workers += !code && !child.learner;
      if (!code) continue;
      const std::string ending =
          absl::StrCat(child.name, *code > 128 ? absl::StrCat(" was ended by signal ", *code - 128)
                                               : absl::StrCat(" exited with code ", *code));
      if (child.learner) return absl::AbortedError(ending);
      last_worker = *code == 2 ? InputError(ending) : Fault(ending, ", and no worker is left");
    }
    if (workers < shards_) RETURN_IF_ERROR(last_worker);
    return std::max(workers, 1);
  }

  // Children hold nothing that needs saving, and a frozen one would not heed a gentler signal.
  void Stop() {
    for (Child& child : children_) child.process->Stop(absl::ZeroDuration());
    children_.clear();
  }

 private:
  struct Child {
    std::string name;
    bool learner;
    std::unique_ptr<Subprocess> process;
  };
  absl::Mutex checking_;  // Every job asks.
  std::vector<Child> children_;
  int shards_ = 1;
  int colocated_ = 0;
};

absl::StatusOr<Placement> PlaceJob(const LocalClusterOptions& options,
                                   const v1::MachineReadings& machine, const v1::JobSpec& spec) {
  ASSIGN_OR_RETURN(const Gpus gpus, options.process.device == "cpu" ? Gpus() : FindGpus());
  for (int index = 0; index < gpus.count && !gpus.usable.empty(); ++index) {
    if (std::ranges::count(gpus.usable, index) > 0) continue;
    LogInfo("GPU ", index, " (", DescribeGpu(index).name, ") is too old, and is left out");
  }
  const auto choose = [&](int count) -> absl::StatusOr<Split> {
    ASSIGN_OR_RETURN(const Decision decision,
                     DecideForJob(spec, CardOf(machine), count, options.layout.colocate));
    if (count > 1) LogInfo(decision.reason);
    return decision.choice.split;
  };
  // With one CPU and nothing to overlap, a worker's process would only hold the weights again, and
  // leave the learner to compute each prompt anew.
  LayoutOptions layout = options.layout;
  if (gpus.count == 0 && UsableCpus() == 1 && spec.max_staleness() == 0 && ShardsOf(spec) == 1 &&
      layout.learners < 0 && layout.workers < 0 && !layout.colocate)
    layout.workers = 0;
  return Place(layout, spec, options.process.device, gpus, choose);
}

}  // namespace

absl::Status WithLocalCluster(const LocalClusterOptions& given, v1::JobSpec& spec,
                              const std::function<bool()>& stop_requested,
                              const std::function<absl::Status(LeaderNode&, Monitor&)>& work) {
  v1::MachineReadings machine;  // Before any of the processes takes memory.
  if (given.process.device != "cpu") ReadGpus(machine);
  ASSIGN_OR_RETURN(const Placement placement, PlaceJob(given, machine, spec));
  const LocalClusterOptions options = WithCpuBoard(given, placement, spec);
  if (placement.shards > 1) spec.set_tensor_parallel_size(placement.shards);
  for (const auto& [name, value] : NcclEnvironment(placement, "learner rank 0")) {
    ::setenv(name.c_str(), value.c_str(), /*overwrite=*/1);
  }
  const ProcessOptions own =
      OptionsFor(placement.learners[0], true, placement, machine, spec, options.process);
  const bool local_worker = placement.colocated || (placement.workers.empty() && Generates(spec));
  const Process::Roles roles = {
      .learns = true,
      .generates = local_worker,
      .colocated = placement.colocated,
      .networked = placement.learners.size() + placement.workers.size() > 1};
  ASSIGN_OR_RETURN(const auto process,
                   Process::Start(own, roles, 0, /*checks=*/true, {spec.output_dir()}));
  LogInfo("learning on ", absl::StrJoin(placement.learners, ", "),
          local_worker ? "; generating in the same process" : "",
          placement.colocated && placement.learners.size() > 1 ? "es" : "",
          placement.workers.empty() ? "" : "; generating on ",
          absl::StrJoin(placement.workers, ", "));

  Children children;
  ASSIGN_OR_RETURN(
      const auto leader,
      LeaderNode::Start(
          *process,
          {.place = {.world_size = static_cast<int>(placement.learners.size()), .master_port = 0},
           .cluster = {.deadlines = process->deadlines(),
                       .expected_workers = [&] { return children.Check(); },
                       .most_jobs = options.most_jobs},
           .local_worker = local_worker,
           .python = options.python}));
  ASSIGN_OR_RETURN(const auto monitor,
                   Monitor::Start({.http_address = options.http_address,
                                   .access = options.http_access,
                                   .status = [&] { return leader->cluster().status(); },
                                   .jobs =
                                       [&](const std::string&) {
                                         return options.jobs ? options.jobs()
                                                             : std::vector<v1::Job>();
                                       },
                                   .last_failure = options.last_failure,
                                   .machine = process->machine()}));
  monitor->Announce();
  RankGroup& ranks = leader->cluster().ranks();
  const absl::Status status = Catching([&]() -> absl::Status {
    RETURN_IF_ERROR(children.Start(options, placement, machine, spec, *leader));
    const absl::Status connected =
        leader->AwaitRanks([&] { return stop_requested() || !children.Check().ok(); });
    if (absl::IsCancelled(connected)) RETURN_IF_ERROR(children.Check().status());
    RETURN_IF_ERROR(connected);
    return work(*leader, *monitor);
  });
  ranks.Dismiss(absl::OkStatus());
  children.Stop();
  if (!ranks.health().ok()) ExitAtOnce(status);
  return status;
}

}  // namespace cohort
