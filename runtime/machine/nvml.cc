#include <dlfcn.h>
#include <nvml.h>

#include "absl/strings/str_format.h"
#include "runtime/machine/readings.h"

namespace cohort {
namespace {

// An older driver lacks some functions, which then count as readings that failed.
template <typename Function, typename... Arguments>
nvmlReturn_t Call(void* library, const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<Function*>(dlsym(library, name));
  return function == nullptr ? NVML_ERROR_FUNCTION_NOT_FOUND : function(arguments...);
}

#define NVML_CALL(function, ...) \
  Call<decltype(function)>(library_, #function __VA_OPT__(, ) __VA_ARGS__)
#define NVML_OK(...) (NVML_CALL(__VA_ARGS__) == NVML_SUCCESS)
// The result of a function whose last argument receives a number, or 0.
#define NVML_NUMBER(...)                               \
  [&] {                                                \
    unsigned number = 0;                               \
    return NVML_OK(__VA_ARGS__, &number) ? number : 0; \
  }()

constexpr unsigned kBusyPercent = 50;

}  // namespace

Nvml::Nvml(const std::string& library) : library_(dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (library_ == nullptr) {
    error_ = library + " is not installed";
  } else if (const nvmlReturn_t result = NVML_CALL(nvmlInit_v2); result != NVML_SUCCESS) {
    const auto text =
        reinterpret_cast<decltype(&nvmlErrorString)>(dlsym(library_, "nvmlErrorString"));
    error_ = text != nullptr ? text(result) : absl::StrFormat("error %d", result);
  }
}

const Nvml& Nvml::Get() {
  static const Nvml* const nvml = new Nvml("libnvidia-ml.so.1");
  return *nvml;
}

void Nvml::Read(v1::MachineReadings& machine) const {
  v1::SoftwareReading& software = *machine.mutable_software();
  software.set_nvml_error(error_);
  if (!error_.empty()) return;
  char text[NVML_DEVICE_NAME_V2_BUFFER_SIZE];
  constexpr unsigned kSize = sizeof(text);
  if (NVML_OK(nvmlSystemGetDriverVersion, text, kSize)) software.set_driver_version(text);
  if (int version; NVML_OK(nvmlSystemGetCudaDriverVersion, &version)) {
    software.set_driver_cuda(version);
  }

  const unsigned count = NVML_NUMBER(nvmlDeviceGetCount_v2);
  for (unsigned index = 0; index < count; ++index) {
    nvmlDevice_t device;
    nvmlPciInfo_t pci;
    // A container's other GPUs are counted but refuse to open.
    if (!NVML_OK(nvmlDeviceGetHandleByIndex_v2, index, &device)) continue;
    if (!NVML_OK(nvmlDeviceGetPciInfo_v3, device, &pci)) continue;
    v1::GpuReading& gpu = *machine.add_gpus();
    gpu.set_bus_id(absl::StrFormat("%04x:%02x:%02x.0", pci.domain, pci.bus, pci.device));
    if (NVML_OK(nvmlDeviceGetName, device, text, kSize)) gpu.set_name(text);
    if (NVML_OK(nvmlDeviceGetUUID, device, text, kSize)) gpu.set_uuid(text);
    if (int major, minor; NVML_OK(nvmlDeviceGetCudaComputeCapability, device, &major, &minor)) {
      gpu.set_architecture(10 * major + minor);
    }
    gpu.set_max_clock_mhz(NVML_NUMBER(nvmlDeviceGetMaxClockInfo, device, NVML_CLOCK_SM));
    gpu.set_max_memory_clock_mhz(NVML_NUMBER(nvmlDeviceGetMaxClockInfo, device, NVML_CLOCK_MEM));
    gpu.set_memory_bus_bits(NVML_NUMBER(nvmlDeviceGetMemoryBusWidth, device));
    gpu.set_power_limit_watts(NVML_NUMBER(nvmlDeviceGetEnforcedPowerLimit, device) / 1000.0);
    gpu.set_default_power_limit_watts(
        NVML_NUMBER(nvmlDeviceGetPowerManagementDefaultLimit, device) / 1000.0);
    for (unsigned link = 0; link < NVML_NVLINK_MAX_LINKS; ++link) {
      if (nvmlEnableState_t state; NVML_OK(nvmlDeviceGetNvLinkState, device, link, &state)) {
        gpu.set_active_nvlinks(gpu.active_nvlinks() + (state == NVML_FEATURE_ENABLED));
      }
    }
    Refresh(gpu);
  }
}

void Nvml::Refresh(v1::GpuReading& gpu) const {
  nvmlDevice_t device;
  if (!error_.empty() ||
      !NVML_OK(nvmlDeviceGetHandleByPciBusId_v2, gpu.bus_id().c_str(), &device)) {
    return;
  }
  if (nvmlMemory_t memory; NVML_OK(nvmlDeviceGetMemoryInfo, device, &memory)) {
    gpu.set_memory_bytes(memory.total);
    gpu.set_free_memory_bytes(memory.free);
  }
  if (unsigned long long events; NVML_OK(nvmlDeviceGetCurrentClocksEventReasons, device, &events)) {
    gpu.set_clock_events(events);
  }
  v1::LinkReading& link = *gpu.mutable_link();
  link.set_generation(NVML_NUMBER(nvmlDeviceGetCurrPcieLinkGeneration, device));
  link.set_width(NVML_NUMBER(nvmlDeviceGetCurrPcieLinkWidth, device));
  link.set_max_generation(NVML_NUMBER(nvmlDeviceGetMaxPcieLinkGeneration, device));
  link.set_max_width(NVML_NUMBER(nvmlDeviceGetMaxPcieLinkWidth, device));
  link.set_card_generation(NVML_NUMBER(nvmlDeviceGetGpuMaxPcieLinkGeneration, device));
  link.set_under_load(false);
  if (nvmlUtilization_t use; NVML_OK(nvmlDeviceGetUtilizationRates, device, &use)) {
    gpu.set_utilization(use.gpu / 100.0);
    // The link follows the performance state, and runs at full speed in the top three.
    nvmlPstates_t state;
    link.set_under_load(use.gpu >= kBusyPercent &&
                        NVML_OK(nvmlDeviceGetPerformanceState, device, &state) &&
                        state <= NVML_PSTATE_2);
  }
}

}  // namespace cohort
