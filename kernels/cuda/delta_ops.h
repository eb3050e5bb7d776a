#pragma once

#include "kernels/delta/plan.h"

// A slab of a fused DeltaPlan. Each takes the first rows of the states that it is given through it.
namespace cohort::kernels {

void FusedDeltaSlab(const DeltaSlab& slab, const at::Tensor& joined, const DeltaNetWeights& weights,
                    const DeltaStates& carried, const at::Tensor& out);

// `carried` is at the slab's start, and is not changed.
void FusedDeltaSlabBackward(const DeltaSlab& slab, const at::Tensor& joined,
                            const DeltaNetWeights& weights, const DeltaStates& carried,
                            const at::Tensor& grad_out, const DeltaStates& grad_carried,
                            const at::Tensor& grad_joined);

}  // namespace cohort::kernels
