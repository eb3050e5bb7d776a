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

// Takes steps from each run's row `done` on, and advances that.
DeltaSlab PlanSlab(std::span<const DeltaRun> runs, int length, int history, at::Device device,
                   int& done) {
  DeltaSlab slab = {.length = length};
  Indexes rows, valid, places, own_rows, previous, tails;
  for (int chunks = 0; done < runs.front().length; done += length) {
    const auto count = static_cast<int>(
        std::ranges::count_if(runs, [&](const DeltaRun& run) { return run.length > done; }));
    if (chunks + count > DeltaSlabChunks(device.is_cuda())) break;
    if (chunks == 0) tails.resize(int64_t{count} * history);
    for (int i = 0; i < count; ++i) {
      const int own = std::min(runs[i].length - done, length);
      if (chunks > 0) previous.push_back(slab.steps.back().first + i);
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
    slab.steps.push_back({chunks, count});
    chunks += count;
  }
  const auto lists = UploadLists({rows, valid, places, own_rows, previous, tails}, device);
  slab.rows = lists[0];
  slab.valid = lists[1].view({-1, length});
  slab.places = lists[2];
  slab.own_rows = lists[3];
  slab.previous = lists[4];
  slab.tails = lists[5];
  return slab;
}

DeltaBatch PlanBatch(std::span<const DeltaRun> runs, int history, at::Device device) {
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
    batch.slabs.push_back(PlanSlab(runs, length, history, device, done));
  return batch;
}

}  // namespace

std::shared_ptr<const DeltaPlan> PlanDeltaNet(std::span<const DeltaRun> runs, int history,
                                              at::Device device) {
  TORCH_CHECK(history >= 1 && history <= kMostDeltaHistory, "The convolution is too wide");
  auto plan = std::make_shared<DeltaPlan>();
  plan->history = history;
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
  const size_t most = DeltaSlabChunks(device.is_cuda()) / kLeastDeltaSteps;
  for (std::vector<DeltaRun>& wave : waves) {
    std::ranges::stable_sort(wave, std::greater(), &DeltaRun::length);
    for (size_t first = 0; first < wave.size(); first += most) {
      const auto some = std::span(wave).subspan(first, std::min(most, wave.size() - first));
      plan->batches.push_back(PlanBatch(some, history, device));
    }
  }
  return plan;
}

}  // namespace cohort::kernels
