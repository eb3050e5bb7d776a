#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "kernels/decode_attention.h"
#include "kernels/layer_ops.h"
#include "kernels/packed_attention.h"
#include "model/decoder/linear.h"

namespace cohort {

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
  std::span<const kernels::KvPages> cache;
  at::Tensor slots;
  // If `packed` also covers prefixes that only the cache holds: the slot of each of its rows, and
  // which of them are the rows of this batch. Both int64.
  at::Tensor packed_slots, packed_rows;

  LoraPass lora;

  // int64: the rows whose hidden states are wanted. Undefined for all. The last layer needs only
  // the keys and values of the others.
  at::Tensor output_rows;

  // Asked before each layer, since a pass on a CPU can take minutes. Once it is true it must stay
  // so: the pass then ends early, and its results mean nothing.
  std::function<bool()> interrupted = [] { return false; };
};

}  // namespace cohort
