// All that surrounds the delta rule, a slab at a time, so that its float32 temporaries are bounded.

#include <ATen/ops/cat.h>
#include <ATen/ops/sigmoid.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/softplus.h>

#include <cmath>
#include <optional>
#include <ranges>

#include "kernels/cuda/delta_ops.h"
#include "kernels/delta/rule.h"
#include "kernels/scratch.h"

namespace cohort::kernels {
namespace {

DeltaStates ZeroStates(const DeltaNetWeights& weights, int64_t count) {
  return {weights.norm.new_zeros({count, weights.value_heads, weights.key_dim, weights.value_dim}),
          weights.norm.new_zeros({count, weights.history(), weights.channels()})};
}

DeltaStates Gather(const DeltaStates& states, const at::Tensor& slots) {
  return {states.matrices.index_select(0, slots), states.tails.index_select(0, slots)};
}

DeltaStates CopyOfFirst(const DeltaStates& states, int count) {
  return {states.matrices.narrow(0, 0, count).clone(), states.tails.narrow(0, 0, count).clone()};
}

// Scales x so that its last dimension's `factor` * sum of squares is 1.
struct Normalized {
  Normalized(const at::Tensor& x, double factor, double epsilon)
      : factor(factor),
        inverse(x.square().sum(-1, /*keepdim=*/true).mul_(factor).add_(epsilon).rsqrt_()),
        unit(x.mul(inverse)) {}

  at::Tensor Backward(const at::Tensor& grad) const {
    return grad.addcmul(unit, grad.mul(unit).sum(-1, /*keepdim=*/true), -factor).mul_(inverse);
  }

  double factor;
  at::Tensor inverse, unit;
};

// Tensors are [chunks, length, ...] unless the rule has them.
class SlabPass {
 public:
  // Advances the first rows of `carried`.
  SlabPass(const DeltaSlab& slab, const at::Tensor& joined, const DeltaNetWeights& weights,
           const DeltaStates& carried)
      : slab_(slab),
        weights_(weights),
        rows_(joined.index_select(0, slab.rows).to(at::kFloat).unflatten(0, {slab.chunks(), -1})),
        convolved_(Convolve(carried.tails.narrow(0, 0, slab.runs()))),
        rule_(slab, Inputs(), carried.matrices.narrow(0, 0, slab.runs()).flatten(0, 1)),
        output_(ByRow(rule_.output()), 1.0 / weights.value_dim, weights.epsilon) {}

  void Forward(const at::Tensor& out) const {
    Scatter(output_.unit.mul(weights_.norm).flatten(2).mul_(at::silu(Z(rows_))), out);
  }

  // Takes the first rows of `grad_carried` back to the slab's start.
  void Backward(const at::Tensor& grad_out, const DeltaStates& grad_carried,
                const at::Tensor& grad_joined) const {
    const at::Tensor grad_rows = rows_.new_zeros(rows_.sizes());
    const DeltaInputs grad =
        rule_.Backward(GateBackward(grad_out, grad_rows),
                       grad_carried.matrices.narrow(0, 0, slab_.runs()).flatten(0, 1));
    B(grad_rows).copy_(ByRow(grad.beta).squeeze(3)).mul_(beta_).mul_(beta_.neg().add_(1));
    A(grad_rows)
        .copy_(ByRow(grad.log_decay).squeeze(3))
        .mul_(A(rows_).add(weights_.bias).sigmoid_())
        .mul_(Valid().mul(weights_.rate).neg_());
    ConvolveBackward(at::silu_backward(MixedGradient(grad), convolved_),
                     grad_carried.tails.narrow(0, 0, slab_.runs()), Channels(grad_rows));
    Scatter(Own(grad_rows), grad_joined);
  }

