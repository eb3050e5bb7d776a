#include "model/decoder/decoder.h"

namespace cohort {

Decoder::Rotaries Decoder::RotariesOf(const at::Tensor& positions) const {
  Rotaries rotaries;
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

PartPass Decoder::PassOf(int block, const DecoderInput& input, const Rotaries& rotaries,
                         PartPass::Until until) const {
  PartPass pass = {input,     rotaries[config_.layers[block / 2].rope], until, {}, input.lora,
                   input.lora};
  // From the last mixer's result on, only the output rows are needed.
  const int last_mixer = static_cast<int>(blocks_.size()) - 2;
  if (block < last_mixer || !input.output_rows.defined()) return pass;
  if (input.lora.dropout_keys.defined()) {
    pass.output_lora.dropout_keys = input.lora.dropout_keys.index_select(0, input.output_rows);
  }
  if (block == last_mixer) pass.output_rows = input.output_rows;
  if (block > last_mixer) pass.lora = pass.output_lora;
  return pass;
}

Decoder::Stream Decoder::BlockForward(int index, const Stream& stream, const PartPass& pass,
                                      Activations& saved) const {
  const Block& block = blocks_[index];
  const kernels::NormOutput input = kernels::AddRmsNorm(
      stream.update, stream.sum, block.norm, block.part->first().InputMargins(pass.lora));
  saved.input = input.sum;
  at::Tensor output = block.part->Forward(input.normed, pass, saved.part);
  if (!output.defined()) return {};
  if (config_.output_norms) {
    saved.output = output;
    output = kernels::AddRmsNorm(output, {}, block.output_norm).normed;
  }
  return {output, pass.Narrow(input.sum)};
}

kernels::Margins Decoder::ResidualMargins(int block, const LoraPass& lora) const {
  return config_.output_norms ? kernels::Margins()
                              : blocks_[block].part->last().GradientMargins(lora);
}

at::Tensor Decoder::BlockBackward(int index, const at::Tensor& grad, const PartPass& pass,
                                  const Activations& saved, const at::Tensor& gradient) const {
  const Block& block = blocks_[index];
  at::Tensor flow = grad;
  if (config_.output_norms) {
    flow = kernels::AddRmsNormBackward(grad, {}, saved.output, block.output_norm,
                                       block.part->last().GradientMargins(pass.output_lora));
  }
  // The embeddings are frozen, so the first block's input needs no gradient.
  flow = block.part->Backward(flow, pass, saved.part, gradient, /*result=*/index > 0);
  if (index == 0) return {};
  return kernels::AddRmsNormBackward(flow, pass.Widen(grad), saved.input, block.norm,
                                     ResidualMargins(index - 1, pass.input.lora));
}

Decoder::Stream Decoder::RunLayers(const DecoderInput& input, PartPass::Until until,
                                   Tape* tape) const {
  const Rotaries rotaries = RotariesOf(input.positions);
  const std::vector<at::Tensor>& features = input.image_features;
  Stream stream{.update = embeddings_.index_select(0, input.tokens)};
  if (embedding_scale_ != 1) stream.update.mul_(embedding_scale_);
  if (!features.empty()) stream.update.index_copy_(0, input.image_rows, features.front());

  const int layers = static_cast<int>(config_.layers.size());
  for (int layer = 0; layer < layers && !input.interrupted(); ++layer) {
    const bool is_last = layer + 1 == layers;
    for (const int block : {2 * layer, 2 * layer + 1}) {
      Activations saved;
      const PartPass pass =
          PassOf(block, input, rotaries, is_last ? until : PartPass::Until::kOutput);
      stream = BlockForward(block, stream, pass, saved);
      if (pass.until == PartPass::Until::kCache) return {};
      if (tape == nullptr) continue;
      if (tape->recompute) saved = {.input = block == 2 * layer ? saved.input : at::Tensor()};
      tape->blocks.push_back(std::move(saved));
    }
    const bool has_all_rows = !is_last || !input.output_rows.defined();
    if (has_all_rows && layer + 1 < std::ssize(features)) {
      stream.update.index_add_(0, input.image_rows, features[layer + 1]);
    }
  }
  return stream;
}

void Decoder::Prefill(const DecoderInput& input) const {
  RunLayers(input, PartPass::Until::kCache, nullptr);
}

at::Tensor Decoder::Forward(const DecoderInput& input, Tape* tape) const {
  const Stream stream = RunLayers(input, PartPass::Until::kOutput, tape);
  const kernels::NormOutput last = kernels::AddRmsNorm(stream.update, stream.sum, last_norm_);
  if (tape != nullptr) tape->last_sum = last.sum;
  return last.normed;
}

void Decoder::Backward(const DecoderInput& input, Tape tape, const at::Tensor& grad_hidden,
                       const at::Tensor& gradient) const {
  const Rotaries rotaries = RotariesOf(input.positions);
  const int blocks = static_cast<int>(blocks_.size());
  at::Tensor grad = kernels::AddRmsNormBackward(grad_hidden, {}, tape.last_sum, last_norm_,
                                                ResidualMargins(blocks - 1, input.lora));
  // A norm of the output needs that output again.
  const auto again =
      config_.output_norms ? PartPass::Until::kOutput : PartPass::Until::kActivations;
  for (int mixer = blocks - 2; mixer >= 0 && !input.interrupted(); mixer -= 2) {
    const std::array passes = {PassOf(mixer, input, rotaries, PartPass::Until::kOutput),
                               PassOf(mixer + 1, input, rotaries, again)};
    if (tape.recompute) {
      Stream stream = {.update = tape.blocks[mixer].input};
      for (const int i : {0, 1})
        stream = BlockForward(mixer + i, stream, passes[i], tape.blocks[mixer + i]);
    }
    for (const int i : {1, 0}) {
      grad = BlockBackward(mixer + i, grad, passes[i], tape.blocks.back(), gradient);
      tape.blocks.pop_back();
    }
  }
}

}  // namespace cohort
