#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "cohort/v1/machine.pb.h"
#include "job/placement/options.h"
#include "learner/cluster/rank_group.h"
#include "rollout/worker/options.h"
#include "runtime/machine/rank_environment.h"

namespace cohort {

class JobDevice;
class Rendezvous;

// A rollout worker, without the types that need LibTorch's headers.
struct LocalWorker {
  std::function<absl::Status(const std::function<bool()>& stop_requested)> run;
  std::function<v1::ClusterStatus()> status;
};

// A process's device, and the model that its rank and its worker share.
class Process {
 public:
  struct Roles {
    bool learns = false;
    bool generates = false;
    bool colocated = false;
    bool networked = true;  // It exchanges tensors with other processes.
  };

  // Call this once. `folders` are those that will be written to; `checks` runs the doctor's quick
  // ones.
  static absl::StatusOr<std::unique_ptr<Process>> Start(
      const ProcessOptions& options, Roles roles, int local_rank, bool checks,
      const std::vector<std::filesystem::path>& folders = {});
  ~Process();

  // What these return must not outlive the process. `rendezvous` is null for a single rank.
  LocalRank MakeRank(const RankEnvironment& place, const std::string& host,
                     const Rendezvous* rendezvous);
  LocalWorker MakeWorker(WorkerOptions options);

  JobDevice& device() { return *device_; }
  const v1::MachineReadings& machine() const { return machine_; }
  bool colocated() const;
  const Deadlines& deadlines() const { return deadlines_; }

 private:
  Process();

  std::unique_ptr<JobDevice> device_;
  v1::MachineReadings machine_;
  Deadlines deadlines_;
  double flops_ = 1, bandwidth_ = 1;  // Of its card, which decide its share of the work.
};

}  // namespace cohort
