#include "kernels/cpu/rows.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/draws.h"

// The loader picks the widest version that the processor has.
#ifdef __x86_64__
#define COHORT_VECTORIZED \
  [[gnu::flatten, gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#else
#define COHORT_VECTORIZED
#endif

namespace cohort::kernels::cpu {
namespace {

// Below this, Exp gives 0. Denormal weights would slow the matrix products that read them.
constexpr float kLowestExponent = -80;

// exp(x) to about one unit in the last place, in a form that compilers vectorise. It keeps NaN.
[[gnu::always_inline]] inline float Exp(float x) {
  const float bounded = x < kLowestExponent ? kLowestExponent : x > 88 ? 88 : x;
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  const float shifted = bounded * 1.44269504f + kRounder;
  const float power = shifted - kRounder;
  const float r = bounded - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2, in two parts.
  float series = 1.f / 5040;
  series = series * r + 1.f / 720;
  series = series * r + 1.f / 120;
  series = series * r + 1.f / 24;
  series = series * r + 1.f / 6;
  series = series * r + 1.f / 2;
  series = series * r + 1;
  series = series * r + 1;
  const float two_to_power =
      __builtin_bit_cast(float, (__builtin_bit_cast(uint32_t, shifted) + 127) << 23);
  return x < kLowestExponent ? 0 : series * two_to_power;
}

[[gnu::always_inline]] inline float Tanh(float x) {
  // The closed form cancels near 0, where the series is exact enough.
  const float s = x * x;
  const float series =
      x + x * s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))));
  return s < 0.08f ? series : 1 - 2 / (Exp(2 * x) + 1);
}

// Both activations are x * sigmoid(linear * x + cubic * x^3).
struct GateCurve {
  explicit GateCurve(bool is_gelu)
      : linear(is_gelu ? 1.5957691216f : 1), cubic(is_gelu ? 0.0713548163f : 0) {}
  [[gnu::always_inline]] float Sigmoid(float x) const {
    return 1 / (1 + Exp(-x * (linear + cubic * x * x)));
  }
  float linear, cubic;
};

}  // namespace

COHORT_VECTORIZED void Add(const float* a, const float* b, int n, float* out) {
#pragma omp simd
  for (int i = 0; i < n; ++i) out[i] = a[i] + b[i];
}

COHORT_VECTORIZED float Dot(const float* a, const float* b, int n) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < n; ++i) sum += a[i] * b[i];
  return sum;
}

COHORT_VECTORIZED void Scale(float* x, int n, float factor) {
#pragma omp simd
  for (int i = 0; i < n; ++i) x[i] *= factor;
}

COHORT_VECTORIZED void Normalize(const float* x, const RowNorm& norm, int n, float* out) {
  const float inverse = 1 / std::sqrt(Dot(x, x, n) / n + norm.epsilon);
  const float* const weight = norm.weight;
  const float offset = norm.offset;
#pragma omp simd
  for (int i = 0; i < n; ++i) out[i] = x[i] * inverse * (offset + weight[i]);
}

COHORT_VECTORIZED void NormalizeBackward(const float* grad, const float* x, const RowNorm& norm,
                                         int n, float* out) {
  const float* const weight = norm.weight;
  const float offset = norm.offset;
  float squares = 0;
  float along = 0;
#pragma omp simd reduction(+ : squares, along)
  for (int i = 0; i < n; ++i) {
    squares += x[i] * x[i];
    along += grad[i] * (offset + weight[i]) * x[i];
  }
  const float inverse = 1 / std::sqrt(squares / n + norm.epsilon);
  const float pull = along / n * inverse * inverse;
#pragma omp simd
  for (int i = 0; i < n; ++i) out[i] = (grad[i] * (offset + weight[i]) - x[i] * pull) * inverse;
}

COHORT_VECTORIZED void Rotate(const float* x, const float* cos, const float* sin, float direction,
                              int half, float* out) {
#pragma omp simd
  for (int i = 0; i < half; ++i) {
    const float first = x[i];
    const float second = x[half + i];
    out[i] = first * cos[i] - second * sin[i] * direction;
    out[half + i] = second * cos[i] + first * sin[i] * direction;
  }
}

COHORT_VECTORIZED void Gate(const float* gate_up, bool is_gelu, int n, float* out) {
  const GateCurve curve(is_gelu);
#pragma omp simd
  for (int i = 0; i < n; ++i) out[i] = gate_up[i] * curve.Sigmoid(gate_up[i]) * gate_up[n + i];
}

COHORT_VECTORIZED void GateBackward(const float* grad, const float* gate_up, bool is_gelu, int n,
                                    float* out) {
  const GateCurve curve(is_gelu);
#pragma omp simd
  for (int i = 0; i < n; ++i) {
    const float x = gate_up[i];
    const float sigmoid = curve.Sigmoid(x);
    const float slope =
        sigmoid * (1 + x * (1 - sigmoid) * (curve.linear + 3 * curve.cubic * x * x));
    out[i] = grad[i] * gate_up[n + i] * slope;
    out[n + i] = grad[i] * x * sigmoid;
  }
}

