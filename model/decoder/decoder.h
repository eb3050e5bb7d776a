#pragma once

#include <any>
#include <array>
#include <atomic>
#include <memory>
#include <optional>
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
    int recomputed = 0;    // So many first layers keep only their input, and run again later.
    bool offload = false;  // Those inputs are in the host's memory.
    std::vector<Activations> blocks;
    std::vector<std::vector<at::Tensor>> offloaded;  // By layer, in pieces.
    PassState state;
    at::Tensor last_sum;
  };

  // With a shard's config, each pass is one that all of `shards` make together.
  static absl::StatusOr<Decoder> Load(
      const ModelConfig& config, const AdapterRoom& room, WeightSource& weights,
      std::shared_ptr<const ShardGroup> shards = std::make_shared<ShardGroup>());

  // The adapter lies in that role's part of the room, unless there is none or another adapter has
  // it. A sampler that takes turns with the learner reads the learner's, if that is in the room.
  // The room is shaped for one job, so the adapters of those that join it lie apart.
  enum class Role { kLearner, kSampler, kSamplerInTurn, kApart };
  AdapterWeights NewAdapter(const LoraConfig& lora, Role role) const;

  // The hidden states after the last norm: [output rows, hidden].
  at::Tensor Forward(const DecoderInput& input, Tape* tape = nullptr) const;

  // Only stores what later tokens need of the rows in the cache.
  void Prefill(const DecoderInput& input) const;

  // Adds the gradient of the adapter's weights to the flat buffer `gradient`. If the adapter covers
  // the tower, returns those of the image features, which are undefined where they are 0.
  std::vector<at::Tensor> Backward(const DecoderInput& input, Tape tape,
                                   const at::Tensor& grad_hidden, const at::Tensor& gradient) const;

  const Matrix& output_weight() const { return output_weight_; }  // [own ids, hidden]
  const ShardGroup& shards() const { return *shards_; }

 private:
  // A part, whose result is added to the residual stream.
  struct Block {
    kernels::Norm norm;  // Without a weight, the part reads the stream itself.
    std::unique_ptr<const Part> part;
    kernels::Norm output_norm;  // Only with config.output_norms.
  };

  // The residual stream is sum + update. The next norm adds them, which saves a pass over memory.
  struct Stream {
    at::Tensor update, sum;
  };

  struct RopeTable {
    at::Tensor frequencies, axes;  // [head_dim / 2]
    at::Tensor amplitudes;         // Undefined if all are 1.
  };

  absl::Status LoadBlock(const PartShape& shape, WeightSource& weights,
                         std::map<std::string, at::Tensor>& shared);
  int blocks_per_layer() const { return static_cast<int>(blocks_.size() / config_.layers.size()); }
  std::map<int, kernels::Rotary> RotariesOf(const at::Tensor& positions) const;
  PartPass PassOf(int block, const DecoderInput& input, PassState& state,
                  PartPass::Until until) const;
  Stream BlockForward(int block, const Stream& stream, const PartPass& pass,
                      Activations& saved) const;
  at::Tensor Embed(const at::Tensor& tokens) const;
  Stream RunLayers(const DecoderInput& input, PartPass::Until until, Tape* tape) const;
  void Recompute(int layer, const DecoderInput& input, Tape& tape) const;
  // The image feature that is added after a layer, if there is one.
  std::optional<int> FeatureAfter(int layer, const DecoderInput& input) const;
  // For the residual stream's gradient after this block.
  kernels::Margins ResidualMargins(int block, const LoraPass& lora) const;
  at::Tensor BlockBackward(int block, const at::Tensor& grad, const PartPass& pass,
                           const Activations& saved, const at::Tensor& gradient) const;

  ModelConfig config_;
  std::shared_ptr<const ShardGroup> shards_;
  AdapterRoom room_;
  std::vector<at::Tensor> matrices_;  // With their room, by site.
  // Whether an adapter lies on the right, and on the left.
  using Taken = std::array<std::atomic<bool>, 2>;
  std::shared_ptr<Taken> taken_ = std::make_shared<Taken>();
  at::TensorOptions options_;
  Matrix embeddings_;
  double embedding_scale_ = 1;
  std::map<int, RopeTable> ropes_;  // Those of ModelConfig::ropes that a layer uses.
  std::vector<Block> blocks_;       // As PartShapes.
  std::vector<double> layer_scalars_;
  int last_cached_layer_ = 0;
  kernels::Norm last_norm_;
  Matrix output_weight_;
};

}  // namespace cohort