 private:
  // Parts of a tensor like `rows_`.
  at::Tensor Channels(const at::Tensor& x) const { return x.narrow(2, 0, weights_.channels()); }
  at::Tensor Own(const at::Tensor& x) const { return x.slice(1, weights_.history()); }
  at::Tensor Z(const at::Tensor& x) const {
    return Own(x).narrow(2, weights_.channels(), weights_.values());
  }
  at::Tensor B(const at::Tensor& x) const {
    return Own(x).narrow(2, -2 * weights_.value_heads, weights_.value_heads);
  }
  at::Tensor A(const at::Tensor& x) const { return Own(x).slice(2, -weights_.value_heads); }
  at::Tensor Valid() const { return slab_.valid.unsqueeze(2); }

  // From [chunks, length, heads, width] to the rule's layout, and back.
  at::Tensor ByHead(const at::Tensor& x) const {
    const int64_t repeats = weights_.value_heads / x.size(2);
    return x.transpose(1, 2).unsqueeze(2).expand({-1, -1, repeats, -1, -1}).flatten(0, 2);
  }
  at::Tensor ByRow(const at::Tensor& x) const {
    return x.unflatten(0, {slab_.chunks(), -1}).transpose(1, 2);
  }

  void Scatter(const at::Tensor& x, const at::Tensor& all) const {
    all.index_copy_(0, slab_.own_rows,
                    x.flatten(0, 1).index_select(0, slab_.places).to(all.scalar_type()));
  }

  at::Tensor Convolve(const at::Tensor& tails) const {
    const at::Tensor x = Channels(rows_);
    x.narrow(0, 0, slab_.runs()).narrow(1, 0, weights_.history()).copy_(tails);
    tails.flatten(0, 1).copy_(x.flatten(0, 1).index_select(0, slab_.tails));
    at::Tensor sum = x.narrow(1, 0, slab_.length).mul(weights_.convolution[0]);
    for (int i = 1; i <= weights_.history(); ++i)
      sum.addcmul_(x.narrow(1, i, slab_.length), weights_.convolution[i]);
    return sum;
  }

  void ConvolveBackward(const at::Tensor& grad, const at::Tensor& grad_tails,
                        const at::Tensor& grad_x) const {
    const int history = weights_.history();
    for (int i = 0; i <= history; ++i)
      grad_x.narrow(1, i, slab_.length).addcmul_(grad, weights_.convolution[i]);
    grad_x.flatten(0, 1).index_add_(0, slab_.tails, grad_tails.flatten(0, 1));
    const at::Tensor earlier = grad_x.narrow(1, 0, history);
    grad_x.slice(1, -history).index_add_(0, slab_.previous, earlier.slice(0, slab_.runs()).clone());
    grad_tails.copy_(earlier.narrow(0, 0, slab_.runs()));
  }

  DeltaInputs Inputs() {
    const at::Tensor mixed = at::silu(convolved_);
    const at::Tensor both = mixed.narrow(2, 0, 2 * weights_.keys());
    keys_.emplace(both.unflatten(2, {-1, weights_.key_dim}), 1, kDeltaKeyEpsilon);
    const std::vector<at::Tensor> halves = keys_->unit.chunk(2, 2);
    beta_ = at::sigmoid(B(rows_)).mul_(Valid());
    const at::Tensor log_decay =
        at::softplus(A(rows_).add(weights_.bias)).mul_(Valid().mul(weights_.rate).neg_());
    return {ByHead(halves[0].mul(QueryScale())), ByHead(halves[1]),
            ByHead(mixed.slice(2, both.size(2)).unflatten(2, {-1, weights_.value_dim})),
            ByHead(beta_.unsqueeze(3)), ByHead(log_decay.unsqueeze(3))};
  }

  at::Tensor MixedGradient(const DeltaInputs& grad) const {
    const auto shared = [&](const at::Tensor& x) {
      return ByRow(x.unflatten(0, {-1, weights_.value_heads / weights_.key_heads}).sum(1));
    };
    const at::Tensor both = at::cat({shared(grad.q).mul_(QueryScale()), shared(grad.k)}, 2);
    return at::cat({keys_->Backward(both).flatten(2), ByRow(grad.v).flatten(2)}, 2);
  }

