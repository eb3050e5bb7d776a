#include "services/checks/rules.h"

#include <nvml.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "job/placement/cost_model.h"
#include "runtime/base/strings.h"
#include "runtime/base/version.h"

namespace cohort {
namespace {

using absl::StrCat;
using absl::StrFormat;
using Gpu = v1::GpuReading;
using Machine = v1::MachineReadings;

constexpr int64_t kGiB = int64_t{1} << 30;

Finding Ok(std::string detail) { return {Verdict::kOk, std::move(detail)}; }
Finding Skipped(std::string detail) { return {Verdict::kSkipped, std::move(detail)}; }
Finding Warn(std::string detail, std::string remedy) {
  return {Verdict::kWarn, std::move(detail), std::move(remedy)};
}
Finding Fail(std::string detail, std::string remedy) {
  return {Verdict::kFail, std::move(detail), std::move(remedy)};
}

std::string Rate(double bytes_per_second) { return StrFormat("%.1f GB/s", bytes_per_second / 1e9); }
std::string LinkName(int generation, int width) { return StrCat("Gen ", generation, " x", width); }

// In one direction, after line coding.
double LinkRate(int generation, int width) {
  return width * (generation <= 2 ? 0.25e9 * generation : std::ldexp(0.985e9, generation - 3));
}

// Keeps the most pressing verdict, and names the GPUs that got it.
Finding ForEachGpu(const Machine& machine, const std::function<Finding(const Gpu&)>& judge) {
  if (machine.gpus().empty()) return Skipped("no GPU");
  Finding result{Verdict::kOk};
  std::vector<Finding> findings;
  for (const Gpu& gpu : machine.gpus()) {
    findings.push_back(judge(gpu));
    if (findings.back().verdict > result.verdict) result = findings.back();
  }
  const Verdict least_shown = std::min(result.verdict, Verdict::kWarn);
  std::map<std::string, std::vector<int>> alike;
  for (int i = 0; i < findings.size(); ++i) {
    if (findings[i].verdict >= least_shown) alike[findings[i].detail].push_back(i);
  }
  std::vector<std::string> parts;
  for (int i = 0; i < findings.size(); ++i) {
    const std::vector<int>& gpus = alike[findings[i].detail];
    if (gpus.empty() || gpus[0] != i) continue;
    parts.push_back(StrCat("GPU ", absl::StrJoin(gpus, ","), ": ", findings[i].detail));
  }
  result.detail = absl::StrJoin(parts, "; ");
  return result;
}

Finding JudgeDriver(const Machine& machine) {
  const v1::SoftwareReading& software = machine.software();
  const int needed = std::max(software.runtime_cuda(), software.torch_cuda());
  if (machine.gpus().empty() && software.cuda_error().empty()) {
    if (machine.host().pci_gpus() == 0 || software.driver_cuda() > 0) return Skipped("no GPU");
    return Warn(StrCat("the PCI bus has ", machine.host().pci_gpus(),
                       " NVIDIA GPUs, but no driver answers (", software.nvml_error(), ")"),
                "Install NVIDIA's driver, or give the container its GPUs (docker run --gpus all).");
  }
  const std::string versions =
      StrCat("driver ", software.driver_version(), software.driver_version().empty() ? "" : " ",
             "runs CUDA up to ", CudaName(software.driver_cuda()),
             ", and Cohort and its LibTorch are built for CUDA ", CudaName(needed));
  // Within a major version, a newer runtime works on an older driver.
  if (software.driver_cuda() > 0 && software.driver_cuda() / 1000 < needed / 1000) {
    return Fail(StrCat("the driver is too old: ", versions),
                StrCat("Install a driver for CUDA ", needed / 1000,
                       needed / 1000 == 13 ? " (580 or newer)" : "",
                       ", or on a data-centre card NVIDIA's cuda-compat package."));
  }
  if (!software.cuda_error().empty()) {
    return Fail(StrCat("CUDA cannot start (", software.cuda_error(), "): ", versions),
                "Reboot if the driver was updated. With NVSwitch, start nvidia-fabricmanager. In a "
                "container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility.");
  }
  return Ok(versions);
}

Finding JudgeLibraries(const v1::SoftwareReading& software) {
  if (software.torch_version().empty()) return Skipped("LibTorch was not examined");
  const std::string versions =
      StrCat("LibTorch ", software.torch_version(), " for CUDA ", CudaName(software.torch_cuda()),
             ", CUDA runtime ", CudaName(software.runtime_cuda()), ", NCCL ",
             NcclName(software.nccl_loaded()));
  const char* const remedy =
      "Another copy is being loaded. Remove it from LD_LIBRARY_PATH and LD_PRELOAD, or install the "
      "wheels of requirements/runtime.txt.";
  if (software.torch_cuda() / 1000 != software.runtime_cuda() / 1000) {
    return Fail(StrCat("LibTorch does not match the CUDA runtime: ", versions), remedy);
  }
  if (software.nccl_loaded() / 100 < software.nccl_built() / 100) {
    return Fail(StrCat("NCCL is older than the ", NcclName(software.nccl_built()),
                       " that Cohort is built for: ", versions),
                remedy);
  }
  return Ok(versions);
}

Finding JudgeCode(const v1::SoftwareReading& software, const Gpu& gpu) {
  const int card = gpu.architecture();
  const std::string name = StrCat(gpu.name(), " (sm_", card, ")");
  if (card == 0 || software.binary_architectures_size() + software.ptx_architectures_size() == 0) {
    return Skipped("the architectures are not known");
  }
  if (card < kOldestArchitecture) {
    return Fail(StrCat(name, " has no bfloat16 tensor cores"),
                "Use an Ampere card or a newer one.");
  }
  if (std::ranges::any_of(software.binary_architectures(),
                          [&](int built) { return built / 10 == card / 10 && built <= card; })) {
    return Ok(name);
  }
  const std::string remedy = StrCat("Build with `make build CUDA_ARCHS=", card, "`.");
  if (std::ranges::any_of(software.ptx_architectures(), [&](int built) { return built <= card; })) {
    return Warn(StrCat(name, " runs kernels that the driver must first compile from PTX"), remedy);
  }
  return Fail(StrCat("this build has no code for ", name), remedy);
}

Finding JudgeHostBandwidth(const Gpu& gpu) {
  const double in = gpu.host_to_device_bytes_per_second();
  const double out = gpu.device_to_host_bytes_per_second();
  if (in == 0 || out == 0) return Skipped("not measured");
  const std::string rates = StrFormat("%.0f GB/s in and %.0f out", in / 1e9, out / 1e9);
  // A virtual machine may report any link, so Gen 3 x8 is expected at the least.
  const double expected =
      std::max(LinkRate(gpu.link().max_generation(), gpu.link().max_width()), LinkRate(3, 8));
  if (std::min(in, out) >= 0.35 * expected) return Ok(rates);
  return Warn(StrCat("copies reach only ", Rate(std::min(in, out)), " of an expected ",
                     Rate(0.8 * expected)),
              "See the pcie check. Else look for other traffic on the same PCIe switch, an IOMMU "
              "without pass-through (iommu=pt), or memory on the other CPU socket.");
}

Finding JudgePeers(const Machine& machine) {
  if (machine.gpus_size() < 2) return Skipped("fewer than two GPUs");
  if (!machine.software().cuda_error().empty()) return Skipped("CUDA did not start");
  int most_links = 0;
  for (const Gpu& gpu : machine.gpus()) most_links = std::max(most_links, gpu.active_nvlinks());
  return ForEachGpu(machine, [&](const Gpu& gpu) {
    if (gpu.has_active_nvlinks() && gpu.active_nvlinks() < most_links) {
      return Warn(StrCat(gpu.active_nvlinks(), " NVLinks are up where others have ", most_links),
                  "See `nvidia-smi nvlink --status`, and reseat the card or its bridge.");
    }
    // GeForce cards have no peer access by design.
    if (gpu.peers().empty() && !absl::StrContains(gpu.name(), "GeForce")) {
      return Warn("no peer access, so traffic between GPUs goes through host memory",
                  "See `nvidia-smi topo -p2p r`. Turn off PCIe ACS and the IOMMU in the BIOS.");
    }
    return Ok(StrCat("reaches ", gpu.peers_size(), " of ", machine.gpus_size() - 1,
                     " peers directly, with ", gpu.active_nvlinks(), " NVLinks"));
  });
}

Finding JudgeGpuMemory(const Gpu& gpu) {
  if (!gpu.has_free_memory_bytes()) return Skipped("free memory is not reported");
  const std::string detail =
      StrCat(HumanBytes(gpu.free_memory_bytes()), " of ", HumanBytes(gpu.memory_bytes()), " free");
  const int64_t used = gpu.memory_bytes() - gpu.free_memory_bytes();
  if (used <= std::max(2 * kGiB, gpu.memory_bytes() / 10)) return Ok(detail);
  return Warn(StrCat("only ", detail),
              "`nvidia-smi` lists who holds the rest. End them, or choose other GPUs with "
              "CUDA_VISIBLE_DEVICES.");
}

Finding JudgeMatmul(const Machine& machine, const Gpu& gpu) {
  if (!gpu.error().empty()) {
    return Fail(gpu.error(), "See `nvidia-smi`, and look for Xid errors in `dmesg`.");
  }
  if (gpu.matmul_flops() == 0) return Skipped("not measured");
  double best = 0;
  for (const Gpu& other : machine.gpus()) {
    if (other.name() == gpu.name()) best = std::max(best, other.matmul_flops());
  }
  const std::string rate = StrFormat("%.0f TFLOP/s", gpu.matmul_flops() / 1e12);
  const char* const remedy =
      "Every step waits for the slowest rank. See the throttling and gpu_memory checks, or leave "
      "this GPU out.";
  if (gpu.matmul_flops() < 0.85 * best) {
    return Warn(StrFormat("%s where the same model of card reaches %.0f", rate, best / 1e12),
                remedy);
  }
  const double nominal =
      gpu.max_clock_mhz() * gpu.multiprocessors() > 0 ? NominalCard(gpu).flops : 0;
  if (gpu.matmul_flops() < 0.4 * nominal) {
    return Warn(StrFormat("%s where its specification suggests %.0f", rate, nominal / 1e12),
                remedy);
  }
  return Ok(rate);
}

Finding JudgeCollective(const Machine& machine, double seconds, double bytes_per_second) {
  const v1::CollectiveReading& reading = machine.collectives();
  const bool nccl = reading.backend() == "nccl", across = reading.nodes() > 1;
  if (!reading.error().empty() && seconds == 0) {
    return Fail(reading.error(),
                "Check that all ranks start and can reach each other on any port. Name the network "
                "with NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. If NCCL_P2P_DISABLE=1 helps, turn "
                "off PCIe ACS. NCCL_DEBUG=INFO says more.");
  }
  if (seconds == 0) return Skipped("there is one rank only");
  const std::string detail =
      StrFormat("%s over %s between %d ranks on %d %s: %s in %.1f ms", Rate(bytes_per_second),
                reading.backend(), reading.ranks(), reading.nodes(), across ? "nodes" : "node",
                HumanBytes(reading.bytes()), seconds * 1e3);
  // Cards that are bridged in pairs have fewer links, and the pairs still meet over PCIe.
  const bool switched = !machine.gpus().empty() && machine.gpus(0).active_nvlinks() >= 18;
  const double least = across ? (nccl ? 1e9 : 0.02e9) : !nccl ? 0 : switched ? 30e9 : 2e9;
  if (bytes_per_second >= least) return Ok(detail);
  return Warn(StrCat("only ", detail),
              across ? "Name the fast network with NCCL_SOCKET_IFNAME or NCCL_IB_HCA, and give "
                       "containers its devices."
                     : "See the pcie and peer_access checks, and unset NCCL_P2P_DISABLE and "
                       "NCCL_SHM_DISABLE.");
}

Finding JudgeKernels(const Machine& machine) {
  if (machine.kernels().empty()) return Skipped(machine.gpus().empty() ? "no GPU" : "not run");
  std::vector<std::string> wrong;
  bool only_libraries = true;
  for (const v1::KernelReading& kernel : machine.kernels()) {
    if (kernel.error().empty() && kernel.difference() <= kernel.tolerance()) continue;
    only_libraries &= !kernel.library().empty();
    const std::string name =
        kernel.library().empty() ? kernel.name() : StrCat(kernel.name(), " by ", kernel.library());
    wrong.push_back(!kernel.error().empty()
                        ? StrCat(name, ": ", kernel.error())
                        : StrFormat("%s differs from its twin by %.3g (at most %.3g is allowed)",
                                    name, kernel.difference(), kernel.tolerance()));
  }
  if (wrong.empty()) return Ok(StrCat("all ", machine.kernels_size(), " match their twins"));
  if (only_libraries)
    return Warn(absl::StrJoin(wrong, "; "), "A job takes the next kernel, which may be slower.");
  return Fail(absl::StrJoin(wrong, "; "),
              "Do not train with this build on this card. Report it with the output of `cohort "
              "doctor --json`.");
}

Finding JudgeSharedMemory(const Machine& machine) {
  if (!machine.host().has_free_shared_memory_bytes()) return Skipped("there is no /dev/shm");
  const int64_t free = machine.host().free_shared_memory_bytes();
  const std::string detail = StrCat(HumanBytes(free), " free in /dev/shm");
  // Only NCCL uses it, between the GPUs of one machine.
  if (machine.gpus_size() < 2 || free >= kGiB / 2) return Ok(detail);
  return Warn(StrCat("only ", detail, ", where NCCL keeps its buffers"),
              "Give the container 2 GiB or more: --shm-size=2g, or an emptyDir of medium Memory.");
}

Finding JudgeCpu(const Machine& machine) {
  const v1::HostReading& host = machine.host();
  if (host.cores() == 0) return Skipped("not read");
  const bool limited = host.cpu_quota() > 0 && host.cpu_quota() < host.cores();
  const double usable = limited ? host.cpu_quota() : host.cores();
  const std::string detail =
      limited ? StrFormat("a quota of %.3g of the %d cores", usable, host.cores())
              : StrCat(host.cores(), host.cores() == 1 ? " core" : " cores");
  // One core launches a GPU's kernels, and another scores, reads images and serves.
  const int wanted = std::max(1, 2 * machine.gpus_size());
  if (usable >= wanted) return Ok(detail);
  return Warn(StrCat(detail, " for ", machine.gpus_size(), " GPUs"),
              StrCat("Allow at least ", wanted,
                     ": raise the container's CPU limit, or Slurm's --cpus-per-task."));
}

Finding JudgeHostMemory(const Machine& machine) {
  const v1::HostReading& host = machine.host();
  if (host.memory_bytes() == 0) return Skipped("not read");
  const std::string detail = StrCat(HumanBytes(host.available_memory_bytes()), " of ",
                                    HumanBytes(host.memory_bytes()), " available");
  const int64_t wanted = std::max(1, 3 * machine.gpus_size()) * kGiB;
  if (host.available_memory_bytes() >= wanted) return Ok(detail);
  return Warn(StrCat("only ", detail), StrCat("Free or allow at least ", HumanBytes(wanted), "."));
}

Finding JudgeDisks(const v1::HostReading& host) {
  if (host.disks().empty()) return Skipped("no folder was examined");
  Finding result{Verdict::kOk};
  std::vector<std::string> parts;
  for (const v1::DiskReading& disk : host.disks()) {
    parts.push_back(disk.writable()
                        ? StrCat(HumanBytes(disk.free_bytes()), " free in ", disk.path())
                        : StrCat(disk.path(), " is not writable"));
    if (!disk.writable() || disk.free_bytes() < 2 * kGiB) result.verdict = Verdict::kWarn;
  }
  result.detail = absl::StrJoin(parts, "; ");
  if (result.verdict == Verdict::kWarn) {
    result.remedy = "Checkpoints and models need room. Free some, or move output_dir or HF_HOME.";
  }
  return result;
}

}  // namespace

absl::string_view VerdictName(Verdict verdict) {
  constexpr absl::string_view kNames[] = {"ok", "skipped", "warn", "fail"};
  return kNames[static_cast<int>(verdict)];
}

double BusBandwidth(const v1::CollectiveReading& reading) {
  if (reading.all_reduce_seconds() == 0 || reading.ranks() == 0) return 0;
  const double ranks = reading.ranks();
  return reading.bytes() / reading.all_reduce_seconds() * 2 * (ranks - 1) / ranks;
}

Finding JudgeLink(const Gpu& gpu) {
  const v1::LinkReading& link = gpu.link();
  if (link.generation() == 0 || link.max_generation() == 0) {
    return Skipped("the driver does not report the link");
  }
  const double measured = gpu.host_to_device_bytes_per_second();
  if (measured > 1.5 * LinkRate(link.max_generation(), link.max_width())) {
    return Ok("the card reaches the host by a faster way than PCIe");
  }
  const char* const bios = "In the BIOS, set the slot's PCIe link speed to Auto or the highest.";
  const char* const seat =
      "Reseat the card, check its riser, and check the slot's link speed and bifurcation in the "
      "BIOS.";
  // The slot's own limit shows even while the link idles. One generation less is an older host.
  const int lost = link.card_generation() - link.max_generation();
  if (lost >= 2 || (lost == 1 && link.max_generation() <= 2)) {
    return {link.max_generation() <= 2 ? Verdict::kFail : Verdict::kWarn,
            StrCat("the slot limits the link to PCIe Gen ", link.max_generation(),
                   ", but the card can do Gen ", link.card_generation()),
            bios};
  }
  const std::string now = LinkName(link.generation(), link.width());
  const std::string most = LinkName(link.max_generation(), link.max_width());
  if (!link.under_load()) return Skipped(StrCat("the link is idle; it may reach ", most));
  if (link.generation() < link.max_generation() || link.width() < link.max_width()) {
    const bool severe = LinkRate(link.generation(), link.width()) <= LinkRate(2, 16) * 0.99 ||
                        link.generation() <= 2;
    return {severe ? Verdict::kFail : Verdict::kWarn,
            StrCat("the link runs at PCIe ", now, " under load, but could do ", most), seat};
  }
  if (measured > 0 && link.width() <= 4) {
    return Warn(StrCat("the link is only ", now), "Move the card to a slot with 16 lanes.");
  }
  return Ok(StrCat(now, " under load"));
}

Finding JudgeThrottling(const Gpu& gpu) {
  if (!gpu.has_clock_events()) return Skipped("the driver does not report it");
  const uint64_t events = gpu.clock_events();
  if (events &
      (nvmlClocksEventReasonSwThermalSlowdown | nvmlClocksThrottleReasonHwThermalSlowdown)) {
    return Warn("slowed by heat", "Check the fans and the air flow.");
  }
  if (events &
      (nvmlClocksThrottleReasonHwSlowdown | nvmlClocksThrottleReasonHwPowerBrakeSlowdown)) {
    return Warn("slowed by the hardware's power brake", "Check the power supply and its cables.");
  }
  // Reaching the default power limit is what a busy card does.
  if (gpu.power_limit_watts() > 0 &&
      gpu.power_limit_watts() < 0.8 * gpu.default_power_limit_watts()) {
    return Warn(StrFormat("limited to %.0f W of its default %.0f W", gpu.power_limit_watts(),
                          gpu.default_power_limit_watts()),
                "Raise it with `nvidia-smi --power-limit`.");
  }
  if (gpu.matmul_flops() == 0 && !gpu.link().under_load()) return Skipped("the card is idle");
  return Ok("not throttled under load");
}

std::vector<Check> Judge(const Machine& machine) {
  const v1::CollectiveReading& collectives = machine.collectives();
  const double broadcast = collectives.broadcast_seconds();
  const auto is_usable = [](const Gpu& gpu) { return gpu.architecture() >= kOldestArchitecture; };
  const auto code = [&](const Gpu& gpu) {
    if (gpu.architecture() > 0 && !is_usable(gpu) &&
        std::ranges::any_of(machine.gpus(), is_usable)) {
      return Ok(StrCat(gpu.name(), " is too old, and is left out"));
    }
    return JudgeCode(machine.software(), gpu);
  };
  const auto matmul = [&](const Gpu& gpu) { return JudgeMatmul(machine, gpu); };
  return {
      {JudgeDriver(machine), "driver"},
      {JudgeLibraries(machine.software()), "libraries"},
      {ForEachGpu(machine, code), "gpu_code"},
      {ForEachGpu(machine, JudgeLink), "pcie"},
      {ForEachGpu(machine, JudgeHostBandwidth), "host_bandwidth"},
      {JudgePeers(machine), "peer_access"},
      {ForEachGpu(machine, JudgeThrottling), "throttling"},
      {ForEachGpu(machine, JudgeGpuMemory), "gpu_memory"},
      {ForEachGpu(machine, matmul), "matmul"},
      {JudgeCollective(machine, collectives.all_reduce_seconds(), BusBandwidth(collectives)),
       "all_reduce"},
      {JudgeCollective(machine, broadcast, broadcast > 0 ? collectives.bytes() / broadcast : 0),
       "broadcast"},
      {JudgeKernels(machine), "kernels"},
      {JudgeSharedMemory(machine), "shared_memory"},
      {JudgeCpu(machine), "cpu"},
      {JudgeHostMemory(machine), "host_memory"},
      {JudgeDisks(machine.host()), "disk"},
  };
}

}  // namespace cohort
