// The public ops. Each checks its arguments, because kernels trust raw pointers, and then calls the
// implementation that the backend and the device select.

#include <ATen/record_function.h>

#include <algorithm>
#include <atomic>

#include "kernels/backend.h"
#include "kernels/cpu/cpu_ops.h"
#include "kernels/cuda/cuda_ops.h"
#include "kernels/fp8.h"
#include "kernels/ops.h"
#include "kernels/packed_plan.h"
#include "kernels/pointers.h"

namespace cohort::kernels {
namespace {

std::atomic<Backend> chosen_backend = Backend::kFused;

// Checks an op's tensors against its first one, whose device and type the others share.
class Call {
 public:
  enum Strides { kContiguous, kRowsApart, kAny };

  Call(const char* op, const at::Tensor& first, int dims, Strides strides = kContiguous)
      : op_(op), first_(first) {
    if (profiled_.isActive()) profiled_.before(op);
    TORCH_CHECK(first.defined() && first.dim() == dims, op, " needs an input with ", dims,
                " dimensions");
    TORCH_CHECK(first.scalar_type() == at::kFloat || first.scalar_type() == at::kBFloat16, op,
                " takes float32 or bfloat16, not ", first.scalar_type());
    if (strides == kContiguous) Check("the input", first, first.sizes());
    if (strides == kRowsApart) CheckRows("the input", first);
  }

  void Check(const char* name, const at::Tensor& tensor, at::IntArrayRef sizes,
             at::ScalarType type) const {
    CheckKind(name, tensor, sizes, type);
    TORCH_CHECK(tensor.is_contiguous(), op_, ": ", name, " must be contiguous");
  }

  // A matrix like the first, whose rows may lie apart.
  void CheckRows(const char* name, const at::Tensor& tensor) const {
    CheckKind(name, tensor, first_.sizes(), first_.scalar_type());
    TORCH_CHECK(tensor.stride(1) == 1, op_, ": each row of ", name, " must be contiguous");
  }

  void CheckKind(const char* name, const at::Tensor& tensor, at::IntArrayRef sizes,
                 at::ScalarType type) const {
    TORCH_CHECK(tensor.defined(), op_, " needs ", name);
    TORCH_CHECK(tensor.sizes() == sizes && tensor.scalar_type() == type &&
                    tensor.device() == first_.device(),
                op_, ": ", name, " must be ", type, sizes, " on ", first_.device(), ", but is ",
                tensor.scalar_type(), tensor.sizes(), " on ", tensor.device());
  }

  void Check(const char* name, const at::Tensor& tensor, at::IntArrayRef sizes) const {
    Check(name, tensor, sizes, first_.scalar_type());
  }

  void CheckIfGiven(const char* name, const at::Tensor& tensor, at::IntArrayRef sizes) const {
    if (tensor.defined()) Check(name, tensor, sizes);
  }

  void CheckHeads(const HeadLayout& layout, const Rotary& rotary) const {
    TORCH_CHECK(layout.head_dim % 2 == 0, op_, " needs an even head_dim");
    CheckIfGiven("q_norm", layout.q_norm.weight, {layout.head_dim});
    CheckIfGiven("k_norm", layout.k_norm.weight, {layout.head_dim});
    Check("cos", rotary.cos, {first_.size(0), layout.head_dim / 2}, at::kFloat);
    Check("sin", rotary.sin, {first_.size(0), layout.head_dim / 2}, at::kFloat);
  }

  void CheckCache(const KvPages& cache, int64_t kv_heads, int64_t head_dim) const {
    TORCH_CHECK(!cache.is_fp8() || head_dim % kFp8HeadMultiple == 0, op_,
                ": an FP8 cache cannot have heads of ", head_dim);
    KvPages given = cache;
    given.ForEachTensor(cache.keys.size(0), kv_heads, head_dim, first_.scalar_type(),
                        cache.is_fp8(),
                        [&](const at::Tensor& tensor, const std::vector<int64_t>& sizes,
                            at::ScalarType type) { Check("the cache", tensor, sizes, type); });
  }

