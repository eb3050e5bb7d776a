#pragma once

#include <cstdint>

#include "kernels/cpu/values.h"

namespace cohort::kernels::cpu {

// Vectorised loops over rows of n values. Arithmetic is in float32. An output may be the same row
// as an input.
class RowLoops {
 public:
  virtual ~RowLoops() = default;

  virtual void Add(Row a, Row b, int n, Row out) const = 0;
  virtual float Dot(Row a, Row b, int n) const = 0;
  virtual void Scale(Row x, int n, float factor, Row out) const = 0;
  virtual void Multiply(Row a, Row b, int n, Row out) const = 0;

  struct Ending {
    float scale;
    bool adds;  // To what `out` holds.
    Row bias;   // May be null.
  };
  virtual void EndProduct(Rows sums, int rows, int n, const Ending& ending, Rows out) const = 0;

  struct Norm {
    Row weight;
    float epsilon, offset;
  };
  virtual void Normalize(Row x, const Norm& norm, int n, Row out) const = 0;
  // `added` may be null.
  virtual void NormalizeBackward(Row grad, Row x, const Norm& norm, Row added, int n,
                                 Row out) const = 0;

  // Rotates the pairs (x[i], x[half + i]). A direction of -1 rotates back.
  virtual void Rotate(Row x, Row cos, Row sin, float direction, int half, Row out) const = 0;

  // gate_up and its gradient hold 2n values.
  virtual void Gate(Row gate_up, bool is_gelu, int n, Row out) const = 0;
  virtual void GateBackward(Row grad, Row gate_up, bool is_gelu, int n, Row out) const = 0;

  // `earlier` has `history` rows, and `weights` one more, for x.
  virtual void ConvolveWithSilu(const float* earlier, const float* x, const float* weights,
                                int history, int n, float* out) const = 0;

  struct DeltaToken {
    const float *q, *k, *v;
    float decay, beta;
  };
  // The gated delta rule on a state of [keys, values]. `next` may be `state`.
  virtual void DeltaStep(const DeltaToken& token, const float* state, int keys, int values,
                         float* next, float* out) const = 0;

  virtual void Drop(Row x, uint64_t key, uint32_t threshold, float factor, int n,
                    Row out) const = 0;
};

// For the widest vectors that the processor has.
const RowLoops& Loops();

}  // namespace cohort::kernels::cpu
