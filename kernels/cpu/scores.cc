#include "kernels/cpu/scores.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/scores.cc"
#include <hwy/foreach_target.h>  // Before all other headers that use Highway.

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cohort::kernels::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE Floats Tanh(Floats x) {
  // The closed form cancels near 0, where the series is exact enough.
  const Floats s = x * x;
  Floats series = All(62.f / 2835);
#pragma GCC unroll 3
  for (const float term : {-17.f / 315, 2.f / 15, -1.f / 3})
    series = hn::MulAdd(series, s, All(term));
  return hn::IfThenElse(s < All(0.08f), hn::MulAdd(x * s, series, x),
                        All(1) - All(2) / (Exp(x + x) + All(1)));
}

// The vector at i, of a row that may be read past its n values.
HWY_INLINE Floats Within(const float* x, int i, int n, float rest) {
  const Floats all = hn::LoadU(kFloats, x + i);
  return i + kLanes <= n ? all : hn::IfThenElse(hn::FirstN(kFloats, n - i), all, All(rest));
}

class Vectorized final : public ScoreLoops {
 public:
  void Softcap(float* x, int n, float factor, float cap, float* slope) const override {
    for (Place at(n); at; ++at) {
      const Floats tanh = Tanh(at(x) * All(factor) / All(cap));
      at.Put(tanh * All(cap), x);
      if (slope != nullptr) at.Put(hn::NegMulAdd(tanh, tanh, All(1)), slope);
    }
  }

  bool AllBelowInfinity(const float* x, int n) const override {
    auto all = hn::FirstN(kFloats, kLanes);
    for (Place at(n); at; ++at) all = hn::And(all, at(x) < All(INFINITY));
    return hn::AllTrue(kFloats, all);
  }

  float ScaleAndBan(float* x, const bool* banned, int n, float factor) const override {
    constexpr hn::Rebind<uint8_t, hn::ScalableTag<float>> kBytes;
    Floats top = All(-INFINITY);
    for (Place at(n); at; ++at) {
      Floats value = at(x, -INFINITY) * All(factor);
      if (banned != nullptr) {
        const auto* flags = reinterpret_cast<const uint8_t*>(banned) + at.index();
        uint8_t end[kLanes] = {};
        if (n - at.index() < kLanes)
          flags = std::copy_n(flags, n - at.index(), end) - (n - at.index());
        const auto allowed = hn::PromoteTo(kWords, hn::LoadU(kBytes, flags)) == hn::Zero(kWords);
        value = hn::IfThenElse(hn::RebindMask(kFloats, allowed), value, All(-INFINITY));
      }
      at.Put(value, x);
      top = hn::Max(value, top);
    }
    return Largest(top);
  }

  void BanBelow(float* x, int n, float lowest) const override {
    for (Place at(n); at; ++at) {
      const Floats value = at(x);
      at.Put(hn::IfThenElse(value < All(lowest), All(-INFINITY), value), x);
    }
  }

  float LogSumExp(const float* x, int n) const override {
    Floats tops = All(-INFINITY), sum = All(0);
    for (Place at(n); at; ++at) tops = hn::Max(at(x, -INFINITY), tops);
    const float top = Largest(tops);
    if (top == -INFINITY) return top;
    for (Place at(n); at; ++at) sum += Exp(at(x, -INFINITY) - All(top));
    return top + std::log(Total(sum));
  }

  float Exponentiate(float* x, int n, float shift, double& moment) const override {
    Floats sum = All(0), weighted = All(0);
    for (Place at(n); at; ++at) {
      const Floats exponent = at(x, -INFINITY) - All(shift), value = Exp(exponent);
      at.Put(value, x);
      sum += value;
      weighted = hn::MulAdd(value, hn::Max(All(kLowestExponent), exponent), weighted);
    }
    moment += Total(weighted);
    return Total(sum);
  }

  float Weigh(const float* x, int n, float scale, Running& running, Row weights) const override {
    Floats tops = All(-INFINITY), sum = All(0);
    for (int i = 0; i < n; i += kLanes) tops = hn::Max(Within(x, i, n, -INFINITY), tops);
    const Floats before = All(running.top);
    const Floats top = hn::Max(hn::MaxOfLanes(kFloats, tops) * All(scale), before);
    for (int i = 0; i < n; i += kLanes) {
      const Floats weight = Exp(hn::MulSub(Within(x, i, n, -INFINITY), All(scale), top));
      Store(weight, weights, i);
      sum += weight;
    }
    const float factor = hn::GetLane(Exp(before - top));
    running = {hn::GetLane(top), running.sum * factor + Total(sum)};
    return factor;
  }

  void WeighBackward(const float* x, const float* grad, const float* slope, int n, float scale,
                     float factor, Query query, Row weights, Row grad_scores) const override {
    for (int i = 0; i < n; i += kLanes) {
      const Floats weight = Exp(hn::MulSub(Within(x, i, n, -INFINITY), All(scale), All(query.lse)));
      Floats flow = weight * (Within(grad, i, n, 0) - All(query.expected)) * All(factor);
      if (slope != nullptr) flow *= Within(slope, i, n, 0);
      Store(weight, weights, i);
      Store(flow, grad_scores, i);
    }
  }
};

}  // namespace

const ScoreLoops* NewScoreLoops() { return new Vectorized; }

}  // namespace cohort::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cohort::kernels::cpu {

HWY_EXPORT(NewScoreLoops);

const ScoreLoops& LoopsOfScores() {
  static const ScoreLoops* const loops = HWY_DYNAMIC_DISPATCH(NewScoreLoops)();
  return *loops;
}

}  // namespace cohort::kernels::cpu
#endif