  // Its rows may lie apart.
  void CheckApart(const char* name, const at::Tensor& tensor, at::IntArrayRef sizes,
                  at::ScalarType type) const {
    CheckKind(name, tensor, sizes, type);
    TORCH_CHECK(tensor.size(0) == 0 || tensor[0].is_contiguous(), op_, ": each row of ", name,
                " must be contiguous");
  }

  void CheckSite(const LowRankSite& site, int64_t outputs) const {
    const at::ScalarType type = first_.scalar_type();
    CheckApart("low_rank", site.low_rank, {first_.size(0), site.low_rank.size(1)}, type);
    CheckApart("b", site.b, {outputs, site.b.size(1)}, type);
    TORCH_CHECK(!site.runs.empty(), op_, " needs a run of outputs");
    for (const auto& [first_output, first_rank, sum] : site.runs) {
      Check("a run's sum", sum, {sum.size(0), site.runs[0].sum.size(1)}, at::kFloat);
      TORCH_CHECK(first_output + sum.size(0) <= outputs &&
                      first_rank + sum.size(1) <= std::min(site.low_rank.size(1), site.b.size(1)),
                  op_, ": a run lies outside the site");
    }
  }

  void CheckRoom(Margins margins, int64_t columns) const {
    TORCH_CHECK(columns <= (margins.before > 0 ? margins.before : margins.after), op_,
                ": the margins are too narrow");
  }

  void CheckQuantized(const QuantizedMatrix& matrix, int64_t rows, int64_t columns) const {
    const int64_t per_byte = matrix.has_nibbles() ? 2 : 1;
    TORCH_CHECK(matrix.group > 0 && columns % per_byte == 0, op_, " needs whole bytes and groups");
    Check("table", matrix.table, {per_byte == 2 ? 16 : 256}, at::kFloat);
    Check("codes", matrix.codes, {rows, columns / per_byte}, at::kByte);
    Check("scales", matrix.scales, {rows, (columns + matrix.group - 1) / matrix.group}, at::kFloat);
  }

  void CheckMatrix(const char* name, const Matrix& matrix, int64_t rows, int64_t columns) const {
    const at::ScalarType type = first_.scalar_type();
    if (const auto* const plain = std::get_if<at::Tensor>(&matrix))
      return CheckKind(name, *plain, {rows, columns}, type);
    if (const auto* const codes = std::get_if<QuantizedMatrix>(&matrix))
      return CheckQuantized(*codes, rows, columns);
    const auto& packed = std::get<PackedMatrix>(matrix);
    CheckKind(name, packed.panels, packed.panels.sizes(), packed.is_quantized() ? at::kByte : type);
    TORCH_CHECK(packed.rows == rows && packed.columns == columns, op_, ": ", name, " must be ",
                rows, " by ", columns);
  }

  void CheckPacked(const Qkv& qkv, const PackedPlan& plan) const {
    Check("q", qkv.q, {plan.tokens, qkv.q.size(1), qkv.q.size(2)});
    Check("k", qkv.k, {plan.tokens, qkv.k.size(1), qkv.q.size(2)});
    Check("v", qkv.v, qkv.k.sizes());
    TORCH_CHECK(plan.cached == 0, op_, ": the plan has cached rows");
    CheckPlan(plan, qkv.k.size(1));
  }

  void CheckPlan(const PackedPlan& plan, int64_t kv_heads) const {
    TORCH_CHECK(first_.size(2) % 2 == 0, op_, " needs an even head_dim");
    TORCH_CHECK(plan.tables.tokens.device() == first_.device(), op_,
                ": the plan was made for another device");
    TORCH_CHECK(first_.size(1) % kv_heads == 0, op_, ": kv_heads must divide heads");
  }

  void CheckBanned(const LogitOptions& options, int64_t vocabulary) const {
    if (options.banned.defined()) Check("banned", options.banned, {vocabulary}, at::kBool);
  }

  const Ops& ops() const {
    return GetBackend() == Backend::kFused ? FusedOps(first_.device()) : ReferenceOps();
  }

