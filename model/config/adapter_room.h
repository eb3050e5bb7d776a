#pragma once

#include <vector>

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

  static int Aligned(int ranks) { return (ranks + kAlignment - 1) / kAlignment * kAlignment; }
  // Tensor cores take the inner dimension in steps of 16. Zeros fill the last step.
  static int Used(int ranks) { return (ranks + 15) / 16 * 16; }

  static AdapterRoom For(const ModelConfig& model, const LoraConfig& lora, bool learner,
                         bool sampler);

  int Width(int site) const { return widths.empty() ? 0 : widths[site]; }
  int Before(int site) const { return learner && sampler ? Width(site) : 0; }
  int After(int site) const { return learner || sampler ? Width(site) : 0; }
  int Below(int site) const { return learner ? Width(site) : 0; }
  bool operator==(const AdapterRoom&) const = default;

  std::vector<int> widths;  // By site. Empty for no room.
  bool learner = false;
  bool sampler = false;
};

}  // namespace cohort
