#include "job/placement/placement.h"

#include <algorithm>

#include "job/methods.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

std::string GpuName(int index) { return absl::StrCat("cuda:", index); }

absl::StatusOr<Placement> PlaceOnListedGpus(const LayoutOptions& layout, const Gpus& gpus,
                                            int shards, bool wants_workers) {
  if (layout.learners >= 0 || layout.workers >= 0) {
    return InputError("give either lists of GPUs, or --learners and --workers");
  }
  Placement placement;
  for (const auto& [list, names] : {std::pair(&layout.learner_gpus, &placement.learners),
                                    std::pair(&layout.rollout_gpus, &placement.workers)}) {
    for (const int index : *list) {
      if (index < 0 || index >= gpus.count) {
        return InputError("GPU ", index, " was asked for, but CUDA sees ", gpus.count,
                          " on this machine");
      }
      if (std::ranges::count(gpus.usable, index) == 0) {
        return InputError("GPU ", index,
                          " is too old: Cohort needs compute capability 8.0 or newer");
      }
      names->push_back(GpuName(index));
    }
  }
  // The role that has no list gets the GPUs that are left.
  if (layout.learner_gpus.empty() || (layout.rollout_gpus.empty() && wants_workers)) {
    auto& rest = layout.learner_gpus.empty() ? placement.learners : placement.workers;
    for (const int index : gpus.usable) {
      if (placement.Sharing(GpuName(index)) == 0) rest.push_back(GpuName(index));
    }
    rest.resize(rest.size() / shards * shards);
  }
  if (placement.learners.empty()) {
    return InputError("--rollout-gpus leaves no GPU for the learner. Give --learner-gpus too.");
  }
  if (placement.learners.size() % shards != 0 || placement.workers.size() % shards != 0)
    return InputError("each list of GPUs must have a multiple of tensor_parallel_size, ", shards);
  placement.shards = shards;
  return placement;
}

absl::StatusOr<Placement> PlaceByCounts(const LayoutOptions& layout, const std::string& device,
                                        const Gpus& all, int shards, bool wants_workers,
                                        const std::function<absl::StatusOr<Split>(int)>& choose) {
  const auto gpus = static_cast<int>(all.usable.size());
  const bool cpu = device == "cpu" || (device == "auto" && all.count == 0);
  Split split = {layout.learners, wants_workers ? layout.workers : std::max(layout.workers, 0),
                 shards};
  if (cpu || (device != "auto" && device != "cuda") || gpus == 0) {
    const std::string name = cpu ? "cpu" : device;
    return Placement{std::vector(std::max(split.learners, 1) * shards, name),
                     std::vector((split.workers >= 0 ? split.workers : cpu) * shards, name),
                     shards};
  }
  if (layout.learners < 0 && layout.workers < 0) {
    ASSIGN_OR_RETURN(split, choose(gpus));
  }
  const int copies = gpus / split.shards;
  if (split.learners < 0) split.learners = std::max(copies - split.workers, 1);
  if (split.workers < 0) split.workers = std::max(copies - split.learners, 0);
  if (split.learners + split.workers > copies) {
    return InputError(split.learners, " learners and ", split.workers, " workers need ",
                      shards > 1 ? absl::StrCat(shards, " GPUs") : "a GPU", " each, but CUDA sees ",
                      gpus, gpus < all.count ? " that Cohort can use" : "",
                      ". To share one, name it in --learner-gpus and --rollout-gpus.");
  }
  Placement placement = {.shards = split.shards, .colocated = split.colocated};
  for (int index = 0; index < (split.learners + split.workers) * split.shards; ++index) {
    (index < split.learners * split.shards ? placement.learners : placement.workers)
        .push_back(GpuName(all.usable[index]));
  }
  return placement;
}

}  // namespace

int Placement::Sharing(const std::string& device) const {
  return static_cast<int>(std::ranges::count(learners, device) +
                          std::ranges::count(workers, device));
}

absl::StatusOr<Placement> Place(LayoutOptions layout, const v1::JobSpec& job,
                                const std::string& device, const Gpus& gpus,
                                const std::function<absl::StatusOr<Split>(int gpus)>& choose) {
  if (!Generates(job)) {
    layout.rollout_gpus.clear();
    layout.workers = -1;
  }
  const bool has_lists = !layout.learner_gpus.empty() || !layout.rollout_gpus.empty();
  if (has_lists && device != "auto" && device != "cuda")
    return InputError("--device ", device, " cannot go with a list of GPUs");
  const bool wants_workers = MethodOf(job).samples && !layout.colocate;
  ASSIGN_OR_RETURN(Placement placement,
                   has_lists
                       ? PlaceOnListedGpus(layout, gpus, ShardsOf(job), wants_workers)
                       : PlaceByCounts(layout, device, gpus, ShardsOf(job), wants_workers, choose));
  // Shards cannot generate and learn at once, as their sums must come in one order.
  placement.colocated |= layout.colocate || (placement.shards > 1 && placement.workers.empty());
  placement.colocated &= Generates(job);
  return placement;
}

}  // namespace cohort
