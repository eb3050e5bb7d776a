#include "kernels/delta/rule.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/threshold.h>

#include <cmath>
#include <ranges>

#include "kernels/backend.h"
#include "kernels/cpu/batches.h"
#include "kernels/pointers.h"

namespace cohort::kernels {
namespace {

bool HasKernel(const at::Tensor& x) { return x.is_cpu() && GetBackend() == Backend::kFused; }

at::Tensor Times(const at::Tensor& a, const at::Tensor& b) {
  if (!HasKernel(a)) return a.bmm(b);
  at::Tensor out = Empty(a, {a.size(0), a.size(1), b.size(2)});
  cpu::MultiplyBatches(a, b, 1, /*adds=*/false, out);
  return out;
}

// Adds scale * a @ b in place.
at::Tensor AddTimes(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b,
                    float scale = 1) {
  if (!HasKernel(a)) return sum.baddbmm_(a, b, /*beta=*/1, scale);
  cpu::MultiplyBatches(a, b, scale, /*adds=*/true, sum);
  return sum;
}

// Smaller factors become 0, since their products would be denormal and slow.
at::Tensor Decay(const at::Tensor& exponent) {
  return at::threshold(exponent, -40, -INFINITY).exp_();
}

at::Tensor RowSums(const at::Tensor& x) { return x.sum(2, /*keepdim=*/true); }

// Of I + lower, for strictly lower triangular matrices whose size is a power of two. It joins the
// inverses of diagonal blocks in pairs. A series in the powers of `lower` would cancel ruinously
// where keys repeat.
at::Tensor InvertUnitLower(const at::Tensor& lower) {
  const at::Tensor index = at::arange(lower.size(1), lower.options().dtype(at::kInt));
  const at::Tensor apart = index.unsqueeze(1).bitwise_xor(index);
  at::Tensor inverse = lower.mul(apart.eq(1)).neg_().add_(apart.eq(0));
  for (int block = 2; block < lower.size(1); block *= 2) {
    const at::Tensor joining = lower.mul(apart.floor_divide(block).eq(1).to(at::kFloat));
    inverse = AddTimes(inverse.clone(), Times(inverse, joining), inverse, -1);
  }
  return inverse;
}

}  // namespace

DeltaRule::DeltaRule(const DeltaSlab& slab, DeltaInputs inputs, const at::Tensor& state)
    : slab_(slab), in_(std::move(inputs)), heads_(in_.k.size(0) / slab.chunks()) {
  const at::Tensor sums = in_.log_decay.cumsum(1), total = sums.narrow(1, -1, 1);
  between_ = Decay(sums.sub(sums.mT()).clamp_max_(0)).tril_();
  from_start_ = Decay(sums);
  to_end_ = Decay(total.sub(sums));
  over_chunk_ = Decay(total);
  overlaps_ = Times(in_.k, in_.k.mT()).mul_(between_).tril_(-1);
  scores_ = Times(in_.q, in_.k.mT()).mul_(between_);
  inverse_ = InvertUnitLower(overlaps_.mul(in_.beta));
  writes_ = Times(inverse_.mul(in_.beta.mT()), in_.v);
  reads_ = Times(inverse_.mul(in_.beta.mul(from_start_).mT()), in_.k);
  keys_at_end_ = in_.k.mul(to_end_);

  starts_ = state.new_empty({in_.k.size(0), state.size(1), state.size(2)});
  for (const DeltaSlab::Step& step : slab.steps) {
    const at::Tensor now = state.narrow(0, 0, step.count * heads_);
    Of(step, starts_).copy_(now);
    AddTimes(Of(step, writes_), Of(step, reads_), now, -1);
    AddTimes(now.mul_(Of(step, over_chunk_)), Of(step, keys_at_end_).mT(), Of(step, writes_));
  }
  output_ = AddTimes(Times(in_.q, starts_).mul_(from_start_), scores_, writes_);
}

DeltaInputs DeltaRule::Backward(const at::Tensor& grad_output, const at::Tensor& grad_state) const {
  at::Tensor grad_writes = Times(scores_.mT(), grad_output);
  // Each step reads its part, the output's gradient by its first state, and then leaves there the
  // gradient of its last.
  at::Tensor grad_ends = Times(in_.q.mul(from_start_).mT(), grad_output);
  for (const DeltaSlab::Step& step : std::views::reverse(slab_.steps)) {
    at::Tensor now = grad_state.narrow(0, 0, step.count * heads_);
    AddTimes(Of(step, grad_writes), Of(step, keys_at_end_), now);
    const at::Tensor before = Of(step, grad_ends).addcmul(now, Of(step, over_chunk_));
    Of(step, grad_ends).copy_(now);
    AddTimes(now.copy_(before), Of(step, reads_).mT(), Of(step, grad_writes), -1);
  }

  // The writes are inverse @ (beta * (v - from_start * k @ start)).
  const at::Tensor grad_sides = Times(inverse_.mT(), std::exchange(grad_writes, {}));
  const at::Tensor grad_lower = Times(grad_sides, writes_.mT()).neg_();
  const at::Tensor grad_scores = Times(grad_output, writes_.mT());
  const at::Tensor by_start = Times(grad_sides, starts_.mT()).mul_(from_start_.neg());
  const at::Tensor by_end = Times(writes_, grad_ends.mT()).mul_(to_end_);
  const at::Tensor along_start = RowSums(by_start.mul(in_.k));
  const at::Tensor along_end = RowSums(by_end.mul(in_.k));
  const at::Tensor along_state = RowSums(grad_ends.mul_(starts_).flatten(1).unsqueeze(1));
  const at::Tensor along_overlaps = grad_lower.mul(overlaps_);

  DeltaInputs grad = {
      .q = Times(grad_output, starts_.mT()).mul_(from_start_),
      .v = grad_sides.mul(in_.beta),
      .beta = RowSums(along_overlaps).add_(RowSums(grad_sides.mul(in_.v))).add_(along_start)};
  const at::Tensor along_pairs = grad_scores.mul(scores_).addcmul_(along_overlaps, in_.beta);
  const at::Tensor grad_sums = RowSums(along_pairs.sub(along_pairs.mT()))
                                   .add_(RowSums(grad.q.mul(in_.q)))
                                   .addcmul_(along_start, in_.beta)
                                   .sub_(along_end);
  grad.log_decay = grad_sums.flip(1).cumsum(1).flip(1).add_(
      along_end.sum(1, /*keepdim=*/true).addcmul_(along_state, over_chunk_));

  grad_scores.mul_(between_);
  grad_lower.mul_(between_).tril_(-1).mul_(in_.beta);
  AddTimes(grad.q, grad_scores, in_.k);
  grad.k = AddTimes(by_end.addcmul_(by_start, in_.beta), grad_scores.mT(), in_.q);
  AddTimes(grad.k, grad_lower.add(grad_lower.mT()), in_.k);
  return grad;
}

}  // namespace cohort::kernels
