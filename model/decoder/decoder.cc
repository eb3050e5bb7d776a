#include "model/decoder/decoder.h"

namespace cohort {
namespace {

using kernels::AddRmsNorm;
using kernels::AddRmsNormBackward;

// A branch's output goes through a norm only in the models that have one.
at::Tensor OutputNorm(const at::Tensor& x, const kernels::Norm& norm, at::Tensor& saved) {
  if (!norm.weight.defined()) return x;
  saved = x;
  return AddRmsNorm(x, {}, norm).normed;
}

at::Tensor OutputNormBackward(const at::Tensor& grad, const kernels::Norm& norm,
                              const at::Tensor& saved) {
  return norm.weight.defined() ? AddRmsNormBackward(grad, {}, saved, norm) : grad;
}

}  // namespace

std::vector<kernels::Rotary> Decoder::Rotaries(const at::Tensor& positions) const {
  std::vector<kernels::Rotary> rotaries;
  for (size_t i = 0; i < ropes_.size(); ++i) {
    const at::Tensor angles = positions.index_select(1, ropes_[i].axes).mul(ropes_[i].frequencies);
    const kernels::Rotary& rotary = rotaries.emplace_back(angles.cos(), angles.sin());
    if (const float amplitude = config_.ropes[i].amplitude; amplitude != 1) {
      rotary.cos.mul_(amplitude);
      rotary.sin.mul_(amplitude);
    }
  }
  return rotaries;
}

Decoder::Stream Decoder::LayerForward(int index, const Stream& stream, const DecoderInput& input,
                                      const kernels::Rotary& rotary, Activations& saved) const {
  const Layer& layer = layers_[index];
  const auto project = [&](Projection projection, const at::Tensor& x) {
    return layer.linear[projection].Forward(x, input.lora, saved.linear[projection]);
  };
  const kernels::KvPages* const cache = input.cache.empty() ? nullptr : &input.cache[index];

  const kernels::NormOutput first = AddRmsNorm(stream.update, stream.sum, layer.input_norm);
  saved.input = first.sum;
  const at::Tensor joined = project(kQkv, first.normed);
  if (config_.qk_norm) saved.joined = joined;
  saved.qkv = kernels::SplitAndRotate(joined, layer.heads, rotary, cache, input.slots);
  if (input.packed) {
    saved.attention = kernels::PackedAttention(saved.qkv, *input.packed, layer.attention);
  } else {
    saved.attention.out =
        kernels::DecodeAttention(saved.qkv.q, *cache, *input.decode, layer.attention);
  }
  const at::Tensor attended = OutputNorm(project(kAttentionOutput, saved.attention.out.flatten(1)),
                                         layer.attention_output_norm, saved.attention_output);

  const kernels::NormOutput second = AddRmsNorm(attended, first.sum, layer.mlp_norm);
  saved.attended_sum = second.sum;
  saved.gate_up = project(kGateUp, second.normed);
  const at::Tensor down = project(kDown, kernels::GatedActivation(saved.gate_up, activation()));
  return {OutputNorm(down, layer.mlp_output_norm, saved.mlp_output), second.sum};
}

at::Tensor Decoder::LayerBackward(int index, const at::Tensor& grad, const DecoderInput& input,
                                  const kernels::Rotary& rotary, const Activations& saved,
                                  const at::Tensor& gradient) const {
  const Layer& layer = layers_[index];
  const auto project = [&](Projection projection, const at::Tensor& grad_output) {
    return layer.linear[projection].Backward(grad_output, input.lora, saved.linear[projection],
                                             gradient);
  };
  at::Tensor flow =
      project(kDown, OutputNormBackward(grad, layer.mlp_output_norm, saved.mlp_output));
  flow = project(kGateUp, kernels::GatedActivationBackward(flow, saved.gate_up, activation()));
  const at::Tensor grad_sum = AddRmsNormBackward(flow, grad, saved.attended_sum, layer.mlp_norm);

  flow = project(kAttentionOutput,
                 OutputNormBackward(grad_sum, layer.attention_output_norm, saved.attention_output));
  const kernels::Qkv grad_qkv = kernels::PackedAttentionBackward(
      flow.view(saved.qkv.q.sizes()), saved.qkv, saved.attention, *input.packed, layer.attention);
  flow =
      project(kQkv, kernels::SplitAndRotateBackward(grad_qkv, saved.joined, layer.heads, rotary));
  return AddRmsNormBackward(flow, grad_sum, saved.input, layer.input_norm);
}

at::Tensor Decoder::Forward(const DecoderInput& input, Tape* tape) const {
  const std::vector<kernels::Rotary> rotaries = Rotaries(input.positions);
  const std::vector<at::Tensor>& features = input.image_features;
  Stream stream{.update = embeddings_.index_select(0, input.tokens)};
  if (embedding_scale_ != 1) stream.update.mul_(embedding_scale_);
  if (!features.empty()) stream.update.index_copy_(0, input.image_rows, features.front());
  for (int index = 0; index < std::ssize(layers_) && !input.interrupted(); ++index) {
    Activations saved;
    stream = LayerForward(index, stream, input, rotaries[config_.layers[index].rope], saved);
    if (index + 1 < std::ssize(features)) {
      stream.update.index_add_(0, input.image_rows, features[index + 1]);
    }
    if (tape == nullptr) continue;
    tape->layers.push_back(tape->recompute ? Activations{.input = saved.input} : std::move(saved));
  }
  const kernels::NormOutput last = AddRmsNorm(stream.update, stream.sum, last_norm_);
  if (tape != nullptr) tape->last_sum = last.sum;
  return last.normed;
}

void Decoder::Backward(const DecoderInput& input, Tape tape, const at::Tensor& grad_hidden,
                       const at::Tensor& gradient) const {
  const std::vector<kernels::Rotary> rotaries = Rotaries(input.positions);
  at::Tensor grad = AddRmsNormBackward(grad_hidden, {}, tape.last_sum, last_norm_);
  for (int index = static_cast<int>(layers_.size()) - 1; index >= 0 && !input.interrupted();
       --index) {
    const kernels::Rotary& rotary = rotaries[config_.layers[index].rope];
    Activations saved = std::move(tape.layers[index]);
    if (tape.recompute) LayerForward(index, {.update = saved.input}, input, rotary, saved);
    grad = LayerBackward(index, grad, input, rotary, saved, gradient);
  }
}

int64_t Decoder::InferenceBytesPerToken() const {
  const int64_t queries = int64_t{config_.num_heads} * config_.head_dim;
  const int64_t joined = queries + 2 * int64_t{config_.num_kv_heads} * config_.head_dim;
  // One layer's Activations.
  const int64_t values = int64_t{config_.hidden_size} * (config_.output_norms ? 6 : 4) +
                         joined * (config_.qk_norm ? 2 : 1) + queries +
                         3 * int64_t{config_.intermediate_size};
  return values * embeddings_.element_size();
}

int64_t Decoder::TrainingBytesPerToken(int lora_rank, bool recompute) const {
  const int64_t layer = InferenceBytesPerToken() + 7 * embeddings_.element_size() * lora_rank;
  const int64_t kept = recompute ? config_.hidden_size * embeddings_.element_size() : layer;
  // The layer at work also holds its gradients, and attention's copies of shared prompts.
  return kept * std::ssize(layers_) + 4 * layer;
}

}  // namespace cohort
