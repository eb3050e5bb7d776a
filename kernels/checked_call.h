#pragma once

#include <ATen/record_function.h>

#include <algorithm>

#include "kernels/backend.h"
#include "kernels/fp8.h"
#include "kernels/ops.h"
#include "kernels/packed_plan.h"

namespace cohort::kernels {

// Checks an op's tensors against its first one, whose device and type the others share.
class CheckedCall {
 public:
  enum Strides { kContiguous, kRowsApart, kAny };

  CheckedCall(const char* op, const at::Tensor& first, int dims, Strides strides = kContiguous)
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

}  // namespace cohort::kernels
