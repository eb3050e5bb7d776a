#pragma once

#include "kernels/cuda/decode_attention.cuh"
#include "kernels/cuda/delta_slab.cuh"
#include "kernels/cuda/delta_step.cuh"
#include "kernels/cuda/dequantize.cuh"
#include "kernels/cuda/elementwise.cuh"
#include "kernels/cuda/grouped_product.cuh"
#include "kernels/cuda/library_passes.cuh"
#include "kernels/cuda/log_probs.cuh"
#include "kernels/cuda/low_rank.cuh"
#include "kernels/cuda/norm.cuh"
#include "kernels/cuda/packed_attention.cuh"
#include "kernels/cuda/product.cuh"
#include "kernels/cuda/rotary.cuh"
#include "kernels/cuda/routing.cuh"
#include "kernels/cuda/row_adapters.cuh"
#include "kernels/cuda/sample.cuh"
#include "kernels/cuda/simple_decode.cuh"

namespace cohort::kernels::cuda {
namespace {

void RunAny(const KernelCall& call, Stream stream) {
  std::visit([stream](const auto& arguments) { Run(arguments, stream); }, call);
}

}  // namespace
}  // namespace cohort::kernels::cuda
