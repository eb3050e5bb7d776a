#include "services/checks/quick_checks.h"

#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/machine/readings.h"
#include "services/checks/rules.h"

namespace cohort {
namespace {

// The job may be placed on other cards than one that this build has no code for.
bool AnyGpuHasCode(const v1::MachineReadings& machine) {
  v1::MachineReadings alone = machine;
  for (const v1::GpuReading& gpu : machine.gpus()) {
    alone.clear_gpus();
    *alone.add_gpus() = gpu;
    for (const Check& check : Judge(alone)) {
      if (check.name == "gpu_code" && check.verdict != Verdict::kFail) return true;
    }
  }
  return false;
}

}  // namespace

absl::Status ReportQuickChecks(const v1::MachineReadings& machine) {
  for (const Check& check : Judge(machine)) {
    if (check.verdict < Verdict::kWarn) continue;
    if (check.verdict == Verdict::kFail &&
        (check.name == "driver" || (check.name == "gpu_code" && !AnyGpuHasCode(machine)))) {
      return InputError(check.detail, ". ", check.remedy, " Or pass --device cpu.");
    }
    // Processes that start together see each other's memory.
    if (check.name != "gpu_memory") LogWarning(check.name, ": ", check.detail, ". ", check.remedy);
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::MachineReadings> QuickChecks(bool use_gpus,
                                                const std::vector<std::filesystem::path>& folders) {
  v1::MachineReadings machine;
  *machine.mutable_host() = ReadHost(folders);
  if (use_gpus) {
    ReadGpus(machine);
  } else {
    machine.mutable_host()->clear_pci_gpus();
  }
  RETURN_IF_ERROR(ReportQuickChecks(machine));
  return machine;
}

}  // namespace cohort
