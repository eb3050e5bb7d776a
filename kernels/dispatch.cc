// The public ops. Each checks its arguments, because kernels trust raw pointers, and then calls the
// implementation that the backend and the device select.

#include <algorithm>
#include <atomic>

#include "kernels/checked_call.h"
#include "kernels/cpu/cpu_ops.h"
#include "kernels/cuda/cuda_ops.h"
#include "kernels/pointers.h"

namespace cohort::kernels {
namespace {

std::atomic<Backend> chosen_backend = Backend::kFused;

int64_t JoinedWidth(const HeadLayout& layout) {
  return int64_t{layout.heads + 2 * layout.kv_heads} * layout.head_dim;
}

}  // namespace

void SetBackend(Backend backend) { chosen_backend = backend; }
Backend GetBackend() { return chosen_backend; }

const Ops& ReferenceOps() {
  static const Ops ops;
  return ops;
}

const Ops& FusedOps(at::Device device) {
  static const CpuOps cpu;
  static const CudaOps gpu(GetChoices());
  if (device.is_cuda()) return gpu;
  return cpu;
}

NormOutput AddRmsNorm(const at::Tensor& x, const at::Tensor& residual, const Norm& norm,
                      Margins margins) {
  const CheckedCall call(__func__, x, 2);
  call.CheckIfGiven("residual", residual, x.sizes());
  call.Check("the weight", norm.weight, {x.size(1)});
  return call.ops().AddRmsNorm(x, residual, norm, margins);
}

at::Tensor AddRmsNormBackward(const at::Tensor& grad_normed, const at::Tensor& grad_sum,
                              const at::Tensor& sum, const Norm& norm, Margins margins) {
  const CheckedCall call(__func__, sum, 2);
  call.CheckRows("grad_normed", grad_normed);
  if (grad_sum.defined()) call.CheckRows("grad_sum", grad_sum);
  call.Check("the weight", norm.weight, {sum.size(1)});
  return call.ops().AddRmsNormBackward(grad_normed, grad_sum, sum, norm, margins);
}

Qkv SplitAndRotate(const at::Tensor& joined, const HeadLayout& layout, const Rotary& rotary,
                   const KvPages* cache, const at::Tensor& slots) {
  const CheckedCall call(__func__, joined, 2);
  call.Check("joined", joined, {joined.size(0), JoinedWidth(layout)});
  call.CheckHeads(layout, rotary);
  if (cache != nullptr) {
    call.CheckCache(*cache, layout.kv_heads, layout.head_dim);
    call.Check("slots", slots, {joined.size(0)}, at::kLong);
  }
  return call.ops().SplitAndRotate(joined, layout, rotary, cache, slots);
}

at::Tensor SplitAndRotateBackward(const Qkv& grad, const at::Tensor& joined,
                                  const HeadLayout& layout, const Rotary& rotary, Margins margins) {
  const CheckedCall call(__func__, grad.q, 3);
  const int64_t tokens = grad.q.size(0);
  call.Check("q", grad.q, {tokens, layout.heads, layout.head_dim});
  call.Check("k", grad.k, {tokens, layout.kv_heads, layout.head_dim});
  call.Check("v", grad.v, grad.k.sizes());
  if (layout.q_norm.weight.defined() || layout.k_norm.weight.defined()) {
    call.Check("joined", joined, {tokens, JoinedWidth(layout)});
  }
  call.CheckHeads(layout, rotary);
  return call.ops().SplitAndRotateBackward(grad, joined, layout, rotary, margins);
}

at::Tensor GatedActivation(const at::Tensor& gate_up, Activation activation, Margins margins) {
  const CheckedCall call(__func__, gate_up, 2);
  TORCH_CHECK(gate_up.size(1) % 2 == 0, "gate_up must have two halves of one width");
  return call.ops().GatedActivation(gate_up, activation, margins);
}

at::Tensor GatedActivationBackward(const at::Tensor& grad, const at::Tensor& gate_up,
                                   Activation activation, Margins margins) {
  const CheckedCall call(__func__, grad, 2);
  call.Check("gate_up", gate_up, {grad.size(0), 2 * grad.size(1)});
  return call.ops().GatedActivationBackward(grad, gate_up, activation, margins);
}

at::Tensor Dropout(const at::Tensor& x, const at::Tensor& keys, uint64_t salt, float probability) {
  const CheckedCall call(__func__, x, 2);
  call.Check("keys", keys, {x.size(0)}, at::kLong);
  TORCH_CHECK(probability >= 0 && probability < 1, "Dropout needs a probability in [0, 1)");
  return call.ops().Dropout(x, keys, salt, probability);
}

void Product(const at::Tensor& x, const Matrix& matrix, const at::Tensor& out,
             const ProductOptions& options) {
  const CheckedCall call(__func__, x, 2, CheckedCall::kAny);
  const int64_t outputs = options.backward ? ColumnsOf(matrix) : RowsOf(matrix);
  const auto check_side = [&](const char* name, const Matrix& side, int64_t depth) {
    options.backward ? call.CheckMatrix(name, side, depth, outputs)
                     : call.CheckMatrix(name, side, outputs, depth);
  };
  check_side("the matrix", matrix, x.size(1));
  call.CheckKind("out", out, {x.size(0), outputs}, IsFloat32(out) ? at::kFloat : x.scalar_type());
  TORCH_CHECK(out.stride(1) == 1 || outputs == 1, "Product: each row of out must be contiguous");
  call.CheckIfGiven("the bias", options.bias, {outputs});
  if (const at::Tensor& low_rank = options.low_rank; low_rank.defined()) {
    call.CheckKind("low_rank", low_rank, {x.size(0), low_rank.size(1)}, out.scalar_type());
    check_side("the factor", options.factor, low_rank.size(1));
  }
  call.ops().Product(x, matrix, out, options);
}

void Dequantize(const QuantizedMatrix& matrix, const at::Tensor& out) {
  const CheckedCall call(__func__, out, 2, CheckedCall::kRowsApart);
  call.CheckQuantized(matrix, out.size(0), out.size(1));
  call.ops().Dequantize(matrix, out);
}

at::Tensor GatedWithLowRank(const at::Tensor& gate_up, Activation activation, const at::Tensor& a,
                            int ranks, Margins margins) {
  const CheckedCall call(__func__, gate_up, 2);
  call.CheckApart("a", a, {std::max<int64_t>(a.size(0), ranks), gate_up.size(1) / 2},
                  gate_up.scalar_type());
  call.CheckRoom(margins, a.size(0));
  return call.ops().GatedWithLowRank(gate_up, activation, a, ranks, margins);
}

void LowRankBackward(const at::Tensor& grad, const LowRankSite& site, const at::Tensor& out) {
  const CheckedCall call(__func__, grad, 2, CheckedCall::kRowsApart);
  call.CheckSite(site, grad.size(1));
  call.CheckApart("out", out, {grad.size(0), site.b.size(1)}, grad.scalar_type());
  call.ops().LowRankBackward(grad, site, out);
}

at::Tensor GatedLowRankBackward(const at::Tensor& grad, const at::Tensor& gate_up,
                                Activation activation, const LowRankSite& site, Margins margins) {
  const CheckedCall call(__func__, grad, 2);
  call.Check("gate_up", gate_up, {grad.size(0), 2 * grad.size(1)});
  call.CheckSite(site, gate_up.size(1));
  call.CheckRoom(margins, site.b.size(1));
  return call.ops().GatedLowRankBackward(grad, gate_up, activation, site, margins);
}

at::Tensor LowRankByRow(const at::Tensor& x, const FactorTable& table, const at::Tensor& adapters,
                        int64_t outputs) {
  const CheckedCall call(__func__, x, 2, CheckedCall::kRowsApart);
  call.Check("adapters", adapters, {x.size(0)}, at::kInt);
  call.Check("addresses", table.addresses, {std::ssize(table.factors), 5}, at::kLong);
  for (const auto& [a, b] : table.factors) {
    if (!a.defined()) continue;
    call.CheckKind("a", a, {a.size(0), x.size(1)}, x.scalar_type());
    call.CheckKind("b", b, {outputs, a.size(0)}, x.scalar_type());
    TORCH_CHECK(a.stride(1) == 1 && b.stride(1) == 1, "LowRankByRow: rows must be contiguous");
  }
  return call.ops().LowRankByRow(x, table, adapters, outputs);
}

void AddQuantizedProduct(const at::Tensor& x, const QuantizedMatrix& matrix,
                         const at::Tensor& sum) {
  const CheckedCall call(__func__, x, 2, CheckedCall::kRowsApart);
  call.CheckQuantized(matrix, matrix.rows(), x.size(1));
  call.CheckKind("sum", sum, {x.size(0), matrix.rows()}, x.scalar_type());
  TORCH_CHECK(sum.stride(1) == 1, "AddQuantizedProduct: each row of sum must be contiguous");
  call.ops().AddQuantizedProduct(x, matrix, sum);
}

at::Tensor ExpertProduct(const at::Tensor& x, const Experts& experts, const at::Tensor& ends,
                         ExpertPass pass, const at::Tensor& rows) {
  const CheckedCall call(__func__, x, 2, CheckedCall::kRowsApart);
  const int64_t outputs = experts.count * experts.outputs(), inputs = experts.inputs();
  call.CheckKind("x", x, {x.size(0), pass == ExpertPass::kBackward ? experts.outputs() : inputs},
                 x.scalar_type());
  if (rows.defined()) call.Check("rows", rows, {rows.size(0)}, at::kLong);
  call.Check("ends", ends, {experts.count}, at::kInt);
  experts.packed.empty() ? call.CheckMatrix("the experts", experts.All(), outputs, inputs)
                         : call.CheckMatrix("an expert", experts.Of(0), experts.outputs(), inputs);
  return call.ops().ExpertProduct(x, experts, ends, pass, rows);
}

Routing Route(const at::Tensor& logits, const RouteOptions& options) {
  const CheckedCall call(__func__, logits, 2);
  call.Check("logits", logits, logits.sizes(), at::kFloat);
  const int count = options.count;
  TORCH_CHECK(count > 0 && count <= logits.size(1), "Route cannot choose ", count, " experts");
  for (const at::Tensor& numbers : {options.given, options.record}) {
    if (!numbers.defined()) continue;
    call.CheckApart("the choice", numbers, {logits.size(0), count},
                    numbers.element_size() == 1 ? at::kByte : at::kShort);
  }
  return call.ops().Route(logits, options);
}

at::Tensor RouteBackward(const PairInputs& pairs, const at::Tensor& logits, const Routing& routing,
                         const at::Tensor& weights, bool renormalize) {
  const CheckedCall call(__func__, pairs.grad_gated, 2);
  call.Check("gate_up", pairs.gate_up, {routing.places.numel(), 2 * pairs.grad_gated.size(1)});
  call.Check("grad_gated", pairs.grad_gated, {pairs.gate_up.size(0), pairs.grad_gated.size(1)});
  call.Check("logits", logits, {routing.places.size(0), logits.size(1)}, at::kFloat);
  call.Check("weights", weights, routing.places.sizes(), at::kFloat);
  return call.ops().RouteBackward(pairs, logits, routing, weights, renormalize);
}

at::Tensor CollectPairs(const at::Tensor& x, const at::Tensor& places, const at::Tensor& weights) {
  const CheckedCall call(__func__, x, 2);
  call.Check("places", places, {x.size(0) / places.size(1), places.size(1)}, at::kLong);
  call.Check("weights", weights, places.sizes(), at::kFloat);
  return call.ops().CollectPairs(x, places, weights);
}

at::Tensor DeltaNetStep(const at::Tensor& joined, const DeltaNetWeights& weights,
                        const DeltaStates& states, const at::Tensor& sources,
                        const at::Tensor& targets, Margins margins) {
  const CheckedCall call(__func__, joined, 2);
  const int64_t rows = joined.size(0), slots = states.matrices.size(0), heads = weights.value_heads;
  TORCH_CHECK(heads % weights.key_heads == 0, "key_heads must divide value_heads");
  call.Check("joined", joined, {rows, weights.columns()});
  call.Check("convolution", weights.convolution, {weights.history() + 1, weights.channels()},
             at::kFloat);
  call.Check("rate", weights.rate, {heads}, at::kFloat);
  call.Check("bias", weights.bias, {heads}, at::kFloat);
  call.Check("norm", weights.norm, {weights.value_dim}, at::kFloat);
  call.Check("matrices", states.matrices, {slots, heads, weights.key_dim, weights.value_dim},
             at::kFloat);
  call.Check("tails", states.tails, {slots, weights.history(), weights.channels()}, at::kFloat);
  call.Check("sources", sources, {rows}, at::kInt);
  call.Check("targets", targets, {rows}, at::kInt);
  return call.ops().DeltaNetStep(joined, weights, states, sources, targets, margins);
}

Samples Sample(const at::Tensor& logits, const at::Tensor& keys, const SamplingOptions& options) {
  const CheckedCall call(__func__, logits, 2);
  call.Check("logits", logits, logits.sizes(), at::kFloat);
  call.Check("keys", keys, {logits.size(0)}, at::kLong);
  call.Check("rows", options.rows, {logits.size(0), 3}, at::kFloat);
  call.CheckBanned({.banned = options.banned}, logits.size(1));
  return call.ops().Sample(logits, keys, options);
}

TokenLogProbs FusedLogProbs(const at::Tensor& hidden, const Matrix& weight,
                            const at::Tensor& targets, const LogitOptions& options,
                            bool with_grad) {
  const CheckedCall call(__func__, hidden, 2);
  call.CheckMatrix("the weight", weight, RowsOf(weight), hidden.size(1));
  call.Check("targets", targets, {hidden.size(0)}, at::kLong);
  call.CheckBanned(options, RowsOf(weight));
  TORCH_CHECK(options.temperature > 0, "FusedLogProbs needs a temperature above 0");
  return call.ops().FusedLogProbs(hidden, weight, targets, options, with_grad);
}

int64_t LogitChunkRows(int64_t vocabulary, int bytes_per_logit, at::Device device) {
  constexpr int64_t kTileRows = 256;   // Whole tiles keep the matrix products at full speed.
  constexpr int64_t kMostRows = 4096;  // More gain nothing.
  const int64_t rows =
      LogitScratchBytes(vocabulary, device.is_cuda()) / (vocabulary * bytes_per_logit);
  return std::min(rows < kTileRows ? rows : rows - rows % kTileRows, kMostRows);
}

at::Tensor DecodeAttention(const NewTokens& tokens, const KvPages& cache,
                           const DecodeLayout& layout, const AttentionOptions& options,
                           Margins margins) {
  const CheckedCall call(__func__, tokens.joined, 2);
  const HeadLayout& heads = tokens.heads;
  const int64_t rows = tokens.joined.size(0);
  call.Check("joined", tokens.joined, {rows, JoinedWidth(heads)});
  call.CheckHeads(heads, tokens.rotary);
  call.CheckCache(cache, heads.kv_heads > 0 ? heads.kv_heads : cache.keys.size(1), heads.head_dim);
  if (heads.kv_heads > 0) call.Check("slots", tokens.slots, {rows}, at::kLong);
  TORCH_CHECK(heads.heads % cache.keys.size(1) == 0, "kv_heads must divide heads");
  call.Check("arrivals", layout.arrivals, {rows, heads.heads}, at::kInt);
  TORCH_CHECK(layout.group_size > 0, "group_size must be at least 1");
  call.Check("group_starts", layout.group_starts, {rows + 1}, at::kInt);
  call.Check("prompt_lengths", layout.prompt_lengths, {rows}, at::kInt);
  call.Check("prompt_pages", layout.prompt_pages, {rows, layout.prompt_pages.size(1)}, at::kInt);
  call.Check("own_lengths", layout.own_lengths, {rows}, at::kInt);
  call.Check("own_pages", layout.own_pages, {rows, layout.own_pages.size(1)}, at::kInt);
  return call.ops().DecodeAttention(tokens, cache, layout, options, margins);
}

AttentionOutput PackedAttention(const Qkv& qkv, const PackedPlan& plan,
                                const AttentionOptions& options, Margins margins) {
  const CheckedCall call(__func__, qkv.q, 3);
  call.CheckPacked(qkv, plan);
  AttentionOutput output = call.ops().PackedAttention(qkv, plan, options, margins);
  AttendWithinSpans(qkv, plan, options, output.out);
  return output;
}

at::Tensor AttendAfterCache(const Qkv& qkv, const KvPages& cache, const at::Tensor& slots,
                            const PackedPlan& plan, const AttentionOptions& options) {
  const at::Tensor& q = qkv.q;
  const CheckedCall call(__func__, q, 3);
  call.Check("q", q, {plan.tokens - plan.cached, q.size(1), q.size(2)});
  call.Check("k", qkv.k, {q.size(0), cache.keys.size(1), q.size(2)});
  call.Check("v", qkv.v, qkv.k.sizes());
  call.Check("slots", slots, {plan.tokens}, at::kLong);
  call.CheckCache(cache, cache.keys.size(1), q.size(2));
  call.CheckPlan(plan, cache.keys.size(1));
  TORCH_CHECK(plan.cached > 0, "AttendAfterCache needs a plan with cached rows");
  return call.ops().AttendAfterCache(qkv, cache, slots, plan, options);
}

Qkv PackedAttentionBackward(const at::Tensor& grad_out, const Qkv& qkv,
                            const AttentionOutput& output, const PackedPlan& plan,
                            const AttentionOptions& options) {
  const CheckedCall call(__func__, qkv.q, 3);
  call.CheckPacked(qkv, plan);
  call.CheckApart("grad_out", grad_out, qkv.q.sizes(), qkv.q.scalar_type());
  call.CheckApart("out", output.out, qkv.q.sizes(), qkv.q.scalar_type());
  call.Check("lse", output.lse, {qkv.q.size(1), plan.tokens}, at::kFloat);
  const at::Tensor causal = plan.spans.empty() ? grad_out : grad_out.clone();
  for (const Span& span : plan.spans) causal.narrow(0, span.begin, span.length).zero_();
  Qkv grad = call.ops().PackedAttentionBackward(causal, qkv, output, plan, options);
  AttendWithinSpansBackward(grad_out, qkv, plan, options, grad);
  return grad;
}

}  // namespace cohort::kernels
