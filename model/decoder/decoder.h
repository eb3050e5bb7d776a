#pragma once

#include <any>
#include <array>
#include <atomic>
#include <memory>
#include <vector>

#include "model/decoder/part.h"

namespace cohort {

// The one definition of every supported language model, for sampler and learner alike. The base
// weights never change, so several threads may use it at once.
//
// The backward pass is written out, not left to autograd: with frozen base weights it is short, it
// accumulates straight into the flat float32 gradient, and its memory is known beforehand.
class Decoder {
 public:
  // Of one block.
  struct Activations {
    at::Tensor input;   // The residual stream before it.
    at::Tensor output;  // Before the output's norm, where there is one.
    std::any part;
  };

  // What Backward needs from Forward.
  struct Tape {
    bool recompute = false;  // Keep only each layer's input, and run the layer again later.
    std::vector<Activations> blocks;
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
  // A part, whose result is added to the residual stream.
  struct Block {
    kernels::Norm norm;
    std::unique_ptr<const Part> part;
    kernels::Norm output_norm;  // Only with config.output_norms.
  };

  // The residual stream is sum + update. The next norm adds them, which saves a pass over memory.
  struct Stream {
    at::Tensor update, sum;
  };

  struct RopeTable {
    at::Tensor frequencies, axes;
  };

  using Rotaries = std::vector<kernels::Rotary>;

  absl::Status LoadBlock(int layer, bool is_mixer, WeightSource& weights);
  Rotaries RotariesOf(const at::Tensor& positions) const;
  PartPass PassOf(int block, const DecoderInput& input, const Rotaries& rotaries,
                  PartPass::Until until) const;
  Stream BlockForward(int block, const Stream& stream, const PartPass& pass,
                      Activations& saved) const;
  Stream RunLayers(const DecoderInput& input, PartPass::Until until, Tape* tape) const;
  // For the residual stream's gradient after this block.
  kernels::Margins ResidualMargins(int block, const LoraPass& lora) const;
  at::Tensor BlockBackward(int block, const at::Tensor& grad, const PartPass& pass,
                           const Activations& saved, const at::Tensor& gradient) const;

  ModelConfig config_;
  AdapterRoom room_;
  std::vector<at::Tensor> matrices_;  // With their room, by site.
  // Whether an adapter lies on the right, and on the left.
  using Taken = std::array<std::atomic<bool>, 2>;
  std::shared_ptr<Taken> taken_ = std::make_shared<Taken>();
  at::Tensor embeddings_;
  double embedding_scale_ = 1;
  std::vector<RopeTable> ropes_;
  std::vector<Block> blocks_;  // Each layer's mixer, and then its feed-forward part.
  kernels::Norm last_norm_;
  at::Tensor output_weight_;
};

}  // namespace cohort
