#pragma once

#include <span>

#include "kernels/choices.h"
#include "kernels/self_check.h"
#include "kernels/synthetic.h"

// Times an op's kernels against each other on a GPU, for a moment. The usual one stays unless
// another beats it clearly, so that noise does not decide.
namespace cohort::kernels {

// Among the candidates that take this batch, of which the first is the usual one.
Provider FastestAttention(c10::Device gpu, const KernelShapes& shapes, const SyntheticGroups& batch,
                          bool training, std::span<const Provider> candidates);

// Up to how many rows AddQuantizedProduct beats dequantising the matrix first.
int MostRowsFromCodes(c10::Device gpu, int outputs, int inputs, int bits);

}  // namespace cohort::kernels