COHORT_VECTORIZED void ConvolveWithSilu(const float* earlier, const float* x, const float* weights,
                                        int history, int n, float* out) {
  std::fill_n(out, n, 0.f);
  for (int row = 0; row <= history; ++row, weights += n, earlier += n) {
    const float* const input = row < history ? earlier : x;
#pragma omp simd
    for (int i = 0; i < n; ++i) out[i] += input[i] * weights[i];
  }
#pragma omp simd
  for (int i = 0; i < n; ++i) out[i] /= 1 + Exp(-out[i]);
}

COHORT_VECTORIZED void DeltaStep(const DeltaToken& token, const float* state, int keys, int values,
                                 float* next, float* out) {
  float* const error = token.v;
  const float decay = token.decay;
  for (int row = 0; row < keys; ++row) {
    const float key = token.k[row] * decay;
#pragma omp simd
    for (int i = 0; i < values; ++i) error[i] -= key * state[row * values + i];
  }
  std::fill_n(out, values, 0.f);
  for (int row = 0; row < keys; ++row, state += values, next += values) {
    const float key = token.k[row] * token.beta, query = token.q[row];
#pragma omp simd
    for (int i = 0; i < values; ++i) {
      const float value = state[i] * decay + key * error[i];
      next[i] = value;
      out[i] += query * value;
    }
  }
}

COHORT_VECTORIZED void Drop(const float* x, uint64_t key, uint32_t threshold, float factor, int n,
                            float* out) {
  static_assert(std::endian::native == std::endian::little && kDropoutBits == 16);
  constexpr int kDraws = 16;
  constexpr int kColumns = kDraws * kDropoutsPerDraw;
  for (int first = 0; first < n; first += kColumns) {
    uint64_t draws[kDraws];
    for (int i = 0; i < kDraws; ++i) draws[i] = Derive(key, first / kDropoutsPerDraw + i);
    uint16_t bits[kColumns];
    __builtin_memcpy(bits, draws, sizeof(bits));
    const int count = std::min(kColumns, n - first);
#pragma omp simd
    for (int i = 0; i < count; ++i) {
      const float kept = x[first + i] * factor;
      out[first + i] = bits[i] >= threshold ? kept : 0;
    }
  }
}

COHORT_VECTORIZED void Softcap(float* x, int n, float cap, float* slope) {
#pragma omp simd
  for (int i = 0; i < n; ++i) x[i] = cap * Tanh(x[i] / cap);
  if (slope == nullptr) return;
#pragma omp simd
  for (int i = 0; i < n; ++i) slope[i] = 1 - x[i] * x[i] / (cap * cap);
}

COHORT_VECTORIZED void Multiply(float* x, const float* factors, int n) {
#pragma omp simd
  for (int i = 0; i < n; ++i) x[i] *= factors[i];
}

COHORT_VECTORIZED bool AllBelowInfinity(const float* x, int n) {
  int count = 0;
#pragma omp simd reduction(+ : count)
  for (int i = 0; i < n; ++i) count += x[i] < INFINITY;
  return count == n;
}

COHORT_VECTORIZED void ScaleAndBan(float* x, const bool* banned, int n, float factor) {
  if (banned == nullptr) return Scale(x, n, factor);
  const auto* const bytes = reinterpret_cast<const uint8_t*>(banned);  // bool does not vectorise.
#pragma omp simd
  for (int i = 0; i < n; ++i) {
    const float scaled = x[i] * factor;
    x[i] = bytes[i] != 0 ? -INFINITY : scaled;
  }
}

COHORT_VECTORIZED void BanBelow(float* x, int n, float lowest) {
#pragma omp simd
  for (int i = 0; i < n; ++i) x[i] = x[i] < lowest ? -INFINITY : x[i];
}

COHORT_VECTORIZED float Max(const float* x, int n) {
  float top = -INFINITY;
#pragma omp simd reduction(max : top)
  for (int i = 0; i < n; ++i) top = x[i] > top ? x[i] : top;
  return top;
}

COHORT_VECTORIZED float Exponentiate(const float* x, int n, float shift, float* out) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < n; ++i) {
    out[i] = Exp(x[i] - shift);
    sum += out[i];
  }
  return sum;
}

COHORT_VECTORIZED float ExponentiateWithMoment(float* x, int n, float shift, double& moment) {
  float sum = 0;
  float weighted = 0;
#pragma omp simd reduction(+ : sum, weighted)
  for (int i = 0; i < n; ++i) {
    const float exponent = x[i] - shift;
    const float value = Exp(exponent);
    x[i] = value;
    sum += value;
    weighted += value * (exponent < kLowestExponent ? 0 : exponent);
  }
  moment += weighted;
  return sum;
}

COHORT_VECTORIZED void SoftmaxBackward(const float* weights, float expected, float factor, int n,
                                       float* grad) {
#pragma omp simd
  for (int i = 0; i < n; ++i) grad[i] = weights[i] * (grad[i] - expected) * factor;
}

}  // namespace cohort::kernels::cpu
