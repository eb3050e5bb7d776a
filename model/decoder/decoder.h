#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "kernels/decode_attention.h"
#include "kernels/packed_attention.h"
#include "model/decoder/linear.h"
#include "model/weights/weight_source.h"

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

// The one definition of every supported language model, for sampler and learner alike. The base
// weights never change, so several threads may use it at once.
//
// The backward pass is written out, not left to autograd: with frozen base weights it is short, it
// accumulates straight into the flat float32 gradient, and its memory is known beforehand.
class Decoder {
 public:
  struct Activations {
    at::Tensor input, attended_sum;  // The residual stream before attention and before the MLP.
    at::Tensor joined, gate_up;
    at::Tensor attention_output, mlp_output;  // Before their own norms, where there are such.
    kernels::Qkv qkv;
    kernels::AttentionOutput attention;
    std::array<Linear::Saved, kProjections> linear;
  };

  // What Backward needs from Forward.
  struct Tape {
    bool recompute = false;  // Keep only each layer's input, and run the layer again later.
    std::vector<Activations> layers;
    at::Tensor last_sum;
  };

  static absl::StatusOr<Decoder> Load(const ModelConfig& config, const AdapterRoom& room,
                                      WeightSource& weights);

  // The adapter lies in that role's part of the room, unless there is none or another adapter has
  // it. A sampler that takes turns with the learner reads the learner's, if that is in the room.
  enum class Role { kLearner, kSampler, kSamplerInTurn };
  AdapterWeights NewAdapter(const LoraConfig& lora, Role role) const;

  // The hidden states after the last norm: [output rows, hidden].
  at::Tensor Forward(const DecoderInput& input, Tape* tape = nullptr) const;

  // Only stores the rows' keys and values in the cache.
  void Prefill(const DecoderInput& input) const;

  // Adds the gradient of the adapter's weights to the flat buffer `gradient`.
  void Backward(const DecoderInput& input, Tape tape, const at::Tensor& grad_hidden,
                const at::Tensor& gradient) const;

  const at::Tensor& output_weight() const { return output_weight_; }  // [vocabulary, hidden]

 private:
  struct Layer {
    kernels::Norm input_norm, mlp_norm;
    kernels::Norm attention_output_norm, mlp_output_norm;  // Only with config.output_norms.
    kernels::HeadLayout heads;
    kernels::AttentionOptions attention;
    std::array<Linear, kProjections> linear;
  };

  // The residual stream is sum + update. The next norm adds them, which saves a pass over memory.
  struct Stream {
    at::Tensor update, sum;
  };

  struct RopeTable {
    at::Tensor frequencies, axes;
  };

  // How much of a layer is run.
  enum class Until { kCache, kActivations, kOutput };

  absl::StatusOr<Layer> LoadLayer(int index, WeightSource& weights);
  absl::Status LoadLinear(const std::string& prefix, WeightSource& weights, Linear& linear);

  std::vector<kernels::Rotary> Rotaries(const at::Tensor& positions) const;
  Stream LayerForward(int index, const Stream& stream, const DecoderInput& input,
                      const kernels::Rotary& rotary, Until until, Activations& saved) const;
  Stream RunLayers(const DecoderInput& input, Until last_layer, Tape* tape) const;
  // Whether this layer goes on with only the output rows after attention, and the adapter for that.
  bool Narrows(int index, const DecoderInput& input) const {
    return input.output_rows.defined() && index + 1 == std::ssize(layers_);
  }
  LoraPass LoraAfterAttention(int index, const DecoderInput& input) const;
  // For the residual stream's gradient, which this projection reads next unless a norm does.
  kernels::Margins ResidualMargins(Projection projection, const LoraPass& lora) const;
  at::Tensor LayerBackward(int index, const at::Tensor& grad, const DecoderInput& input,
                           const kernels::Rotary& rotary, const Activations& saved,
                           const at::Tensor& gradient) const;
  kernels::Activation activation() const {
    return config_.gelu ? kernels::Activation::kGeluTanh : kernels::Activation::kSilu;
  }

  ModelConfig config_;
  AdapterRoom room_;
  std::vector<at::Tensor> matrices_;  // With their room, by layer and projection.
  // Whether an adapter lies on the right, and on the left.
  using Taken = std::array<std::atomic<bool>, 2>;
  std::shared_ptr<Taken> taken_ = std::make_shared<Taken>();
  at::Tensor embeddings_;
  double embedding_scale_ = 1;
  std::vector<RopeTable> ropes_;
  std::vector<Layer> layers_;
  kernels::Norm last_norm_;
  at::Tensor output_weight_;
};

}  // namespace cohort
