#pragma once

#include <cmath>

#include "kernels/cpu/values.h"

namespace cohort::kernels::cpu {

// Vectorised loops over rows of n scores: attention's, and logits.
class ScoreLoops {
 public:
  virtual ~ScoreLoops() = default;

  // x becomes cap * tanh(x * factor / cap), and `slope`, if given, the derivative of tanh there.
  virtual void Softcap(float* x, int n, float factor, float cap, float* slope) const = 0;
  // Whether no x is NaN or +infinity.
  virtual bool AllBelowInfinity(const float* x, int n) const = 0;
  // x becomes x * factor, or -infinity where `banned`, if given, is set. Returns the largest.
  virtual float ScaleAndBan(float* x, const bool* banned, int n, float factor) const = 0;
  // Sets each x under `lowest` to -infinity.
  virtual void BanBelow(float* x, int n, float lowest) const = 0;
  virtual float LogSumExp(const float* x, int n) const = 0;
  // Writes exp(x - shift) and returns its sum. Adds that of exp(x - shift) * (x - shift) to
  // `moment`.
  virtual float Exponentiate(float* x, int n, float shift, double& moment) const = 0;

  // A query's softmax over the keys that it has met so far.
  struct Running {
    float top = -INFINITY;
    float sum = 0;
  };
  // These two read their rows, and write zeros to their results, up to the next whole vector.
  // Meets the keys whose scores are x * scale, and writes their weights relative to the new top.
  // Returns the factor for the earlier keys' weights.
  virtual float Weigh(const float* x, int n, float scale, Running& running, Row weights) const = 0;

  struct Query {
    float lse;
    float expected;  // The dot product of its output and that output's gradient.
  };
  // From scores x * scale and the weights' gradient: the weights, and the scores' gradient times
  // `factor` and times `slope`, if given.
  virtual void WeighBackward(const float* x, const float* grad, const float* slope, int n,
                             float scale, float factor, Query query, Row weights,
                             Row grad_scores) const = 0;
};

// For the widest vectors that the processor has.
const ScoreLoops& LoopsOfScores();

}  // namespace cohort::kernels::cpu
