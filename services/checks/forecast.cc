#include "services/checks/forecast.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

v1::GpuReading H100() {
  v1::GpuReading gpu;
  gpu.set_architecture(90);
  gpu.set_multiprocessors(132);
  gpu.set_max_clock_mhz(1980);
  gpu.set_max_memory_clock_mhz(2619);
  gpu.set_memory_bus_bits(5120);
  gpu.set_memory_bytes(int64_t{79} << 30);
  gpu.set_active_nvlinks(18);
  return gpu;
}

Card MeasuredCard(const v1::GpuReading& gpu) {
  Card card = NominalCard(gpu);
  if (gpu.matmul_flops() > 0) card.flops = gpu.matmul_flops();
  if (gpu.copy_bytes_per_second() > 0) card.bandwidth = gpu.copy_bytes_per_second();
  return card;
}

Finding JudgeFit(const CostModel& plan, int gpus) {
  const MemoryNeed need = plan.memory();
  const std::string sizes = absl::StrCat(
      "a learner needs at least ", HumanBytes(need.learner), ", a worker ", HumanBytes(need.worker),
      ", and one process that does both and needs no NCCL ", HumanBytes(need.both));
  if (gpus == 0) return {Verdict::kSkipped, "no GPU; " + sizes};
  const absl::Status fits = Choose(plan, gpus).status();
  if (fits.ok()) return {Verdict::kOk, sizes};
  return {Verdict::kFail, "the job does not fit: " + sizes, std::string(fits.message())};
}

Finding JudgeScaling(const std::vector<Forecast::Row>& rows) {
  if (rows.size() < 2) return {Verdict::kSkipped, "the job does not fit on this card"};
  std::vector<std::string> losses;
  const Forecast::Row* best = &rows.front();
  for (const Forecast::Row& row : rows) {
    if (row.time.step <= best->time.step) {
      best = &row;
      continue;
    }
    losses.push_back(absl::StrFormat("%d GPUs would be slower than %d (%.3g s a step against %.3g)",
                                     row.gpus, best->gpus, row.time.step, best->time.step));
  }
  if (losses.empty()) return {Verdict::kOk, "more GPUs are predicted to be faster"};
  return {Verdict::kWarn, absl::StrJoin(losses, "; "),
          "Use the smaller number. More GPUs pay off with a larger prompts_per_step, with "
          "max_staleness above 0, and with fast links: see the all_reduce check."};
}

}  // namespace

std::vector<v1::GpuReading> TrainingGpus(const v1::MachineReadings& machine) {
  std::vector<v1::GpuReading> gpus;
  for (const v1::GpuReading& gpu : machine.gpus()) {
    if (gpu.architecture() >= kOldestArchitecture) gpus.push_back(gpu);
  }
  return gpus;
}

Card CardOf(const v1::MachineReadings& machine) {
  const std::vector<v1::GpuReading> gpus = TrainingGpus(machine);
  if (gpus.empty()) return NominalCard(H100());
  Card card = MeasuredCard(gpus.front());
  for (const v1::GpuReading& gpu : gpus) {
    const Card other = MeasuredCard(gpu);
    card.memory_bytes = std::min(card.memory_bytes, other.memory_bytes);
    card.hopper |= other.hopper;
    card.node_bandwidth = std::min(card.node_bandwidth, other.node_bandwidth);
    card.flops = std::min(card.flops, other.flops);
    card.bandwidth = std::min(card.bandwidth, other.bandwidth);
  }
  const v1::CollectiveReading& timed = machine.collectives();
  if (timed.backend() == "nccl" && BusBandwidth(timed) > 0) {
    (timed.nodes() > 1 ? card.network_bandwidth : card.node_bandwidth) = BusBandwidth(timed);
    if (timed.nodes() > 1) card.gpus_per_node = gpus.size();
  }
  return card;
}

Forecast ForecastJob(const CostModel& plan, const v1::MachineReadings& machine) {
  const std::vector<v1::GpuReading> gpus = TrainingGpus(machine);
  const int own = gpus.size();
  Forecast forecast{.card = own == 0 ? "H100 80GB (there is no GPU here)" : gpus.front().name(),
                    .lengths = plan.lengths()};
  for (const int count : std::set{1, 2, 4, 8, 64, std::max(1, own)}) {
    const absl::StatusOr<Decision> decision = Choose(plan, count);
    if (!decision.ok()) continue;
    forecast.rows.push_back({count, decision->choice.split, decision->choice.time});
    if (count == own) forecast.decision = decision->reason;
  }
  forecast.choices = ListChoices(plan, own);
  forecast.checks = {{JudgeFit(plan, own), "job_memory"},
                     {JudgeScaling(forecast.rows), "job_scaling"}};
  return forecast;
}

}  // namespace cohort
