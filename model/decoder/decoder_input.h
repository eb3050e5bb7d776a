#pragma once

#include <ATen/ops/zeros.h>

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "kernels/decode_attention.h"
#include "kernels/delta_net.h"
#include "kernels/layer_ops.h"
#include "kernels/packed_attention.h"
#include "model/decoder/linear.h"

namespace cohort {

// What a sampler keeps for one layer: pages for attention, or states for DeltaNet.
struct LayerCache {
  kernels::KvPages pages;
  kernels::DeltaStates states;
};

// One batch of rows, on the model's device.
struct DecoderInput {
  at::Tensor tokens;  // [tokens] int64
  // [tokens, 3] int64: time, height and width. They are equal for text, which may give just one.
  at::Tensor positions;

  // The rows that stand for images, and the features for them, each [image rows, hidden]. The first
  // replaces their embeddings, and feature i + 1 is added to the output of layer i.
  at::Tensor image_rows;
  std::vector<at::Tensor> image_features;

  // The rows attend to each other by `packed`, or else to the cache by `decode`.
  std::shared_ptr<const kernels::PackedPlan> packed;
  const kernels::DecodeLayout* decode = nullptr;
  // With a cache, one entry for each layer, keys and values are stored at slots: [tokens] int64.
  std::span<const LayerCache> cache;
  at::Tensor slots;
  // If `packed` also covers prefixes that only the cache holds: the slot of each of its rows.
  at::Tensor packed_slots;

  // For DeltaNet: the runs of packed rows, or else each decoded row's slots as int32.
  std::shared_ptr<const kernels::DeltaPlan> runs;
  at::Tensor state_sources, state_targets;

  // [tokens, layers, chosen], of RoutingType: the experts that the rows must take, and where to
  // write those that they took. Either may be undefined.
  at::Tensor given_routing, routing;

  LoraPass lora;

  // int64: the rows whose hidden states are wanted. Undefined for all. The last layer needs only
  // the keys and values of the others.
  at::Tensor output_rows;

  // Asked before each layer, since a pass on a CPU can take minutes. Once it is true it must stay
  // so: the pass then ends early, and its results mean nothing.
  std::function<bool()> interrupted = [] { return false; };
};

inline at::ScalarType RoutingType(const ModelConfig& config) {
  return config.mixture.index_bytes() == 1 ? at::kByte : at::kShort;
}

// For DecoderInput::routing. Undefined for a model without experts.
inline at::Tensor ZeroRouting(const ModelConfig& config, int64_t tokens,
                              at::TensorOptions options) {
  if (config.mixture.experts == 0) return {};
  return at::zeros({tokens, std::ssize(config.layers), config.mixture.chosen},
                   options.dtype(RoutingType(config)));
}

}  // namespace cohort
