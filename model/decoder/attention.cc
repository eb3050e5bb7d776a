// Grouped-query attention with a rotary embedding, as a layer's mixer.

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/sigmoid_backward.h>

#include <algorithm>

#include "model/decoder/part.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// SplitAndRotate pairs a head's value i with i + head_dim / 2. Where only the first values turn,
// this order makes those such pairs. Queries and keys both take it, so no score changes.
at::Tensor PairedOrder(const Part::Source& source) {
  const ModelConfig& config = source.config;
  const int64_t dim = config.HeadDim(source.layer);
  const int64_t turning = std::ssize(config.ropes[config.layers[source.layer].rope].frequencies);
  const at::Tensor still = at::arange(2 * turning, dim, at::kLong).view({2, dim / 2 - turning});
  return at::cat({at::arange(2 * turning, at::kLong).view({2, turning}), still}, 1).flatten();
}

// The projection's column for each of q, k and v. Then those of the gates, if it has any.
std::pair<at::Tensor, at::Tensor> ColumnsOf(const Part::Source& source,
                                            const kernels::HeadLayout& layout) {
  const at::Tensor order = PairedOrder(source);
  const at::Tensor heads =
      at::arange(source.shape.sites[0].outputs(), at::kLong).view({-1, layout.head_dim});
  const int step = source.config.attention_gate ? 2 : 1, queries = step * layout.heads;
  const at::Tensor turned =
      at::cat({heads.slice(0, 0, queries, step), heads.narrow(0, queries, layout.kv_heads)});
  const at::Tensor values = heads.slice(0, heads.size(0) - layout.kv_heads);
  const at::Device device = source.weights.options().device();
  return {
      at::cat({turned.index_select(1, order), values}).flatten().to(device),
      step == 2 ? heads.slice(0, 1, queries, 2).flatten().contiguous().to(device) : at::Tensor()};
}

class Attention : public Part {
 public:
  Attention(const Source& source, kernels::HeadLayout heads)
      : Part(source),
        layer_(source.layer),
        config_(source.config.layers[layer_]),
        shares_(std::ranges::count(source.config.layers, layer_, &LayerConfig::kv_layer) > 0),
        outputs_(source.shape.sites[0].outputs()),
        heads_(std::move(heads)),
        options_{source.config.attention_scale, source.config.attention_softcap, config_.window} {
    if (source.config.attention_gate || config_.values_from_keys)
      std::tie(columns_, gate_columns_) = ColumnsOf(source, heads_);
    if (source.config.value_norm && heads_.kv_heads > 0) {
      value_norm_ = {at::ones({heads_.head_dim}, source.weights.options()),
                     source.config.norm_epsilon};
    }
  }

  at::Tensor Forward(const at::Tensor& x, const PartPass& pass, std::any& kept) const override {
    Saved& saved = kept.emplace<Saved>();
    const DecoderInput& input = pass.input;
    const kernels::KvPages* const cache =
        input.cache.empty() ? nullptr : &input.cache[config_.kv_layer.value_or(layer_)].pages;
    const at::Tensor joined = Arrange(first().Forward(x, pass.lora, saved.first), saved);
    const kernels::NewTokens tokens = {joined, heads_, pass.state.rotaries.at(config_.rope),
                                       input.slots};
    if (input.decode != nullptr) {
      saved.attention.out =
          kernels::DecodeAttention(tokens, *cache, *input.decode, options_, OutputMargins(pass));
    } else if (!AttendPacked(tokens, cache, pass, saved)) {
      return {};
    }
    at::Tensor out = kernels::ViewRows(saved.attention.out, {-1, heads_.heads * heads_.head_dim});
    if (saved.gates.defined()) {
      at::Tensor gated =
          kernels::EmptyRows(out, out.size(0), out.size(1), last().InputMargins(pass.lora));
      out = at::mul_out(gated, out, saved.gates);
    }
    return last().Forward(pass.Narrow(out), pass.output_lora, saved.last);
  }

  at::Tensor Backward(const at::Tensor& grad, const PartPass& pass, const std::any& kept,
                      const at::Tensor& gradient, bool result) const override {
    const auto& saved = std::any_cast<const Saved&>(kept);
    // cuDNN takes the output and its gradient in one layout.
    const at::Tensor& out = saved.attention.out;
    const kernels::Margins like_out = {.after = static_cast<int>(out.stride(0) - out[0].numel())};
    at::Tensor flow =
        pass.Widen(last().Backward(grad, pass.output_lora, saved.last, gradient, true, like_out));
    at::Tensor grad_gates;
    if (saved.gates.defined()) {
      grad_gates = at::sigmoid_backward(flow.mul(out.flatten(1)), saved.gates);
      flow.mul_(saved.gates);
    }
    kernels::Qkv grad_qkv = kernels::PackedAttentionBackward(
        flow.view(saved.qkv.q.sizes()), saved.qkv, saved.attention, *pass.input.packed, options_);
    ShareGradients(pass.state, grad_qkv);
    if (saved.values.defined()) {
      grad_qkv.v =
          kernels::AddRmsNormBackward(grad_qkv.v.flatten(0, 1), {}, saved.values, value_norm_)
              .view(grad_qkv.v.sizes());
    }
    const kernels::Margins margins = first().GradientMargins(pass.lora);
    flow = kernels::SplitAndRotateBackward(grad_qkv, saved.joined, heads_,
                                           pass.state.rotaries.at(config_.rope),
                                           columns_.defined() ? kernels::Margins() : margins);
    if (columns_.defined()) {
      flow = kernels::EmptyRows(flow, flow.size(0), outputs_, margins)
                 .zero_()
                 .index_add_(1, columns_, flow);
      if (grad_gates.defined()) flow.index_copy_(1, gate_columns_, grad_gates);
    }
    return first().Backward(flow, pass.lora, saved.first, gradient, result);
  }

