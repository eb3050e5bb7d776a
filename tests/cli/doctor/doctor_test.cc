#include <google/protobuf/text_format.h>

#include <map>

#include "runtime/machine/readings.h"
#include "services/checks/quick_checks.h"
#include "services/checks/rules.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;

template <typename Message>
Message Changed(Message message, const std::string& changes) {
  EXPECT_TRUE(google::protobuf::TextFormat::MergeFromString(changes, &message)) << changes;
  return message;
}

// Two healthy H100s, with changes to the whole and to the second GPU.
v1::MachineReadings Machine(const std::string& changes = "", const std::string& second_gpu = "") {
  const auto gpu = Changed(v1::GpuReading(), R"(
      name: "NVIDIA H100 80GB HBM3" architecture: 90 multiprocessors: 132 max_clock_mhz: 1980
      max_memory_clock_mhz: 2619 memory_bus_bits: 5120 memory_bytes: 85000000000
      free_memory_bytes: 84400000000 active_nvlinks: 18 peers: 0 clock_events: 4
      power_limit_watts: 700 default_power_limit_watts: 700 matmul_flops: 672e12
      host_to_device_bytes_per_second: 52e9 device_to_host_bytes_per_second: 50e9
      link { generation: 5 width: 16 under_load: true max_generation: 5 max_width: 16
             card_generation: 5 })");
  auto machine = Changed(v1::MachineReadings(), R"(
      software { driver_version: "580.65.06" driver_cuda: 13000 runtime_cuda: 13000
                 torch_version: "2.11.0" torch_cuda: 13000 nccl_built: 22809 nccl_loaded: 22809
                 binary_architectures: 90 ptx_architectures: 90 }
      host { cores: 32 memory_bytes: 270000000000 available_memory_bytes: 250000000000
             free_shared_memory_bytes: 8000000000 pci_gpus: 2
             disks { path: "." free_bytes: 900000000000 writable: true } }
      collectives { backend: "nccl" ranks: 2 nodes: 1 bytes: 134217728 all_reduce_seconds: 0.0006
                    broadcast_seconds: 0.0005 }
      kernels { name: "rms_norm" difference: 0.004 tolerance: 0.01 })");
  *machine.add_gpus() = gpu;
  *machine.add_gpus() = Changed(gpu, second_gpu);
  return Changed(machine, changes);
}

std::map<std::string, Check> Alarms(const v1::MachineReadings& machine) {
  std::map<std::string, Check> alarms;
  for (const Check& check : Judge(machine)) {
    if (check.verdict >= Verdict::kWarn) alarms[check.name] = check;
  }
  return alarms;
}

TEST(Rules, AHealthyMachinePassesEveryCheck) {
  for (const Check& check : Judge(Machine())) {
    EXPECT_EQ(VerdictName(check.verdict), "ok") << check.name << ": " << check.detail;
  }
}

TEST(Rules, WhatWasNotReadIsSkipped) {
  for (const Check& check : Judge({}))
    EXPECT_EQ(VerdictName(check.verdict), "skipped") << check.name;
  v1::MachineReadings bare;
  bare.add_gpus();
  for (const Check& check : Judge(bare)) {
    if (check.name != "driver") {
      EXPECT_EQ(VerdictName(check.verdict), "skipped") << check.name;
    }
  }
}

TEST(Rules, OrdinaryVariationsRaiseNoAlarm) {
  for (const char* gpu : {
           "link { generation: 1 width: 8 under_load: false }",  // Idle.
           "link { generation: 4 max_generation: 4 } host_to_device_bytes_per_second: 24e9",
           // Grace Hopper reports a token link, and copies over another.
           "link { generation: 4 max_generation: 4 width: 1 max_width: 1 }",
           "matmul_flops: 630e12",
           "name: 'NVIDIA H100 PCIe' matmul_flops: 450e12",
       }) {
    EXPECT_THAT(Alarms(Machine("", gpu)), IsEmpty()) << gpu;
  }
  EXPECT_THAT(Alarms(Machine("software { driver_cuda: 14000 nccl_loaded: 22901 }")), IsEmpty());
  EXPECT_THAT(Alarms(Machine("software { runtime_cuda: 13010 }")), IsEmpty());
  EXPECT_EQ(JudgeLink(Machine("", "link { generation: 1 under_load: false }").gpus(1)).verdict,
            Verdict::kSkipped);
}

