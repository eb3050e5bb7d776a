#include <sys/statvfs.h>
#include <unistd.h>

#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include "runtime/base/files.h"
#include "runtime/base/host.h"
#include "runtime/machine/readings.h"

namespace cohort {
namespace {

std::optional<int64_t> FreeBytes(const fs::path& path) {
  struct statvfs disk;
  if (statvfs(path.c_str(), &disk) != 0) return {};
  return static_cast<int64_t>(disk.f_bavail * disk.f_frsize);
}

void ReadDisk(const fs::path& folder, v1::HostReading& host) {
  std::error_code error;
  fs::path existing = fs::absolute(folder, error);
  while (!fs::exists(existing, error) && existing.has_relative_path()) {
    existing = existing.parent_path();
  }
  const std::optional<int64_t> free = FreeBytes(existing);
  if (!free) return;
  v1::DiskReading& disk = *host.add_disks();
  disk.set_path(folder.string());
  disk.set_free_bytes(*free);
  disk.set_writable(IsFolder(existing) && access(existing.c_str(), W_OK | X_OK) == 0);
}

int CountPciGpus(const fs::path& root) {
  int count = 0;
  std::error_code error;
  for (const auto& device : fs::directory_iterator(root / "sys/bus/pci/devices", error)) {
    std::string kind, vendor;
    std::ifstream(device.path() / "class") >> kind;
    std::ifstream(device.path() / "vendor") >> vendor;
    if (kind.starts_with("0x03") && vendor == "0x10de") ++count;  // NVIDIA's display controllers.
  }
  return count;
}

}  // namespace

v1::HostReading ReadHost(const std::vector<fs::path>& folders, const fs::path& root) {
  v1::HostReading host;
  host.set_name(HostName());
  const HostLimits limits = ReadHostLimits(root);
  host.set_cores(limits.cores);
  host.set_cpu_quota(limits.cpu_quota);
  host.set_memory_bytes(limits.memory_bytes);
  host.set_available_memory_bytes(limits.available_memory_bytes);
  if (const auto free = FreeBytes(root / "dev/shm")) host.set_free_shared_memory_bytes(*free);
  for (const fs::path& folder : folders) ReadDisk(folder, host);
  host.set_pci_gpus(CountPciGpus(root));
  return host;
}

}  // namespace cohort
