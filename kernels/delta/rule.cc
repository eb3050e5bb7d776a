#include "kernels/delta/rule.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/threshold.h>

#include <cmath>
#include <ranges>

namespace cohort::kernels {
namespace {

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
    inverse = inverse.baddbmm(inverse.bmm(joining), inverse, /*beta=*/1, /*alpha=*/-1);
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
  overlaps_ = in_.k.bmm(in_.k.mT()).mul_(between_).tril_(-1);
  scores_ = in_.q.bmm(in_.k.mT()).mul_(between_);
  inverse_ = InvertUnitLower(overlaps_.mul(in_.beta));
  writes_ = inverse_.mul(in_.beta.mT()).bmm(in_.v);
  reads_ = inverse_.mul(in_.beta.mul(from_start_).mT()).bmm(in_.k);
  keys_at_end_ = in_.k.mul(to_end_);

  starts_ = state.new_empty({in_.k.size(0), state.size(1), state.size(2)});
  for (const DeltaSlab::Step& step : slab.steps) {
    const at::Tensor now = state.narrow(0, 0, step.count * heads_);
    Of(step, starts_).copy_(now);
    Of(step, writes_).baddbmm_(Of(step, reads_), now, /*beta=*/1, /*alpha=*/-1);
    now.mul_(Of(step, over_chunk_)).baddbmm_(Of(step, keys_at_end_).mT(), Of(step, writes_));
  }
  output_ = in_.q.bmm(starts_).mul_(from_start_).baddbmm_(scores_, writes_);
}

DeltaInputs DeltaRule::Backward(const at::Tensor& grad_output, const at::Tensor& grad_state) const {
  at::Tensor grad_writes = scores_.mT().bmm(grad_output);
  // Each step reads its part, the output's gradient by its first state, and then leaves there the
  // gradient of its last.
  at::Tensor grad_ends = in_.q.mul(from_start_).mT().bmm(grad_output);
  for (const DeltaSlab::Step& step : std::views::reverse(slab_.steps)) {
    at::Tensor now = grad_state.narrow(0, 0, step.count * heads_);
    Of(step, grad_writes).baddbmm_(Of(step, keys_at_end_), now);
    const at::Tensor before = Of(step, grad_ends).addcmul(now, Of(step, over_chunk_));
    Of(step, grad_ends).copy_(now);
    at::baddbmm_out(now, before, Of(step, reads_).mT(), Of(step, grad_writes), /*beta=*/1,
                    /*alpha=*/-1);
  }

  // The writes are inverse @ (beta * (v - from_start * k @ start)).
  const at::Tensor grad_sides = inverse_.mT().bmm(std::exchange(grad_writes, {}));
  const at::Tensor grad_lower = grad_sides.bmm(writes_.mT()).neg_();
  const at::Tensor grad_scores = grad_output.bmm(writes_.mT());
  const at::Tensor by_start = grad_sides.bmm(starts_.mT()).mul_(from_start_.neg());
  const at::Tensor by_end = writes_.bmm(grad_ends.mT()).mul_(to_end_);
  const at::Tensor along_start = RowSums(by_start.mul(in_.k));
  const at::Tensor along_end = RowSums(by_end.mul(in_.k));
  const at::Tensor along_state = RowSums(grad_ends.mul_(starts_).flatten(1).unsqueeze(1));
  const at::Tensor along_overlaps = grad_lower.mul(overlaps_);

  DeltaInputs grad = {
      .q = grad_output.bmm(starts_.mT()).mul_(from_start_),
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
  grad.q.baddbmm_(grad_scores, in_.k);
  grad.k = by_end.addcmul_(by_start, in_.beta)
               .baddbmm_(grad_scores.mT(), in_.q)
               .baddbmm_(grad_lower.add(grad_lower.mT()), in_.k);
  return grad;
}

}  // namespace cohort::kernels
