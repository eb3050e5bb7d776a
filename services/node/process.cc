#include "services/node/process.h"

#include "job/placement/cost_model.h"
#include "kernels/backend.h"
#include "learner/rank/rank.h"
#include "rollout/worker/worker.h"
#include "runtime/base/cpu_board.h"
#include "runtime/base/host.h"
#include "runtime/base/status.h"
#include "runtime/device/device.h"
#include "runtime/machine/readings.h"
#include "runtime/profile/recorder.h"
#include "services/checks/quick_checks.h"

namespace cohort {

Process::Process() = default;
Process::~Process() = default;

absl::StatusOr<std::unique_ptr<Process>> Process::Start(const ProcessOptions& options, Roles roles,
                                                        int local_rank, bool checks,
                                                        const std::vector<fs::path>& folders) {
  std::unique_ptr<Process> process(new Process);
  if (checks) {
    ASSIGN_OR_RETURN(process->machine_, QuickChecks(options.device != "cpu", folders));
  }
  SetCpuThreads(options.threads > 0 ? options.threads : UsableCpus());
  if (options.cpu_board >= 0) RETURN_IF_ERROR(CpuBoard::Join(options.cpu_board));
  kernels::SetBackend(options.kernels == "reference" ? kernels::Backend::kReference
                                                     : kernels::Backend::kFused);
  ASSIGN_OR_RETURN(const at::Device device, ChooseDevice(options.device, local_rank));
  if (!options.profile_folder.empty())
    RETURN_IF_ERROR(StartProfiling(device.is_cuda(), options.profile_folder));
  RETURN_IF_ERROR(Catching([&] {
    process->device_ = std::make_unique<JobDevice>(JobDevice::Options{
        .device = device,
        .learns = roles.learns,
        .generates = roles.generates,
        .colocated = roles.colocated,
        .networked = roles.networked,
        .most_tensor_bytes = static_cast<int64_t>(options.gpu_memory_gib * (1 << 30))});
    return absl::OkStatus();
  }));
  v1::MachineReadings machine = process->machine_;
  if (device.is_cuda() && !checks) ReadGpus(machine);
  if (device.is_cuda() && device.index() < machine.gpus_size()) {
    const Card card = NominalCard(machine.gpus(device.index()));
    process->flops_ = card.flops;
    process->bandwidth_ = card.bandwidth;
  }
  process->deadlines_.heartbeat = absl::Seconds(options.heartbeat_seconds);
  process->deadlines_.adapter = std::max(2 * process->deadlines_.heartbeat, absl::Seconds(10));
  process->deadlines_.collective =
      std::max(process->deadlines_.collective, 2 * process->deadlines_.adapter);
  return process;
}

bool Process::colocated() const { return device_->options().colocated; }

LocalRank Process::MakeRank(const RankEnvironment& place, const std::string& host,
                            const Rendezvous* rendezvous) {
  const at::Device device = device_->device();
  Rank::Options options{
      .place = {place.rank, place.world_size, device, host, deadlines_.collective}};
  if (rendezvous != nullptr) options.rendezvous = *rendezvous;
  const auto rank = std::make_shared<Rank>(std::move(options), *device_);
  return {.rank = place.rank,
          .device = device.str(),
          .speed = flops_,
          .execute =
              [rank](v1::RankCommand command, const std::function<bool()>& interrupted) {
                return rank->Execute(std::move(command), interrupted);
              },
          .memory = [device] { return MeasureMemory(device); }};
}

LocalWorker Process::MakeWorker(WorkerOptions options) {
  options.speed = bandwidth_;
  options.peer_timeout = deadlines_.heartbeat;
  options.shard_timeout = deadlines_.collective;
  const auto worker = std::make_shared<Worker>(std::move(options), *device_);
  return {[worker](const std::function<bool()>& stop) { return worker->Run(stop); },
          [worker] { return worker->status(); }};
}

}  // namespace cohort
