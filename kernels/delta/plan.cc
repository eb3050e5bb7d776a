#include "kernels/delta/plan.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <functional>
#include <set>

#include "kernels/scratch.h"

namespace cohort::kernels {
namespace {

using Indexes = std::vector<int64_t>;

// Takes the lists to the device in one copy, which does not wait for it.
std::vector<at::Tensor> UploadLists(const std::vector<Indexes>& lists, at::Device device) {
  Indexes sizes;
  for (const Indexes& list : lists) sizes.push_back(std::ssize(list));
  const at::Tensor host = at::empty({c10::sum_integers(sizes)},
                                    at::TensorOptions(at::kLong).pinned_memory(device.is_cuda()));
  auto* next = host.data_ptr<int64_t>();
  for (const Indexes& list : lists) next = std::ranges::copy(list, next).out;
  return host.to(device, at::kLong, /*non_blocking=*/true).split_with_sizes(sizes);
}

// Both list the slab whose steps start at each run's row `done`.
void ListChunks(std::span<const DeltaRun> runs, int done, at::Device device, DeltaSlab& slab) {
  constexpr int kFields = 4;
  Indexes table, starts = {0};
  for (int run = 0; run < slab.runs(); ++run) {
    const int rows = std::min<int>(runs[run].length - done, slab.steps.size() * slab.length);
    for (int before = 0; before < rows; before += slab.length)
      table.insert(table.end(), {run, runs[run].begin + done + before, before, rows - before});
    starts.push_back(std::ssize(table) / kFields);
  }
  const auto lists = UploadLists({table, starts}, device);
  slab.table = lists[0];
  slab.starts = lists[1];
}

void ListRows(std::span<const DeltaRun> runs, int done, int history, at::Device device,
              DeltaSlab& slab) {
  const int length = slab.length;
  Indexes rows, valid, places, own_rows, previous, tails(int64_t{slab.runs()} * history);
  for (size_t step = 0; step < slab.steps.size(); ++step, done += length) {
    for (int i = 0; i < slab.steps[step].count; ++i) {
      const int own = std::min(runs[i].length - done, length);
      if (step > 0) previous.push_back(slab.steps[step - 1].first + i);
      for (int j = 0; j < history; ++j) tails[i * history + j] = std::ssize(rows) + own + j;
      for (int j = -history; j < length; ++j)
        rows.push_back(runs[i].begin + std::clamp(done + j, 0, runs[i].length - 1));
      for (int j = 0; j < own; ++j) {
        places.push_back(std::ssize(valid) + j);
        own_rows.push_back(runs[i].begin + done + j);
      }
      valid.insert(valid.end(), own, 1);
      valid.insert(valid.end(), length - own, 0);
    }
  }
  const auto lists = UploadLists({rows, valid, places, own_rows, previous, tails}, device);
  slab.rows = lists[0];
  slab.valid = lists[1].view({-1, length});
  slab.places = lists[2];
  slab.own_rows = lists[3];
  slab.previous = lists[4];
  slab.tails = lists[5];
}

// Takes steps from each run's row `done` on, and advances that.
DeltaSlab PlanSlab(std::span<const DeltaRun> runs, int length, const DeltaPlan& plan,
                   at::Device device, int& done) {
  DeltaSlab slab = {.length = length};
  const int first = done;
  for (int chunks = 0; done < runs.front().length; done += length) {
    const auto count = static_cast<int>(
        std::ranges::count_if(runs, [&](const DeltaRun& run) { return run.length > done; }));
    if (chunks + count > plan.slab_chunks) break;
    slab.steps.push_back({chunks, count});
    chunks += count;
  }
  plan.fused ? ListChunks(runs, first, device, slab)
             : ListRows(runs, first, plan.history, device, slab);
  return slab;
}

DeltaBatch PlanBatch(std::span<const DeltaRun> runs, const DeltaPlan& plan, at::Device device) {
  std::vector<Indexes> slots(2);
  for (const DeltaRun& run : runs) {
    slots[0].push_back(run.source);
    slots[1].push_back(run.target);
  }
  const auto lists = UploadLists(slots, device);
  DeltaBatch batch = {{runs.begin(), runs.end()}, lists[0], lists[1]};
  int length = kDeltaChunk;
  while (length > kMostDeltaHistory && length >= 2 * runs.front().length) length /= 2;
  for (int done = 0; done < runs.front().length;)
    batch.slabs.push_back(PlanSlab(runs, length, plan, device, done));
  return batch;
}

}  // namespace

std::shared_ptr<const DeltaPlan> PlanDeltaNet(std::span<const DeltaRun> runs, int history,
                                              at::Device device, bool fused, int slab_chunks) {
  TORCH_CHECK(history >= 1 && history <= kMostDeltaHistory, "The convolution is too wide");
  auto plan = std::make_shared<DeltaPlan>();
  plan->history = history;
  plan->fused = fused;
  plan->slab_chunks = slab_chunks > 0 ? slab_chunks : DeltaSlabChunks(device.is_cuda(), fused);
  std::set<int> written;
  std::vector<DeltaRun> waves[2];
  for (const DeltaRun& run : runs) {
    TORCH_CHECK(run.begin == plan->tokens && run.length > 0,
                "Runs must cover the rows in order, and none may be empty");
    waves[written.contains(run.source)].push_back(run);
    if (run.target != 0) written.insert(run.target);
    plan->tokens += run.length;
    plan->slots = std::max({plan->slots, run.source + 1, run.target + 1});
  }
  const size_t most = plan->slab_chunks / kLeastDeltaSteps;
  for (std::vector<DeltaRun>& wave : waves) {
    std::ranges::stable_sort(wave, std::greater(), &DeltaRun::length);
    for (size_t first = 0; first < wave.size(); first += most) {
      const auto some = std::span(wave).subspan(first, std::min(most, wave.size() - first));
      plan->batches.push_back(PlanBatch(some, *plan, device));
    }
  }
  return plan;
}

}  // namespace cohort::kernels
