#pragma once

#include <cstdint>

// Vectorised loops over rows of n floats. An output may be the same row as an input.
namespace cohort::kernels::cpu {

void Add(const float* a, const float* b, int n, float* out);
float Dot(const float* a, const float* b, int n);
void Scale(float* x, int n, float factor);

struct RowNorm {
  const float* weight;
  float epsilon, offset;
};
void Normalize(const float* x, const RowNorm& norm, int n, float* out);
void NormalizeBackward(const float* grad, const float* x, const RowNorm& norm, int n, float* out);

// Rotates the pairs (x[i], x[half + i]). A direction of -1 rotates back.
void Rotate(const float* x, const float* cos, const float* sin, float direction, int half,
            float* out);

// gate_up and its gradient hold 2n floats.
void Gate(const float* gate_up, bool is_gelu, int n, float* out);
void GateBackward(const float* grad, const float* gate_up, bool is_gelu, int n, float* out);

// `earlier` has `history` rows, and `weights` one more, for x.
void ConvolveWithSilu(const float* earlier, const float* x, const float* weights, int history,
                      int n, float* out);

struct DeltaToken {
  const float *q, *k;
  float* v;  // Overwritten.
  float decay, beta;
};
// The gated delta rule on a state of [keys, values]. `next` may be `state`.
void DeltaStep(const DeltaToken& token, const float* state, int keys, int values, float* next,
               float* out);

void Drop(const float* x, uint64_t key, uint32_t threshold, float factor, int n, float* out);

// x becomes cap * tanh(x / cap), and `slope`, if given, its derivative.
void Softcap(float* x, int n, float cap, float* slope = nullptr);
void Multiply(float* x, const float* factors, int n);

// Whether no x is NaN or +infinity.
bool AllBelowInfinity(const float* x, int n);
// x becomes x * factor, or -infinity where `banned`, if given, is set.
void ScaleAndBan(float* x, const bool* banned, int n, float factor);
// Sets each x under `lowest` to -infinity.
void BanBelow(float* x, int n, float lowest);

float Max(const float* x, int n);
// Writes exp(x - shift) and returns its sum.
float Exponentiate(const float* x, int n, float shift, float* out);
// The same in place. Also adds the sum of exp(x - shift) * (x - shift) to `moment`.
float ExponentiateWithMoment(float* x, int n, float shift, double& moment);
// grad becomes weights * (grad - expected) * factor.
void SoftmaxBackward(const float* weights, float expected, float factor, int n, float* grad);

}  // namespace cohort::kernels::cpu
