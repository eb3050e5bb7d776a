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
                              const at::Tensor& saved, kernels::Margins margins) {
  return norm.weight.defined() ? AddRmsNormBackward(grad, {}, saved, norm, margins) : grad;
}

// The new rows attend to prefixes that only the cache holds. Those get queries of zero.
at::Tensor AttendAfterCache(const at::Tensor& q, const kernels::KvPages& cache,
                            const DecoderInput& input, const kernels::AttentionOptions& options) {
  const at::Tensor page = input.packed_slots.floor_divide(kernels::kPageTokens);
  const at::Tensor place = input.packed_slots.remainder(kernels::kPageTokens);
  const auto gather = [&](const at::Tensor& pages) {
    return pages.transpose(1, 2).index({page, place}).contiguous();
  };
  const at::Tensor queries =
      q.new_zeros({page.size(0), q.size(1), q.size(2)}).index_copy_(0, input.packed_rows, q);
  const kernels::Qkv all = {queries, gather(cache.keys), gather(cache.values)};
  return kernels::PackedAttention(all, *input.packed, options)
      .out.index_select(0, input.packed_rows);
}

}  // namespace

std::vector<kernels::Rotary> Decoder::Rotaries(const at::Tensor& positions) const {
  std::vector<kernels::Rotary> rotaries;
  for (size_t i = 0; i < ropes_.size(); ++i) {
    const at::Tensor turns =
        positions.size(1) == 1 ? positions : positions.index_select(1, ropes_[i].axes);
    const at::Tensor angles = turns.mul(ropes_[i].frequencies);
    const kernels::Rotary& rotary = rotaries.emplace_back(angles.cos(), angles.sin());
    if (const float amplitude = config_.ropes[i].amplitude; amplitude != 1) {
      rotary.cos.mul_(amplitude);
      rotary.sin.mul_(amplitude);
    }
  }
  return rotaries;
}

Decoder::Stream Decoder::LayerForward(int index, const Stream& stream, const DecoderInput& input,
                                      const kernels::Rotary& rotary, Until until,
                                      Activations& saved) const {
  const Layer& layer = layers_[index];
  LoraPass lora = input.lora;
  const auto margins = [&](Projection next) { return layer.linear[next].InputMargins(lora); };
  const auto project = [&](Projection projection, const at::Tensor& x, bool result = true) {
    return layer.linear[projection].Forward(x, lora, saved.linear[projection], result);
  };
  const kernels::KvPages* const cache = input.cache.empty() ? nullptr : &input.cache[index];

  const kernels::NormOutput first =
      AddRmsNorm(stream.update, stream.sum, layer.input_norm, margins(kQkv));
  saved.input = first.sum;
  const at::Tensor joined = project(kQkv, first.normed);
  if (config_.qk_norm) saved.joined = joined;
  saved.qkv = kernels::SplitAndRotate(joined, layer.heads, rotary, cache, input.slots);
  if (until == Until::kCache) return {};
  if (input.decode != nullptr) {
    saved.attention.out = kernels::DecodeAttention(saved.qkv.q, *cache, *input.decode,
                                                   layer.attention, margins(kAttentionOutput));
  } else if (input.packed_slots.defined()) {
    saved.attention.out = AttendAfterCache(saved.qkv.q, *cache, input, layer.attention);
  } else {
    saved.attention = kernels::PackedAttention(saved.qkv, *input.packed, layer.attention);
  }
  const auto narrow = [&](const at::Tensor& x) {
    return Narrows(index, input) ? x.index_select(0, input.output_rows) : x;
  };
  lora = LoraAfterAttention(index, input);
  const at::Tensor attended =
      OutputNorm(project(kAttentionOutput, narrow(saved.attention.out.flatten(1))),
                 layer.attention_output_norm, saved.attention_output);

  const kernels::NormOutput second =
      AddRmsNorm(attended, narrow(first.sum), layer.mlp_norm, margins(kGateUp));
  saved.attended_sum = second.sum;
  saved.gate_up = project(kGateUp, second.normed);
  const at::Tensor gated = kernels::GatedActivation(saved.gate_up, activation(), margins(kDown));
  const at::Tensor down = project(kDown, gated, until == Until::kOutput || config_.output_norms);
  return {OutputNorm(down, layer.mlp_output_norm, saved.mlp_output), second.sum};
}

LoraPass Decoder::LoraAfterAttention(int index, const DecoderInput& input) const {
  if (!Narrows(index, input) || !input.lora.dropout_keys.defined()) return input.lora;
  return {input.lora.weights, input.lora.dropout_keys.index_select(0, input.output_rows)};
}

kernels::Margins Decoder::ResidualMargins(Projection projection, const LoraPass& lora) const {
  if (config_.output_norms) return {};
  return layers_.front().linear[projection].GradientMargins(lora);
}