  // Writes the gradient of z, and returns that of the rule's output.
  at::Tensor GateBackward(const at::Tensor& grad_out, const at::Tensor& grad_rows) const {
    const at::Tensor own = slab_.rows.view({slab_.chunks(), -1}).slice(1, weights_.history());
    const at::Tensor grad = grad_out.index_select(0, own.flatten())
                                .to(at::kFloat)
                                .view(output_.unit.sizes())
                                .mul_(Valid().unsqueeze(3).mul(weights_.norm));
    Z(grad_rows).copy_(at::silu_backward(grad.mul(output_.unit).flatten(2), Z(rows_)));
    grad.flatten(2).mul_(at::silu(Z(rows_)));
    return ByHead(output_.Backward(grad));
  }

  double QueryScale() const { return 1 / std::sqrt(weights_.key_dim); }

  const DeltaSlab& slab_;
  const DeltaNetWeights& weights_;
  const at::Tensor rows_;  // [chunks, history + length, columns]
  const at::Tensor convolved_;
  std::optional<Normalized> keys_;  // The queries too.
  at::Tensor beta_;
  const DeltaRule rule_;
  const Normalized output_;
};

}  // namespace

at::Tensor DeltaNet(const at::Tensor& joined, const DeltaNetWeights& weights, const DeltaPlan& plan,
                    const DeltaStates* states, DeltaTape* tape, Margins margins) {
  TORCH_CHECK(joined.size(0) == plan.tokens && plan.history == weights.history(),
              "DeltaNet: the plan was made for other rows or weights");
  const DeltaStates slots = states != nullptr ? *states : ZeroStates(weights, plan.slots);
  if (tape != nullptr) *tape = {slots};
  at::Tensor out = EmptyRows(joined, joined.size(0), weights.values(), margins);
  for (const DeltaBatch& batch : plan.batches) {
    const DeltaStates carried = Gather(slots, batch.sources);
    for (const DeltaSlab& slab : batch.slabs) {
      if (tape != nullptr && &slab != &batch.slabs.front())
        tape->carried.push_back(CopyOfFirst(carried, slab.runs()));
      plan.fused ? FusedDeltaSlab(slab, joined, weights, carried, out)
                 : SlabPass(slab, joined, weights, carried).Forward(out);
    }
    for (int i = 0; i < std::ssize(batch.runs); ++i) {
      if (batch.runs[i].target == 0) continue;
      slots.matrices[batch.runs[i].target].copy_(carried.matrices[i]);
      slots.tails[batch.runs[i].target].copy_(carried.tails[i]);
    }
  }
  return out;
}

at::Tensor DeltaNetBackward(const at::Tensor& grad, const at::Tensor& joined,
                            const DeltaNetWeights& weights, const DeltaPlan& plan,
                            const DeltaTape& tape, Margins margins) {
  at::Tensor grad_joined = EmptyRows(joined, joined.size(0), joined.size(1), margins);
  const DeltaStates grad_slots = ZeroStates(weights, plan.slots);
  auto kept = tape.carried.rbegin();
  for (const DeltaBatch& batch : std::views::reverse(plan.batches)) {
    const DeltaStates grad_carried = Gather(grad_slots, batch.targets);
    for (const DeltaSlab& slab : std::views::reverse(batch.slabs)) {
      const bool is_first = &slab == &batch.slabs.front();
      const DeltaStates carried = is_first ? Gather(tape.slots, batch.sources) : *kept++;
      if (plan.fused) {
        FusedDeltaSlabBackward(slab, joined, weights, carried, grad, grad_carried, grad_joined);
      } else {
        SlabPass(slab, joined, weights, is_first ? carried : CopyOfFirst(carried, slab.runs()))
            .Backward(grad, grad_carried, grad_joined);
      }
    }
    // One at a time, since a GPU would add them in no fixed order.
    for (int i = 0; i < std::ssize(batch.runs); ++i) {
      if (batch.runs[i].source == 0) continue;
      grad_slots.matrices[batch.runs[i].source].add_(grad_carried.matrices[i]);
      grad_slots.tails[batch.runs[i].source].add_(grad_carried.tails[i]);
    }
  }
  return grad_joined;
}

}  // namespace cohort::kernels
