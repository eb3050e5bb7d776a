#include "job/placement/placement.h"

#include <algorithm>

#include "runtime/base/status.h"

namespace cohort {
namespace {

std::string GpuName(int index) { return absl::StrCat("cuda:", index); }

absl::StatusOr<Placement> PlaceOnListedGpus(const LayoutOptions& layout, const Gpus& gpus) {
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
  if (layout.learner_gpus.empty() || layout.rollout_gpus.empty()) {
    auto& rest = layout.learner_gpus.empty() ? placement.learners : placement.workers;
    for (const int index : gpus.usable) {
      if (placement.Sharing(GpuName(index)) == 0) rest.push_back(GpuName(index));
    }
  }
  if (placement.learners.empty()) {
    return InputError("--rollout-gpus leaves no GPU for the learner. Give --learner-gpus too.");
  }
  return placement;
}

}  // namespace

int Placement::Sharing(const std::string& device) const {
  return static_cast<int>(std::ranges::count(learners, device) +
                          std::ranges::count(workers, device));
}

absl::StatusOr<Placement> Place(const LayoutOptions& layout, const std::string& device,
                                const Gpus& all,
                                const std::function<absl::StatusOr<Split>(int gpus)>& choose) {
  if (!layout.learner_gpus.empty() || !layout.rollout_gpus.empty()) {
    if (device != "auto" && device != "cuda") {
      return InputError("--device ", device, " cannot go with a list of GPUs");
    }
    return PlaceOnListedGpus(layout, all);
  }
  const auto gpus = static_cast<int>(all.usable.size());
  const bool cpu = device == "cpu" || (device == "auto" && all.count == 0);
  if (cpu || (device != "auto" && device != "cuda") || gpus == 0) {
    const std::string name = cpu ? "cpu" : device;
    return Placement{std::vector(std::max(layout.learners, 1), name),
                     std::vector(layout.workers >= 0 ? layout.workers : cpu, name)};
  }
  Split split{layout.learners, layout.workers};
  if (split.learners < 0 && split.workers < 0) {
    ASSIGN_OR_RETURN(split, choose(gpus));
  }
  if (split.learners < 0) split.learners = std::max(gpus - split.workers, 1);
  if (split.workers < 0) split.workers = std::max(gpus - split.learners, 0);
  if (split.learners + split.workers > gpus) {
    return InputError(split.learners, " learners and ", split.workers,
                      " workers need a GPU each, but CUDA sees ", gpus,
                      gpus < all.count ? " that Cohort can use" : "",
                      ". To share one, name it in --learner-gpus and --rollout-gpus.");
  }
  Placement placement;
  for (int index = 0; index < split.learners + split.workers; ++index) {
    (index < split.learners ? placement.learners : placement.workers)
        .push_back(GpuName(all.usable[index]));
  }
  return placement;
}

absl::StatusOr<Placement> PlaceLearners(LayoutOptions layout, const std::string& device,
                                        const Gpus& gpus, bool generates) {
  const bool has_workers = generates && (layout.workers > 0 || !layout.rollout_gpus.empty());
  if (!has_workers) {
    layout.rollout_gpus.clear();
    layout.workers = layout.learner_gpus.empty() ? 0 : -1;
  }
  ASSIGN_OR_RETURN(Placement placement, Place(layout, device, gpus, /*choose=*/nullptr));
  if (!has_workers) placement.workers.clear();
  return placement;
}

}  // namespace cohort