 private:
  struct Saved {
    Linear::Saved first, last;
    at::Tensor joined;  // Only where queries and keys have norms.
    at::Tensor gates;
    at::Tensor values;  // Before their norm.
    kernels::Qkv qkv;
    kernels::AttentionOutput attention;
  };

  // With gates, the last product reads a copy of the output.
  kernels::Margins OutputMargins(const PartPass& pass) const {
    return gate_columns_.defined() ? kernels::Margins() : last().InputMargins(pass.lora);
  }

  // Returns false if the pass asks only for the cache.
  bool AttendPacked(const kernels::NewTokens& tokens, const kernels::KvPages* cache,
                    const PartPass& pass, Saved& saved) const {
    const DecoderInput& input = pass.input;
    if (heads_.q_norm.weight.defined()) saved.joined = tokens.joined;
    saved.qkv = kernels::SplitAndRotate(tokens.joined, heads_, tokens.rotary,
                                        config_.kv_layer ? nullptr : cache, tokens.slots);
    if (pass.until == PartPass::Until::kCache) return false;
    if (shares_) pass.state.shared[layer_] = {{}, saved.qkv.k, saved.qkv.v};
    if (config_.kv_layer) {
      const kernels::Qkv& shared = pass.state.shared.at(*config_.kv_layer);
      saved.qkv = {saved.qkv.q, shared.k, shared.v};
    }
    if (input.packed_slots.defined()) {
      saved.attention.out =
          kernels::AttendAfterCache(saved.qkv, *cache, input.packed_slots, *input.packed, options_);
    } else {
      saved.attention =
          kernels::PackedAttention(saved.qkv, *input.packed, options_, OutputMargins(pass));
    }
    return true;
  }

  // From the projection to what SplitAndRotate takes.
  at::Tensor Arrange(const at::Tensor& projected, Saved& saved) const {
    if (gate_columns_.defined()) saved.gates = projected.index_select(1, gate_columns_).sigmoid_();
    at::Tensor joined = columns_.defined() ? projected.index_select(1, columns_) : projected;
    if (!value_norm_.weight.defined()) return joined;
    const at::Tensor values = joined.slice(1, -heads_.kv_heads * heads_.head_dim);
    saved.values = values.clone(at::MemoryFormat::Contiguous).view({-1, heads_.head_dim});
    values.copy_(kernels::AddRmsNorm(saved.values, {}, value_norm_).normed.view(values.sizes()));
    return joined;
  }

  // Hands the gradients of borrowed keys and values on, or takes those of the layer's own in.
  void ShareGradients(PassState& state, kernels::Qkv& grad) const {
    if (!shares_ && !config_.kv_layer) return;
    kernels::Qkv& sum = state.shared_gradients[config_.kv_layer.value_or(layer_)];
    for (const auto part : {&kernels::Qkv::k, &kernels::Qkv::v}) {
      sum.*part =
          (sum.*part).defined() ? (sum.*part).add_(grad.*part) : (grad.*part).to(at::kFloat);
      grad.*part = shares_ ? (sum.*part).to(grad.q.scalar_type()) : (grad.*part).narrow(1, 0, 0);
    }
  }

  const int layer_;
  const LayerConfig config_;
  const bool shares_;  // Later layers read its keys and values.
  const int outputs_;
  const kernels::HeadLayout heads_;
  const kernels::AttentionOptions options_;
  at::Tensor columns_, gate_columns_;  // Undefined where the projection needs no arranging.
  kernels::Norm value_norm_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<const Part>> LoadAttention(const Part::Source& source) {
  const ModelConfig& config = source.config;
  const bool has_keys = !config.layers[source.layer].kv_layer;
  kernels::HeadLayout heads = {config.num_heads, has_keys ? config.KvHeads(source.layer) : 0,
                               config.HeadDim(source.layer)};
  const auto load_norm = [&](const char* name, kernels::Norm& norm) -> absl::Status {
    ASSIGN_OR_RETURN(norm, source.LoadNorm(name, heads.head_dim));
    norm.weight = norm.weight.index_select(0, PairedOrder(source).to(norm.weight.device()));
    return absl::OkStatus();
  };
  if (config.qk_norm) RETURN_IF_ERROR(load_norm("self_attn.q_norm", heads.q_norm));
  if (config.qk_norm && has_keys) RETURN_IF_ERROR(load_norm("self_attn.k_norm", heads.k_norm));
  return std::make_unique<Attention>(source, std::move(heads));
}

}  // namespace cohort
