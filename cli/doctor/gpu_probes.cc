#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/randn.h>

#include <functional>
#include <set>
#include <thread>

#include "absl/time/clock.h"
#include "cli/doctor/probes.h"
#include "kernels/self_check.h"
#include "runtime/base/status.h"
#include "runtime/device/device.h"
#include "runtime/machine/readings.h"
#include "services/checks/rules.h"

namespace cohort {
namespace {

constexpr int64_t kMatrixSize = 8192;
constexpr int64_t kDeviceCopyBytes = int64_t{1} << 29;
constexpr int64_t kHostCopyBytes = int64_t{1} << 27;
constexpr int64_t kLeastFreeBytes = int64_t{2} << 30;

struct Load {
  double calls_per_second = 0;
  v1::GpuReading reading;  // Taken while the work ran.
};

// Keeps the GPU busy with `work`. The first half is not timed: in it a link wakes up, and a card's
// clock comes down to what its power allows.
Load Sustain(c10::Device device, const v1::GpuReading& gpu, absl::Duration duration,
             const std::function<void()>& work) {
  constexpr int kBatch = 8;
  const auto launch = [&] {
    for (int i = 0; i < kBatch; ++i) work();
  };
  const auto rate = [&] {
    const absl::Time start = absl::Now();
    int calls = 0;
    for (; absl::Now() - start < duration / 2; calls += kBatch) {
      launch();
      Synchronize(device);
    }
    return calls / absl::ToDoubleSeconds(absl::Now() - start);
  };
  work();  // The first call loads libraries.
  Synchronize(device);
  rate();
  Load load{.calls_per_second = rate(), .reading = gpu};
  launch();
  Nvml::Get().Refresh(load.reading);
  Synchronize(device);
  return load;
}

void MeasureCard(c10::Device device, v1::GpuReading& gpu) {
  const at::TensorOptions options = at::TensorOptions(device).dtype(at::kBFloat16);
  {
    // Zeros would draw less power, and so run faster than real work.
    const at::Tensor factors = at::randn({2, kMatrixSize, kMatrixSize}, options);
    at::Tensor product = at::empty({kMatrixSize, kMatrixSize}, options);
    const Load load = Sustain(device, gpu, absl::Seconds(3),
                              [&] { at::mm_out(product, factors[0], factors[1].t()); });
    gpu.set_matmul_flops(load.calls_per_second * 2 * kMatrixSize * kMatrixSize * kMatrixSize);
    if (load.reading.has_clock_events()) gpu.set_clock_events(load.reading.clock_events());
  }
  ReleaseCachedMemory(device);
  const at::Tensor halves = at::randn({2, kDeviceCopyBytes / 2}, options);
  const Load load =
      Sustain(device, gpu, absl::Milliseconds(300), [&] { halves[0].copy_(halves[1]); });
  gpu.set_copy_bytes_per_second(load.calls_per_second * 2 * kDeviceCopyBytes);
}

void MeasureLink(c10::Device device, v1::GpuReading& gpu) {
  const at::TensorOptions bytes(at::kByte);
  const at::Tensor host = at::empty({kHostCopyBytes}, bytes.pinned_memory(true));
  const at::Tensor card = at::empty({kHostCopyBytes}, bytes.device(device));
  const auto copy = [&](const at::Tensor& to, const at::Tensor& from) {
    return Sustain(device, gpu, absl::Milliseconds(200),
                   [&] { to.copy_(from, /*non_blocking=*/true); });
  };
  gpu.set_device_to_host_bytes_per_second(copy(host, card).calls_per_second * kHostCopyBytes);
  const Load load = copy(card, host);
  gpu.set_host_to_device_bytes_per_second(load.calls_per_second * kHostCopyBytes);
  *gpu.mutable_link() = load.reading.link();
  // The driver's utilization counts kernels, not copies.
  gpu.mutable_link()->set_under_load(true);
}

void Measure(void (*measure)(c10::Device, v1::GpuReading&), int index, v1::GpuReading& gpu) {
  if (!gpu.error().empty()) return;
  const absl::Status status = Catching([&] {
    const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
    UseDevice(device);
    measure(device, gpu);
    return absl::OkStatus();
  });
  gpu.set_error(std::string(status.message()));
}

void CheckKernelsOn(int index, v1::MachineReadings& machine) {
  const absl::StatusOr<c10::Device> device = ChooseDevice(absl::StrCat("cuda:", index));
  if (!device.ok()) return;
  for (const kernels::KernelCheck& check : kernels::CheckKernels(*device)) {
    v1::KernelReading& kernel = *machine.add_kernels();
    kernel.set_name(absl::StrCat(check.name, " on GPU ", index));
    kernel.set_difference(check.difference);
    kernel.set_tolerance(check.tolerance);
    kernel.set_error(check.error);
    if (check.provider != kernels::Provider::kOwn) kernel.set_library(NameOf(check.provider));
  }
}

}  // namespace

std::vector<int> MeasurableGpus(const v1::MachineReadings& machine) {
  std::vector<int> indexes;
  if (!machine.software().cuda_error().empty()) return indexes;
  for (int i = 0; i < machine.gpus_size(); ++i) {
    const v1::GpuReading& gpu = machine.gpus(i);
    const bool full = gpu.has_free_memory_bytes() && gpu.free_memory_bytes() < kLeastFreeBytes;
    if (gpu.architecture() >= kOldestArchitecture && !full) indexes.push_back(i);
  }
  return indexes;
}

void MeasureGpus(v1::MachineReadings& machine) {
  const std::vector<int> indexes = MeasurableGpus(machine);
  for (const int i : indexes) {
    const absl::Status started = ChooseDevice(absl::StrCat("cuda:", i)).status();
    machine.mutable_gpus(i)->set_error(std::string(started.message()));
  }
  {
    // Together, as in training, so that a weak power supply or poor cooling shows.
    std::vector<std::jthread> threads;
    for (const int i : indexes) {
      threads.emplace_back(Measure, MeasureCard, i, std::ref(*machine.mutable_gpus(i)));
    }
  }
  // In turn, since cards may share a PCIe switch.
  for (const int i : indexes) Measure(MeasureLink, i, *machine.mutable_gpus(i));
  // Last, because a kernel that faults spoils its context.
  std::set<std::string> models;
  for (const int i : indexes) {
    const v1::GpuReading& gpu = machine.gpus(i);
    if (gpu.error().empty() && models.insert(gpu.name()).second) CheckKernelsOn(i, machine);
  }
}

}  // namespace cohort
