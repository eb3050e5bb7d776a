// Grouped-query attention with a rotary embedding, as a layer's mixer.

#include "model/decoder/part.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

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

class Attention : public Part {
 public:
  Attention(const Source& source, kernels::HeadLayout heads)
      : Part(source),
        layer_(source.layer),
        heads_(std::move(heads)),
        options_{source.config.attention_scale, source.config.attention_softcap,
                 source.config.layers[layer_].window} {}

  at::Tensor Forward(const at::Tensor& x, const PartPass& pass, std::any& kept) const override {
    Saved& saved = kept.emplace<Saved>();
    const DecoderInput& input = pass.input;
    const kernels::KvPages* const cache = input.cache.empty() ? nullptr : &input.cache[layer_];
    const at::Tensor joined = first().Forward(x, pass.lora, saved.first);
    if (heads_.q_norm.weight.defined()) saved.joined = joined;
    saved.qkv = kernels::SplitAndRotate(joined, heads_, pass.rotary, cache, input.slots);
    if (pass.until == PartPass::Until::kCache) return {};

    if (input.decode != nullptr) {
      saved.attention.out = kernels::DecodeAttention(saved.qkv.q, *cache, *input.decode, options_,
                                                     last().InputMargins(pass.lora));
    } else if (input.packed_slots.defined()) {
      saved.attention.out = AttendAfterCache(saved.qkv.q, *cache, input, options_);
    } else {
      saved.attention = kernels::PackedAttention(saved.qkv, *input.packed, options_);
    }
    return last().Forward(pass.Narrow(saved.attention.out.flatten(1)), pass.output_lora,
                          saved.last);
  }

  at::Tensor Backward(const at::Tensor& grad, const PartPass& pass, const std::any& kept,
                      const at::Tensor& gradient, bool result) const override {
    const auto& saved = std::any_cast<const Saved&>(kept);
    at::Tensor flow =
        pass.Widen(last().Backward(grad, pass.output_lora, saved.last, gradient).contiguous());
    const kernels::Qkv grad_qkv = kernels::PackedAttentionBackward(
        flow.view(saved.qkv.q.sizes()), saved.qkv, saved.attention, *pass.input.packed, options_);
    flow = kernels::SplitAndRotateBackward(grad_qkv, saved.joined, heads_, pass.rotary,
                                           first().GradientMargins(pass.lora));
    return first().Backward(flow, pass.lora, saved.first, gradient, result);
  }

 private:
  struct Saved {
    Linear::Saved first, last;
    at::Tensor joined;  // Only where queries and keys have norms.
    kernels::Qkv qkv;
    kernels::AttentionOutput attention;
  };

  const int layer_;
  const kernels::HeadLayout heads_;
  const kernels::AttentionOptions options_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<const Part>> LoadAttention(const Part::Source& source) {
  const ModelConfig& config = source.config;
  kernels::HeadLayout heads = {config.num_heads, config.num_kv_heads, config.head_dim};
  if (config.qk_norm) {
    ASSIGN_OR_RETURN(heads.q_norm, source.LoadNorm("self_attn.q_norm", config.head_dim));
    ASSIGN_OR_RETURN(heads.k_norm, source.LoadNorm("self_attn.k_norm", config.head_dim));
  }
  return std::make_unique<Attention>(source, std::move(heads));
}

}  // namespace cohort
