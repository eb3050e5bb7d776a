#pragma once

#include <ATen/core/Tensor.h>

#include <array>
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
  at::Tensor tokens;     // [tokens] int64
  at::Tensor positions;  // [tokens, 3] int64: time, height and width. Equal for text.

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

  LoraPass lora;

  // Asked before each layer, since a pass on a CPU can take minutes. Once it is true it must stay
  // so: the pass then ends early, and its results mean nothing.
  std::function<bool()> interrupted = [] { return false; };
};

// The one definition of every supported language model, for sampler and learner alike. Its weights
// never change, so several threads may use it at once.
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

  static absl::StatusOr<Decoder> Load(const ModelConfig& config, WeightSource& weights);

  // The hidden states after the last norm: [tokens, hidden].
  at::Tensor Forward(const DecoderInput& input, Tape* tape = nullptr) const;

  // Adds the gradient of the adapter's weights to the flat buffer `gradient`.
  void Backward(const DecoderInput& input, Tape tape, const at::Tensor& grad_hidden,
                const at::Tensor& gradient) const;

  // The memory that Forward and Backward take for each token.
  int64_t TrainingBytesPerToken(int lora_rank, bool recompute) const;
  int64_t InferenceBytesPerToken() const;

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

  static absl::StatusOr<Layer> LoadLayer(const ModelConfig& config, int index,
                                         WeightSource& weights);

  std::vector<kernels::Rotary> Rotaries(const at::Tensor& positions) const;
  Stream LayerForward(int index, const Stream& stream, const DecoderInput& input,
                      const kernels::Rotary& rotary, Activations& saved) const;
  at::Tensor LayerBackward(int index, const at::Tensor& grad, const DecoderInput& input,
                           const kernels::Rotary& rotary, const Activations& saved,
                           const at::Tensor& gradient) const;
  kernels::Activation activation() const {
    return config_.gelu ? kernels::Activation::kGeluTanh : kernels::Activation::kSilu;
  }

  ModelConfig config_;
  at::Tensor embeddings_;
  double embedding_scale_ = 1;
  std::vector<RopeTable> ropes_;
  std::vector<Layer> layers_;
  kernels::Norm last_norm_;
  at::Tensor output_weight_;
};

}  // namespace cohort
