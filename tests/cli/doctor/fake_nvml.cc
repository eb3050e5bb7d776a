// An old driver with one card, whose slot the BIOS has set to PCIe Gen 1. It lacks the newer
// functions, as old drivers do.

#include <nvml.h>

#include <cstdio>
#include <cstring>

namespace {

template <typename T, typename Value>
nvmlReturn_t Give(T* out, Value value) {
  *out = value;
  return NVML_SUCCESS;
}

nvmlReturn_t GiveText(char* out, unsigned size, const char* text) {
  std::snprintf(out, size, "%s", text);
  return NVML_SUCCESS;
}

}  // namespace

nvmlReturn_t nvmlInit_v2() { return NVML_SUCCESS; }
nvmlReturn_t nvmlSystemGetDriverVersion(char* out, unsigned size) {
  return GiveText(out, size, "550.54.15");
}
nvmlReturn_t nvmlSystemGetCudaDriverVersion(int* out) { return Give(out, 12040); }
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* out) { return Give(out, 2); }
nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t*) {
  return index == 1 ? NVML_SUCCESS : NVML_ERROR_NO_PERMISSION;
}
nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char* id, nvmlDevice_t*) {
  return std::strcmp(id, "0000:3b:00.0") == 0 ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}
nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t, nvmlPciInfo_t* out) {
  return Give(out, nvmlPciInfo_t{.bus = 0x3b});
}
nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t, char* out, unsigned size) {
  return GiveText(out, size, "NVIDIA H100 PCIe");
}
nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t, int* major, int* minor) {
  *minor = 0;
  return Give(major, 9);
}
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t, nvmlMemory_t* out) {
  return Give(out, nvmlMemory_t{.total = 80ULL << 30, .free = 79ULL << 30});
}
nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t, unsigned link, nvmlEnableState_t* out) {
  if (link >= 12) return NVML_ERROR_INVALID_ARGUMENT;
  return Give(out, link < 4 ? NVML_FEATURE_ENABLED : NVML_FEATURE_DISABLED);
}
nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t, nvmlUtilization_t* out) {
  return Give(out, nvmlUtilization_t{.gpu = 90});
}
nvmlReturn_t nvmlDeviceGetPerformanceState(nvmlDevice_t, nvmlPstates_t* out) {
  return Give(out, NVML_PSTATE_0);
}
nvmlReturn_t nvmlDeviceGetCurrPcieLinkGeneration(nvmlDevice_t, unsigned* out) {
  return Give(out, 1);
}
nvmlReturn_t nvmlDeviceGetMaxPcieLinkGeneration(nvmlDevice_t, unsigned* out) {
  return Give(out, 1);
}
nvmlReturn_t nvmlDeviceGetGpuMaxPcieLinkGeneration(nvmlDevice_t, unsigned* out) {
  return Give(out, 5);
}
nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t, unsigned* out) { return Give(out, 8); }
nvmlReturn_t nvmlDeviceGetMaxPcieLinkWidth(nvmlDevice_t, unsigned* out) { return Give(out, 16); }
