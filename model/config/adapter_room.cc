#include "model/config/adapter_room.h"

namespace cohort {

AdapterRoom AdapterRoom::For(const ModelConfig& model, const LoraConfig& lora, bool learner,
                             bool sampler) {
  AdapterRoom room{.learner = learner, .sampler = sampler};
  const auto shapes = ProjectionShapes(model, lora);
  for (int projection = 0; projection < kProjections; ++projection) {
    room.width[projection] = (shapes[projection].ranks + kAlignment - 1) / kAlignment * kAlignment;
  }
  return room;
}

std::array<ProjectionShape, kProjections> ProjectionShapes(const ModelConfig& model,
                                                           const LoraConfig& lora) {
  std::array<ProjectionShape, kProjections> shapes;
  for (const LinearModule& module : LinearModules(model)) {
    ProjectionShape& shape = shapes[module.projection];
    shape.inputs = module.inputs;
    shape.outputs += module.outputs;
    if (!lora.Targets(module.name)) continue;
    shape.ranks += lora.rank;
    shape.lora_values += int64_t{lora.rank} * (module.inputs + module.outputs);
  }
  return shapes;
}

}  // namespace cohort