TEST(Rules, EachFaultRaisesItsOwnAlarmWithARemedy) {
  constexpr Verdict kWarn = Verdict::kWarn, kFail = Verdict::kFail;
  const struct {
    const char *machine, *gpu, *check;
    Verdict verdict;
    const char* text;
  } faults[] = {
      {"software { driver_version: '550.54' driver_cuda: 12040 }", "", "driver", kFail,
       "550.54 runs CUDA up to 12.4, and Cohort and its LibTorch are built for CUDA 13.0"},
      {"software { cuda_error: 'system not yet initialized' }", "", "driver", kFail, "not yet"},
      {"software { torch_cuda: 12080 }", "", "libraries", kFail, "for CUDA 12.8"},
      {"software { nccl_loaded: 22105 }", "", "libraries", kFail, "NCCL 2.21.5"},
      {"", "architecture: 80", "gpu_code", kFail, "CUDA_ARCHS=80"},
      {"", "architecture: 120", "gpu_code", kWarn, "PTX"},
      {"",
       "link { generation: 1 max_generation: 1 under_load: false } "
       "host_to_device_bytes_per_second: 0",
       "pcie", kFail,
       "GPU 1: the slot limits the link to PCIe Gen 1, but the card can do Gen 5. In the BIOS"},
      {"", "link { generation: 1 }", "pcie", kFail, "Gen 1 x16 under load"},
      {"", "link { width: 8 }", "pcie", kWarn, "Gen 5 x8 under load"},
      {"", "device_to_host_bytes_per_second: 6e9", "host_bandwidth", kWarn, "6.0 GB/s"},
      {"", "active_nvlinks: 12", "peer_access", kWarn, "12 NVLinks"},
      {"", "clock_events: 0x48", "throttling", kWarn, "heat"},
      {"", "clock_events: 0x88", "throttling", kWarn, "power brake"},
      {"", "power_limit_watts: 300", "throttling", kWarn, "300 W"},
      {"", "free_memory_bytes: 9000000000", "gpu_memory", kWarn, "8.4 GiB"},
      {"", "matmul_flops: 400e12", "matmul", kWarn, "GPU 1: 400 TFLOP/s"},
      {"", "name: 'alone' matmul_flops: 100e12", "matmul", kWarn, "specification"},
      {"", "error: 'uncorrectable ECC error'", "matmul", kFail, "ECC"},
      {"collectives { all_reduce_seconds: 0.05 }", "", "all_reduce", kWarn, "2.7 GB/s"},
      {"collectives { nodes: 2 broadcast_seconds: 1.2 }", "", "broadcast", kWarn, "IFNAME"},
      {"collectives { broadcast_seconds: 0 error: 'no answer' }", "", "broadcast", kFail,
       "no answer"},
      {"kernels { name: 'sample' difference: nan tolerance: 1 }", "", "kernels", kFail, "sample"},
      {"host { free_shared_memory_bytes: 67108864 }", "", "shared_memory", kWarn, "shm-size"},
      {"host { cpu_quota: 1.5 }", "", "cpu", kWarn, "1.5 of the 32"},
      {"host { available_memory_bytes: 2000000000 }", "", "host_memory", kWarn, "1.9 GiB"},
      {"host { disks { path: 'runs' free_bytes: 9 writable: true } }", "", "disk", kWarn, "runs"},
  };
  for (const auto& fault : faults) {
    SCOPED_TRACE(absl::StrCat(fault.machine, fault.gpu));
    std::map<std::string, Check> alarms = Alarms(Machine(fault.machine, fault.gpu));
    EXPECT_EQ(alarms.size(), 1);
    const Check& check = alarms[fault.check];
    EXPECT_EQ(check.verdict, fault.verdict);
    EXPECT_THAT(check.detail + ". " + check.remedy, HasSubstr(fault.text));
    EXPECT_NE(check.remedy, "");
  }
}

