#include "model/decoder/decoder.h"

#include <ATen/ops/empty.h>

namespace cohort {
namespace {

// Pinned memory comes in powers of two, so a large tensor goes in pieces of one.
constexpr int64_t kOffloadPieceBytes = 16 << 20;

std::vector<at::Tensor> PiecesOf(const at::Tensor& x) {
  return x.view(-1).split(kOffloadPieceBytes / x.element_size());
}

std::vector<at::Tensor> Offload(const at::Tensor& x) {
  std::vector<at::Tensor> pieces = PiecesOf(x);
  const auto host = at::dtype(x.scalar_type()).pinned_memory(x.is_cuda());
  for (at::Tensor& piece : pieces)
    piece = at::empty(piece.sizes(), host).copy_(piece, /*non_blocking=*/true);
  return pieces;
}

at::Tensor Restore(const std::vector<at::Tensor>& pieces, at::Tensor x) {
  auto next = pieces.begin();
  for (const at::Tensor& piece : PiecesOf(x)) piece.copy_(*next++, /*non_blocking=*/true);
  return x;
}

bool TrainsTower(const DecoderInput& input) {
  return input.image_rows.defined() && input.lora.weights->layout().config().TargetsTower();
}

}  // namespace

std::map<int, kernels::Rotary> Decoder::RotariesOf(const at::Tensor& positions) const {
  std::map<int, kernels::Rotary> rotaries;
  for (const auto& [index, rope] : ropes_) {
    const at::Tensor turns =
        positions.size(1) == 1 ? positions : positions.index_select(1, rope.axes);
    const at::Tensor angles = turns.mul(rope.frequencies);
    const kernels::Rotary& rotary = rotaries[index] = {angles.cos(), angles.sin()};
    if (!rope.amplitudes.defined()) continue;
    rotary.cos.mul_(rope.amplitudes);
    rotary.sin.mul_(rope.amplitudes);
  }
  return rotaries;
}

PartPass Decoder::PassOf(int block, const DecoderInput& input, PassState& state,
                         PartPass::Until until) const {
  PartPass pass = {input, state, until, {}, {}, input.lora, input.lora};
  // From the last mixer's result on, only the output rows are needed.
  const int last_mixer = static_cast<int>(blocks_.size()) - blocks_per_layer();
  if (block < last_mixer || !input.output_rows.defined()) return pass;
  if (input.lora.dropout_keys.defined()) {
    pass.output_lora.dropout_keys = input.lora.dropout_keys.index_select(0, input.output_rows);
  }
  (block == last_mixer ? pass.output_rows : pass.input_rows) = input.output_rows;
  if (block > last_mixer) pass.lora = pass.output_lora;
  return pass;
}

Decoder::Stream Decoder::BlockForward(int index, const Stream& stream, const PartPass& pass,
                                      Activations& saved) const {
  const Block& block = blocks_[index];
  kernels::NormOutput input;
  if (block.norm.weight.defined()) {
    input = kernels::AddRmsNorm(stream.update, stream.sum, block.norm,
                                block.part->InputMargins(pass.lora));
  } else {
    input.normed = input.sum = stream.update.add(stream.sum);
  }
  saved.input = input.sum;
  at::Tensor output = block.part->Forward(input.normed, pass, saved.part);
  if (!output.defined()) return {};
  if (!block.part->gives_whole()) output = shards_->Sum(output);
  if (config_.output_norms) {
    saved.output = output;
    output = kernels::AddRmsNorm(output, {}, block.output_norm).normed;
  }
  return {output, pass.Narrow(input.sum)};
}

kernels::Margins Decoder::ResidualMargins(int block, const LoraPass& lora) const {
  return config_.output_norms ? kernels::Margins() : blocks_[block].part->GradientMargins(lora);
}

at::Tensor Decoder::BlockBackward(int index, const at::Tensor& grad, const PartPass& pass,
                                  const Activations& saved, const at::Tensor& gradient) const {
  const Block& block = blocks_[index];
  at::Tensor flow = grad;
  if (config_.output_norms) {
    flow = kernels::AddRmsNormBackward(grad, {}, saved.output, block.output_norm,
                                       block.part->GradientMargins(pass.output_lora));
  }
  // The embeddings are frozen, so only a tower needs the gradient of the first block's input.
  const bool result = index > 0 || TrainsTower(pass.input);
  flow = block.part->Backward(flow, pass, saved.part, gradient, result);
  if (!result) return {};
  flow = shards_->Sum(flow);
  if (!block.norm.weight.defined()) return flow.add(grad);
  return kernels::AddRmsNormBackward(
      flow, pass.Widen(grad), saved.input, block.norm,
      index > 0 ? ResidualMargins(index - 1, pass.input.lora) : kernels::Margins());
}

std::optional<int> Decoder::FeatureAfter(int layer, const DecoderInput& input) const {
  const bool has_all_rows = layer + 1 < std::ssize(config_.layers) || !input.output_rows.defined();
  if (!has_all_rows || layer + 1 >= std::ssize(input.image_features)) return std::nullopt;
  return layer + 1;
}

at::Tensor Decoder::Embed(const at::Tensor& tokens) const {
  if (config_.shard.count == 1) return kernels::SelectRows(embeddings_, tokens);
  const at::Tensor places = tokens.sub(config_.OwnIds().begin);
  const at::Tensor own = places.clamp(0, kernels::RowsOf(embeddings_) - 1);
  return shards_->Sum(
      kernels::SelectRows(embeddings_, own).masked_fill_(own.ne(places).unsqueeze(1), 0));
}

Decoder::Stream Decoder::RunLayers(const DecoderInput& input, PartPass::Until until,
                                   Tape* tape) const {
  PassState state = {.rotaries = RotariesOf(input.positions)};
  const std::vector<at::Tensor>& features = input.image_features;
  Stream stream{.update = Embed(input.tokens)};
  if (embedding_scale_ != 1) stream.update.mul_(embedding_scale_);
  if (!features.empty()) stream.update.index_copy_(0, input.image_rows, features.front());
  if (config_.layer_input_size > 0) state.embeddings = stream.update;

  for (int layer = 0; layer < std::ssize(config_.layers) && !input.interrupted(); ++layer) {
    const auto own = layer == last_cached_layer_ ? until : PartPass::Until::kOutput;
    for (int part = 0; part < blocks_per_layer(); ++part) {
      const int block = layer * blocks_per_layer() + part;
      Activations saved;
      stream = BlockForward(block, stream, PassOf(block, input, state, own), saved);
      if (own == PartPass::Until::kCache) return {};
      if (tape == nullptr) continue;
      const bool recompute = layer < tape->recomputed, is_input = part == 0 && recompute;
      if (is_input && tape->offload) tape->offloaded.push_back(Offload(saved.input));
      if (recompute) saved = {.input = is_input && !tape->offload ? saved.input : at::Tensor()};
      tape->blocks.push_back(std::move(saved));
    }
    if (config_.layer_scalars) stream = {stream.update.add(stream.sum).mul_(layer_scalars_[layer])};
    if (const auto feature = FeatureAfter(layer, input))
      stream.update.index_add_(0, input.image_rows, features[*feature]);
  }
  if (tape != nullptr) tape->state = std::move(state);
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

void Decoder::Recompute(int layer, const DecoderInput& input, Tape& tape) const {
  const int first = layer * blocks_per_layer(), last = first + blocks_per_layer() - 1;
  Stream stream = {.update = tape.blocks[first].input};
  if (tape.offload) {
    stream.update = Restore(tape.offloaded[layer],
                            at::empty({input.tokens.size(0), config_.hidden_size}, options_));
  }
  for (int block = first; block <= last; ++block) {
    // A norm of the output needs that output again.
    const auto until = block < last || config_.output_norms ? PartPass::Until::kOutput
                                                            : PartPass::Until::kActivations;
    stream =
        BlockForward(block, stream, PassOf(block, input, tape.state, until), tape.blocks[block]);
  }
}

std::vector<at::Tensor> Decoder::Backward(const DecoderInput& input, Tape tape,
                                          const at::Tensor& grad_hidden,
                                          const at::Tensor& gradient) const {
  int block = static_cast<int>(blocks_.size()) - 1;
  at::Tensor grad = kernels::AddRmsNormBackward(grad_hidden, {}, tape.last_sum, last_norm_,
                                                ResidualMargins(block, input.lora));
  std::vector<at::Tensor> grad_features(TrainsTower(input) ? input.image_features.size() : 0);
  for (int layer = static_cast<int>(config_.layers.size()) - 1; layer >= 0; --layer) {
    if (input.interrupted()) return {};
    if (const auto feature = FeatureAfter(layer, input); feature && TrainsTower(input))
      grad_features[*feature] = grad.index_select(0, input.image_rows);
    if (config_.layer_scalars) grad.mul_(layer_scalars_[layer]);
    if (layer < tape.recomputed) Recompute(layer, input, tape);
    for (; block >= layer * blocks_per_layer(); --block) {
      const PartPass pass = PassOf(block, input, tape.state, PartPass::Until::kOutput);
      grad = BlockBackward(block, grad, pass, tape.blocks.back(), gradient);
      tape.blocks.pop_back();
    }
  }
  if (TrainsTower(input)) grad_features[0] = grad.index_select(0, input.image_rows);
  return grad_features;
}

}  // namespace cohort