 private:
  const char* op_;
  const at::Tensor& first_;
  at::RecordFunction profiled_{at::RecordScope::USER_SCOPE};
};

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
  const Call call(__func__, x, 2);
  call.CheckIfGiven("residual", residual, x.sizes());
  call.Check("the weight", norm.weight, {x.size(1)});
  return call.ops().AddRmsNorm(x, residual, norm, margins);
}

at::Tensor AddRmsNormBackward(const at::Tensor& grad_normed, const at::Tensor& grad_sum,
                              const at::Tensor& sum, const Norm& norm, Margins margins) {
  const Call call(__func__, sum, 2);
  call.CheckRows("grad_normed", grad_normed);
  if (grad_sum.defined()) call.CheckRows("grad_sum", grad_sum);
  call.Check("the weight", norm.weight, {sum.size(1)});
  return call.ops().AddRmsNormBackward(grad_normed, grad_sum, sum, norm, margins);
}

Qkv SplitAndRotate(const at::Tensor& joined, const HeadLayout& layout, const Rotary& rotary,
                   const KvPages* cache, const at::Tensor& slots) {
  const Call call(__func__, joined, 2);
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
  const Call call(__func__, grad.q, 3);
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
  const Call call(__func__, gate_up, 2);
  TORCH_CHECK(gate_up.size(1) % 2 == 0, "gate_up must have two halves of one width");
  return call.ops().GatedActivation(gate_up, activation, margins);
}

at::Tensor GatedActivationBackward(const at::Tensor& grad, const at::Tensor& gate_up,
                                   Activation activation, Margins margins) {
  const Call call(__func__, grad, 2);
  call.Check("gate_up", gate_up, {grad.size(0), 2 * grad.size(1)});
  return call.ops().GatedActivationBackward(grad, gate_up, activation, margins);
}

at::Tensor Dropout(const at::Tensor& x, const at::Tensor& keys, uint64_t salt, float probability) {
  const Call call(__func__, x, 2);
  call.Check("keys", keys, {x.size(0)}, at::kLong);
  TORCH_CHECK(probability >= 0 && probability < 1, "Dropout needs a probability in [0, 1)");
  return call.ops().Dropout(x, keys, salt, probability);
}

void Product(const at::Tensor& x, const Matrix& matrix, const at::Tensor& out,
             const ProductOptions& options) {
  const Call call(__func__, x, 2, Call::kAny);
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
  const Call call(__func__, out, 2, Call::kRowsApart);
  call.CheckQuantized(matrix, out.size(0), out.size(1));
  call.ops().Dequantize(matrix, out);
}

at::Tensor GatedWithLowRank(const at::Tensor& gate_up, Activation activation, const at::Tensor& a,
                            int ranks, Margins margins) {
  const Call call(__func__, gate_up, 2);
  call.CheckApart("a", a, {std::max<int64_t>(a.size(0), ranks), gate_up.size(1) / 2},
                  gate_up.scalar_type());
  call.CheckRoom(margins, a.size(0));
  return call.ops().GatedWithLowRank(gate_up, activation, a, ranks, margins);
}

void LowRankBackward(const at::Tensor& grad, const LowRankSite& site, const at::Tensor& out) {
  const Call call(__func__, grad, 2, Call::kRowsApart);
  call.CheckSite(site, grad.size(1));
  call.CheckApart("out", out, {grad.size(0), site.b.size(1)}, grad.scalar_type());
  call.ops().LowRankBackward(grad, site, out);
}

at::Tensor GatedLowRankBackward(const at::Tensor& grad, const at::Tensor& gate_up,
                                Activation activation, const LowRankSite& site, Margins margins) {
  const Call call(__func__, grad, 2);
  call.Check("gate_up", gate_up, {grad.size(0), 2 * grad.size(1)});
  call.CheckSite(site, gate_up.size(1));
  call.CheckRoom(margins, site.b.size(1));
  return call.ops().GatedLowRankBackward(grad, gate_up, activation, site, margins);
}

at::Tensor LowRankByRow(const at::Tensor& x, const FactorTable& table, const at::Tensor& adapters,
                        int64_t outputs) {
  const Call call(__func__, x, 2, Call::kRowsApart);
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
  const Call call(__func__, x, 2, Call::kRowsApart);
  call.CheckQuantized(matrix, matrix.rows(), x.size(1));
  call.CheckKind("sum", sum, {x.size(0), matrix.rows()}, x.scalar_type());
  TORCH_CHECK(sum.stride(1) == 1, "AddQuantizedProduct: each row of sum must be contiguous");
  call.ops().AddQuantizedProduct(x, matrix, sum);
}

at::Tensor ExpertProduct(const at::Tensor& x, const Experts& experts, const at::Tensor& ends,
                         ExpertPass pass, const at::Tensor& rows) {
  const Call call(__func__, x, 2);
  const int64_t outputs = experts.count * experts.outputs(), inputs = experts.inputs();
  call.Check("x", x, {x.size(0), pass == ExpertPass::kBackward ? experts.outputs() : inputs});
  if (rows.defined()) call.Check("rows", rows, {rows.size(0)}, at::kLong);
  call.Check("ends", ends, {experts.count}, at::kInt);
  experts.packed.empty() ? call.CheckMatrix("the experts", experts.All(), outputs, inputs)
                         : call.CheckMatrix("an expert", experts.Of(0), experts.outputs(), inputs);
  return call.ops().ExpertProduct(x, experts, ends, pass, rows);
}

Routing Route(const at::Tensor& logits, const RouteOptions& options) {
  const Call call(__func__, logits, 2);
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
  const Call call(__func__, pairs.grad_gated, 2);
  call.Check("gate_up", pairs.gate_up, {routing.places.numel(), 2 * pairs.grad_gated.size(1)});
  call.Check("grad_gated", pairs.grad_gated, {pairs.gate_up.size(0), pairs.grad_gated.size(1)});
  call.Check("logits", logits, {routing.places.size(0), logits.size(1)}, at::kFloat);
  call.Check("weights", weights, routing.places.sizes(), at::kFloat);
  return call.ops().RouteBackward(pairs, logits, routing, weights, renormalize);
}

at::Tensor CollectPairs(const at::Tensor& x, const at::Tensor& places, const at::Tensor& weights) {
  const Call call(__func__, x, 2);
  call.Check("places", places, {x.size(0) / places.size(1), places.size(1)}, at::kLong);
  call.Check("weights", weights, places.sizes(), at::kFloat);
  return call.ops().CollectPairs(x, places, weights);
}

at::Tensor DeltaNetStep(const at::Tensor& joined, const DeltaNetWeights& weights,
                        const DeltaStates& states, const at::Tensor& sources,
                        const at::Tensor& targets, Margins margins) {
  const Call call(__func__, joined, 2);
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
  const Call call(__func__, logits, 2);
  call.Check("logits", logits, logits.sizes(), at::kFloat);
  call.Check("keys", keys, {logits.size(0)}, at::kLong);
  call.Check("rows", options.rows, {logits.size(0), 3}, at::kFloat);
  call.CheckBanned({.banned = options.banned}, logits.size(1));
  return call.ops().Sample(logits, keys, options);
}

TokenLogProbs FusedLogProbs(const at::Tensor& hidden, const Matrix& weight,
                            const at::Tensor& targets, const LogitOptions& options,
                            bool with_grad) {
  const Call call(__func__, hidden, 2);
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
  const Call call(__func__, tokens.joined, 2);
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
  const Call call(__func__, qkv.q, 3);
  call.CheckPacked(qkv, plan);
  AttentionOutput output = call.ops().PackedAttention(qkv, plan, options, margins);
  AttendWithinSpans(qkv, plan, options, output.out);
  return output;
}

at::Tensor AttendAfterCache(const Qkv& qkv, const KvPages& cache, const at::Tensor& slots,
                            const PackedPlan& plan, const AttentionOptions& options) {
  const at::Tensor& q = qkv.q;
  const Call call(__func__, q, 3);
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
  const Call call(__func__, qkv.q, 3);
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
