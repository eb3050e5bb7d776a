#pragma once

#include <vector>

#include "kernels/decode_attention.h"
#include "kernels/logits.h"

// Attention layouts for batches of equal groups, for the self-check and the benchmarks.
namespace cohort::kernels {

struct SyntheticGroups {
  int count = 0;
  int prompt = 0;
  std::vector<int> samples;  // The lengths of one group's samples.

  int Rows() const { return count * static_cast<int>(samples.size()); }
  int Tokens() const;
  int Pages() const;

  std::vector<Segment> Segments() const;
  // Every sample is at its last token. The groups use the pages 0 to Pages() once each.
  DecodeLayout Layout(int heads, at::Device device) const;
};

// The slot of each row's last token.
at::Tensor LastSlots(const DecodeLayout& layout);

// One way of sampling for a whole batch.
struct UniformSampling {
  // The options for these logits, on their device.
  SamplingOptions For(const at::Tensor& batch) const;

  LogitOptions logits;
  int top_k = 0;
  float top_p = 1;
};

}  // namespace cohort::kernels