TEST(Rules, AnOldCardIsAFaultOnlyWithoutANewerOne) {
  v1::MachineReadings machine = Machine("", "architecture: 75");
  EXPECT_THAT(Alarms(machine), IsEmpty());
  machine.mutable_gpus(0)->set_architecture(75);
  EXPECT_EQ(Alarms(machine)["gpu_code"].verdict, Verdict::kFail);
  EXPECT_THAT(Alarms(machine)["gpu_code"].detail, HasSubstr("bfloat16"));
}

TEST(Rules, CardsWithoutADriverAreAWarning) {
  EXPECT_EQ(Alarms(Changed(v1::MachineReadings(), "host { pci_gpus: 8 }"))["driver"].verdict,
            Verdict::kWarn);
}

TEST(QuickChecks, StopOnlyWhereNoGpuCouldWork) {
  EXPECT_OK(ReportQuickChecks(Machine("", "link { generation: 1 }")));
  EXPECT_OK(ReportQuickChecks(Machine("", "architecture: 61")));
  EXPECT_THAT(ReportQuickChecks(Machine("software { driver_cuda: 12040 }")), IsInputError("12.4"));
  v1::MachineReadings old = Machine("", "architecture: 80");
  old.mutable_gpus(0)->set_architecture(80);
  EXPECT_THAT(ReportQuickChecks(old), IsInputError("CUDA_ARCHS=80"));
}

TEST(Readings, ComeFromTheDriversLibrary) {
  v1::MachineReadings machine;
  const fs::path folder = fs::read_symlink("/proc/self/exe").parent_path();
  Nvml((folder / "fake_nvml/libnvidia-ml.so.1").c_str()).Read(machine);
  const auto expected = Changed(v1::MachineReadings(), R"(
      software { driver_version: "550.54.15" driver_cuda: 12040 }
      gpus { name: "NVIDIA H100 PCIe" bus_id: "0000:3b:00.0" architecture: 90
             memory_bytes: 85899345920 free_memory_bytes: 84825604096 active_nvlinks: 4
             utilization: 0.9
             link { generation: 1 width: 8 under_load: true max_generation: 1 max_width: 16
                    card_generation: 5 } })");
  EXPECT_EQ(machine.DebugString(), expected.DebugString());
}

TEST(Readings, AMissingLibraryIsNamed) {
  v1::MachineReadings machine;
  Nvml("libabsent.so").Read(machine);
  EXPECT_THAT(machine.software().nvml_error(), HasSubstr("libabsent.so"));
  EXPECT_THAT(machine.gpus(), IsEmpty());
}

TEST(Readings, TakeTheTightestControlGroupOfEitherVersion) {
  const Scratch v2, v1;
  v2.Write("proc/self/cgroup", "0::/pod/app\n");
  v2.Write("sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
  v2.Write("sys/fs/cgroup/pod/app/cpu.max", "max 100000\n");
  v2.Write("sys/fs/cgroup/pod/memory.max", "max\n");
  v2.Write("sys/fs/cgroup/pod/app/memory.max", "5000\n");
  v2.Write("sys/fs/cgroup/pod/app/memory.stat", "anon 1000\nfile 3900\n");
  v1.Write("proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n");
  v1.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "150000\n");
  v1.Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  v1.Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  v1.Write("sys/fs/cgroup/memory/memory.stat", "cache 3900\ntotal_rss 1000\n");
  for (const Scratch* root : {&v2, &v1}) {
    root->Write("proc/meminfo", "MemTotal: 100 kB\nMemFree: 1 kB\nMemAvailable: 80 kB\n");
    for (const auto& [device, kind] : {std::pair{"gpu", "0x030200\n"}, {"audio", "0x040300\n"}}) {
      root->Write(fs::path("sys/bus/pci/devices") / device / "vendor", "0x10de\n");
      root->Write(fs::path("sys/bus/pci/devices") / device / "class", kind);
    }
    const v1::HostReading host = ReadHost({root->path() / "not/yet"}, root->path());
    EXPECT_EQ(host.cpu_quota(), 1.5);
    EXPECT_EQ(host.memory_bytes(), 5000);
    EXPECT_EQ(host.available_memory_bytes(), 4000);
    EXPECT_EQ(host.pci_gpus(), 1);
    EXPECT_FALSE(host.has_free_shared_memory_bytes());
    ASSERT_EQ(host.disks_size(), 1);
    EXPECT_TRUE(host.disks(0).writable());
  }
}

}  // namespace
}  // namespace cohort
