#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "runtime/machine/readings.h"

namespace cohort {
namespace {

// CMake's "90" builds both forms, "90-real" only machine code and "90-virtual" only PTX.
void ReadArchitectures(v1::SoftwareReading& software) {
  for (const absl::string_view entry : absl::StrSplit(COHORT_CUDA_ARCHITECTURES, ',')) {
    const int number = std::atoi(std::string(entry).c_str());
    if (number == 0) continue;
    if (!absl::EndsWith(entry, "-virtual")) software.add_binary_architectures(number);
    if (!absl::EndsWith(entry, "-real")) software.add_ptx_architectures(number);
  }
}

v1::GpuReading ReadCudaDevice(int index, int count, const v1::MachineReadings& driver) {
  v1::GpuReading gpu;
  cudaDeviceProp device;
  if (const cudaError_t error = cudaGetDeviceProperties(&device, index); error != cudaSuccess) {
    gpu.set_error(cudaGetErrorString(error));
    return gpu;
  }
  // CUDA and the driver number the cards differently.
  gpu.set_bus_id(
      absl::StrFormat("%04x:%02x:%02x.0", device.pciDomainID, device.pciBusID, device.pciDeviceID));
  const auto known = std::ranges::find(driver.gpus(), gpu.bus_id(), &v1::GpuReading::bus_id);
  if (known != driver.gpus().end()) gpu = *known;
  gpu.set_name(device.name);
  gpu.set_architecture(10 * device.major + device.minor);
  gpu.set_multiprocessors(device.multiProcessorCount);
  // A MIG slice has only a part of what the driver reports for the card.
  const auto total = static_cast<int64_t>(device.totalGlobalMem);
  if (gpu.memory_bytes() > total * 1.1) gpu.clear_free_memory_bytes();
  gpu.set_memory_bytes(total);
  for (int other = 0; other < count; ++other) {
    int reachable = 0;
    if (other != index && cudaDeviceCanAccessPeer(&reachable, index, other) == cudaSuccess &&
        reachable != 0) {
      gpu.add_peers(other);
    }
  }
  return gpu;
}

}  // namespace

void ReadBuild(v1::SoftwareReading& software) {
  ReadArchitectures(software);
  int version = 0;
  software.set_runtime_cuda(cudaRuntimeGetVersion(&version) == cudaSuccess ? version
                                                                           : CUDART_VERSION);
}

void ReadGpus(v1::MachineReadings& machine) {
  v1::MachineReadings driver;
  Nvml::Get().Read(driver);
  v1::SoftwareReading& software = *machine.mutable_software();
  software.MergeFrom(driver.software());
  ReadBuild(software);
  int version = 0;
  // With a forward-compatibility package this is newer than the kernel driver's own.
  if (cudaDriverGetVersion(&version) == cudaSuccess && version > 0) {
    software.set_driver_cuda(version);
  }

  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess) {
    for (int index = 0; index < count; ++index) {
      *machine.add_gpus() = ReadCudaDevice(index, count, driver);
    }
    return;
  }
  cudaGetLastError();  // Clears it, or LibTorch would report it later.
  const bool hidden = error == cudaErrorNoDevice && std::getenv("CUDA_VISIBLE_DEVICES") != nullptr;
  const bool absent =
      driver.gpus().empty() &&
      (software.driver_cuda() == 0 || error == cudaErrorNoDevice || error == cudaErrorStubLibrary);
  if (hidden || absent) return;
  software.set_cuda_error(cudaGetErrorString(error));
  *machine.mutable_gpus() = driver.gpus();
}

}  // namespace cohort
