#pragma once

#include <array>

#include "model/config/lora_config.h"

namespace cohort {

// Spare columns and rows around each base matrix W, in which an adapter lies while it is in use.
// With B beside W, [x, xA'] [W, B]' is the whole projection: one product, which writes each output
// once and adds the small term in float32. With A below W, the input's gradient is one product too.
//
//     | learner's B | W           | sampler's B |
//                   | learner's A |
//
// With room for only one role, its B is on the right.
struct AdapterRoom {
  // A multiple of this many bfloat16 values keeps rows aligned to the GPU's cache lines.
  static constexpr int kAlignment = 64;

  static AdapterRoom For(const ModelConfig& model, const LoraConfig& lora, bool learner,
                         bool sampler);

  int Before(Projection projection) const { return learner && sampler ? width[projection] : 0; }
  int After(Projection projection) const { return learner || sampler ? width[projection] : 0; }
  int Below(Projection projection) const { return learner ? width[projection] : 0; }

  bool operator==(const AdapterRoom&) const = default;

  std::array<int, kProjections> width = {};
  bool learner = false;
  bool sampler = false;
};

// One joined product of a layer.
struct ProjectionShape {
  int inputs = 0;
  int outputs = 0;
  int ranks = 0;            // The sum over its targeted modules.
  int64_t lora_values = 0;  // Of their A and B.
};

std::array<ProjectionShape, kProjections> ProjectionShapes(const ModelConfig& model,
                                                           const LoraConfig& lora = {});

}  // namespace cohort
