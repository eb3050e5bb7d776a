#include "model/config/adapter_room.h"

namespace cohort {

AdapterRoom AdapterRoom::For(const ModelConfig& model, const LoraConfig& lora, bool learner,
                             bool sampler) {
  AdapterRoom room{.learner = learner, .sampler = sampler};
  for (const LinearSite& site : LinearSites(model))
    room.widths.push_back(Aligned(lora.Ranks(site)));
  return room;
}

}  // namespace cohort