at::Tensor Decoder::LayerBackward(int index, const at::Tensor& grad, const DecoderInput& input,
                                  const kernels::Rotary& rotary, const Activations& saved,
                                  const at::Tensor& gradient) const {
  const Layer& layer = layers_[index];
  LoraPass lora = LoraAfterAttention(index, input);
  const auto margins = [&](Projection next) { return layer.linear[next].GradientMargins(lora); };
  const auto project = [&](Projection projection, const at::Tensor& output, bool result = true) {
    return layer.linear[projection].Backward(output, lora, saved.linear[projection], gradient,
                                             result);
  };
  at::Tensor flow =
      OutputNormBackward(grad, layer.mlp_output_norm, saved.mlp_output, margins(kDown));
  flow = project(kDown, flow).contiguous();
  flow = kernels::GatedActivationBackward(flow, saved.gate_up, activation(), margins(kGateUp));
  flow = project(kGateUp, flow);
  at::Tensor grad_sum = AddRmsNormBackward(flow, grad, saved.attended_sum, layer.mlp_norm,
                                           ResidualMargins(kAttentionOutput, input.lora));

  flow = OutputNormBackward(grad_sum, layer.attention_output_norm, saved.attention_output,
                            margins(kAttentionOutput));
  flow = project(kAttentionOutput, flow).contiguous();
  if (Narrows(index, input)) {
    for (at::Tensor* rows : {&flow, &grad_sum}) {
      *rows = rows->new_zeros({input.tokens.size(0), rows->size(1)})
                  .index_copy_(0, input.output_rows, *rows);
    }
    lora = input.lora;
  }
  const kernels::Qkv grad_qkv = kernels::PackedAttentionBackward(
      flow.view(saved.qkv.q.sizes()), saved.qkv, saved.attention, *input.packed, layer.attention);
  flow =
      kernels::SplitAndRotateBackward(grad_qkv, saved.joined, layer.heads, rotary, margins(kQkv));
  // The embeddings are frozen, so the first layer's input needs no gradient.
  flow = project(kQkv, flow, /*result=*/index > 0);
  if (index == 0) return {};
  return AddRmsNormBackward(flow, grad_sum, saved.input, layer.input_norm,
                            ResidualMargins(kDown, input.lora));
}

Decoder::Stream Decoder::RunLayers(const DecoderInput& input, Until last_layer, Tape* tape) const {
  const std::vector<kernels::Rotary> rotaries = Rotaries(input.positions);
  const std::vector<at::Tensor>& features = input.image_features;
  Stream stream{.update = embeddings_.index_select(0, input.tokens)};
  if (embedding_scale_ != 1) stream.update.mul_(embedding_scale_);
  if (!features.empty()) stream.update.index_copy_(0, input.image_rows, features.front());
  for (int index = 0; index < std::ssize(layers_) && !input.interrupted(); ++index) {
    const Until until = index + 1 == std::ssize(layers_) ? last_layer : Until::kOutput;
    Activations saved;
    stream = LayerForward(index, stream, input, rotaries[config_.layers[index].rope], until, saved);
    if (until == Until::kOutput && !Narrows(index, input) && index + 1 < std::ssize(features)) {
      stream.update.index_add_(0, input.image_rows, features[index + 1]);
    }
    if (tape == nullptr) continue;
    tape->layers.push_back(tape->recompute ? Activations{.input = saved.input} : std::move(saved));
  }
  return stream;
}

void Decoder::Prefill(const DecoderInput& input) const { RunLayers(input, Until::kCache, nullptr); }

at::Tensor Decoder::Forward(const DecoderInput& input, Tape* tape) const {
  const Stream stream = RunLayers(input, Until::kOutput, tape);
  const kernels::NormOutput last = AddRmsNorm(stream.update, stream.sum, last_norm_);
  if (tape != nullptr) tape->last_sum = last.sum;
  return last.normed;
}

void Decoder::Backward(const DecoderInput& input, Tape tape, const at::Tensor& grad_hidden,
                       const at::Tensor& gradient) const {
  const std::vector<kernels::Rotary> rotaries = Rotaries(input.positions);
  at::Tensor grad = AddRmsNormBackward(grad_hidden, {}, tape.last_sum, last_norm_,
                                       ResidualMargins(kDown, input.lora));
  for (int index = static_cast<int>(layers_.size()) - 1; index >= 0 && !input.interrupted();
       --index) {
    const kernels::Rotary& rotary = rotaries[config_.layers[index].rope];
    Activations saved = std::move(tape.layers[index]);
    if (tape.recompute) {
      LayerForward(index, {.update = saved.input}, input, rotary, Until::kActivations, saved);
    }
    grad = LayerBackward(index, grad, input, rotary, saved, gradient);
  }
}

}  // namespace cohort
