#include "kernels/cpu/rows.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/draws.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/rows.cc"
#include <hwy/foreach_target.h>  // Before all other headers that use Highway.

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cohort::kernels::cpu::HWY_NAMESPACE {
namespace {

// Both activations are x * sigmoid(linear * x + cubic * x^3).
struct GateCurve {
  HWY_INLINE explicit GateCurve(bool is_gelu)
      : linear(All(is_gelu ? 1.5957691216f : 1)), cubic(All(is_gelu ? 0.0713548163f : 0)) {}
  HWY_INLINE Floats Sigmoid(Floats x) const {
    return All(1) / (All(1) + Exp(hn::Neg(x) * hn::MulAdd(cubic * x, x, linear)));
  }
  Floats linear, cubic;
};

class Vectorized final : public RowLoops {
 public:
  void Add(Row a, Row b, int n, Row out) const override {
    for (Place at(n); at; ++at) at.Put(at(a) + at(b), out);
  }

  float Dot(Row a, Row b, int n) const override {
    Floats sum = All(0);
    for (Place at(n); at; ++at) sum = hn::MulAdd(at(a), at(b), sum);
    return Total(sum);
  }

  void Scale(Row x, int n, float factor, Row out) const override {
    for (Place at(n); at; ++at) at.Put(at(x) * All(factor), out);
  }

  void Multiply(Row a, Row b, int n, Row out) const override {
    for (Place at(n); at; ++at) at.Put(at(a) * at(b), out);
  }

  void EndProduct(Rows sums, int rows, int n, const Ending& ending, Rows out) const override {
    const auto [scale, adds, bias] = ending;
    for (int row = 0; row < rows; ++row) {
      const Row from(static_cast<const float*>(sums[row].data)), to = out[row];
      if (!adds && !bias && n % (2 * kLanes) == 0) {
        for (int i = 0; i < n; i += 2 * kLanes) {
          Store(Load(from, i) * All(scale), to, i);
          Store(Load(from, i + kLanes) * All(scale), to, i + kLanes);
        }
        continue;
      }
      for (Place at(n); at; ++at) {
        Floats value = at(from) * All(scale);
        if (adds) value += at(to);
        if (bias) value += at(bias);
        at.Put(value, to);
      }
    }
  }

  void Normalize(Row x, const Norm& norm, int n, Row out) const override {
    const auto [weight, epsilon, offset] = norm;
    const Floats inverse = All(1 / std::sqrt(Dot(x, x, n) / n + epsilon));
    for (Place at(n); at; ++at) at.Put(at(x) * inverse * (All(offset) + at(weight)), out);
  }

  void NormalizeBackward(Row grad, Row x, const Norm& norm, Row added, int n,
                         Row out) const override {
    const auto [weight, epsilon, offset] = norm;
    Floats squares = All(0), along = All(0);
    for (Place at(n); at; ++at) {
      const Floats value = at(x);
      squares = hn::MulAdd(value, value, squares);
      along = hn::MulAdd(at(grad) * (All(offset) + at(weight)), value, along);
    }
    const float inverse = 1 / std::sqrt(Total(squares) / n + epsilon);
    const Floats pull = All(Total(along) / n * inverse * inverse);
    for (Place at(n); at; ++at) {
      const Floats value =
          hn::NegMulAdd(at(x), pull, at(grad) * (All(offset) + at(weight))) * All(inverse);
      at.Put(added ? value + at(added) : value, out);
    }
  }

  void Rotate(Row x, Row cos, Row sin, float direction, int half, Row out) const override {
    for (Place at(half); at; ++at) {
      const Floats first = at(x), second = at(x + half);
      const Floats along = at(cos), across = at(sin) * All(direction);
      at.Put(hn::NegMulAdd(second, across, first * along), out);
      at.Put(hn::MulAdd(first, across, second * along), out + half);
    }
  }

  void Gate(Row gate_up, bool is_gelu, int n, Row out) const override {
    const GateCurve curve(is_gelu);
    for (Place at(n); at; ++at) {
      const Floats x = at(gate_up);
      at.Put(x * curve.Sigmoid(x) * at(gate_up + n), out);
    }
  }

  void GateBackward(Row grad, Row gate_up, bool is_gelu, int n, Row out) const override {
    const GateCurve curve(is_gelu);
    for (Place at(n); at; ++at) {
      const Floats x = at(gate_up), up = at(gate_up + n), upstream = at(grad);
      const Floats sigmoid = curve.Sigmoid(x);
      const Floats inner = hn::MulAdd(All(3) * curve.cubic * x, x, curve.linear);
      at.Put(upstream * up * sigmoid * hn::MulAdd(x * (All(1) - sigmoid), inner, All(1)), out);
      at.Put(upstream * x * sigmoid, out + n);
    }
  }

  void ConvolveWithSilu(const float* earlier, const float* x, const float* weights, int history,
                        int n, float* out) const override {
    for (Place at(n); at; ++at) {
      Floats sum = All(0);
      for (int row = 0; row <= history; ++row)
        sum = hn::MulAdd(at(row < history ? earlier + row * n : x), at(weights + row * n), sum);
      at.Put(sum / (All(1) + Exp(hn::Neg(sum))), out);
    }
  }

  void DeltaStep(const DeltaToken& token, const float* state, int keys, int values, float* next,
                 float* out) const override {
    const auto [q, k, v, decay, beta] = token;
    // The state's columns do not meet, so a wide one goes in parts.
    constexpr int kMostValues = 256;
    float error[kMostValues];
    for (int first = 0; first < values; first += kMostValues) {
      const int n = std::min(kMostValues, values - first);
      std::copy_n(v + first, n, error);
      for (int row = 0; row < keys; ++row) {
        const Floats key = All(k[row] * decay);
        for (Place at(n); at; ++at)
          at.Put(hn::NegMulAdd(key, at(state + row * values + first), at(error)), error);
      }
      std::fill_n(out + first, n, 0.f);
      for (int row = 0; row < keys; ++row) {
        const Floats key = All(k[row] * beta), query = All(q[row]);
        for (Place at(n); at; ++at) {
          const Floats value =
              hn::MulAdd(key, at(error), at(state + row * values + first) * All(decay));
          at.Put(value, next + row * values + first);
          at.Put(hn::MulAdd(query, value, at(out + first)), out + first);
        }
      }
    }
  }

  void Drop(Row x, uint64_t key, uint32_t threshold, float factor, int n, Row out) const override {
    static_assert(std::endian::native == std::endian::little && kDropoutBits == 16);
    constexpr int kDraws = 16, kColumns = kDraws * kDropoutsPerDraw;
    for (int first = 0; first < n; first += kColumns) {
      uint64_t draws[kDraws];
      for (int i = 0; i < kDraws; ++i) draws[i] = Derive(key, first / kDropoutsPerDraw + i);
      uint16_t bits[kColumns];
      std::memcpy(bits, draws, sizeof(bits));
      for (Place at(std::min(kColumns, n - first)); at; ++at) {
        const auto dropped = LoadHalves(bits + at.index()) < hn::Set(kWords, threshold);
        at.Put(hn::IfThenZeroElse(hn::RebindMask(kFloats, dropped), at(x + first) * All(factor)),
               out + first);
      }
    }
  }
};

}  // namespace

const RowLoops* NewRowLoops() { return new Vectorized; }

}  // namespace cohort::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cohort::kernels::cpu {

HWY_EXPORT(NewRowLoops);

const RowLoops& Loops() {
  static const RowLoops* const loops = HWY_DYNAMIC_DISPATCH(NewRowLoops)();
  return *loops;
}

}  // namespace cohort::kernels::cpu
#endif
