#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "cohort/v1/machine.pb.h"

// Readings that take a moment and run nothing on a GPU. None of them fails: what cannot be read is
// left unset.
namespace cohort {

// `folders` are those that will be written to, and need not exist yet. /proc, /sys and /dev are
// looked up under `root`.
v1::HostReading ReadHost(const std::vector<std::filesystem::path>& folders,
                         const std::filesystem::path& root = "/");

// The CUDA runtime's version, and what the kernels were compiled for.
void ReadBuild(v1::SoftwareReading& software);

// Fills `software` and `gpus` from the driver and the CUDA runtime. Makes no CUDA context.
void ReadGpus(v1::MachineReadings& machine);

// NVIDIA's management library, which comes with the driver and so is loaded at run time.
// Thread-safe.
class Nvml {
 public:
  explicit Nvml(const std::string& library);
  // The driver's own library, loaded at the first call.
  static const Nvml& Get();

  // Fills `software` and `gpus`, in the driver's order.
  void Read(v1::MachineReadings& machine) const;
  // Reads again what changes with load: the link, free memory, clock events and utilization. The
  // GPU is found by its bus id.
  void Refresh(v1::GpuReading& gpu) const;

 private:
  void* library_ = nullptr;
  std::string error_;
};

}  // namespace cohort
