#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

// LoRA for a batch whose rows belong to several adapters.
namespace cohort::kernels {

// One adapter's part in one product. Rows may lie apart. Both are undefined if it has no part.
struct LowRankFactors {
  at::Tensor a;  // [ranks, inputs]
  at::Tensor b;  // [outputs, ranks]
};

struct FactorTable {
  std::vector<LowRankFactors> factors;
  // FactorAddresses(factors), on their device. A captured graph follows what is written here.
  at::Tensor addresses;
};

// [adapters, 5] int64, on the CPU. Where `inputs` values fill a multiple of 16 bytes, the rows of
// each `a` must be aligned to that.
at::Tensor FactorAddresses(std::span<const LowRankFactors> factors);

// [rows, outputs]: each row of x times a' b' of its adapter, with the inner product rounded to the
// type of x. adapters: [rows] int32, where -1 gives zeros. No row reads another adapter's values,
// so one that is not finite spoils only its own rows. A CUDA graph can capture it.
at::Tensor LowRankByRow(const at::Tensor& x, const FactorTable& table, const at::Tensor& adapters,
                        int64_t outputs);

}  // namespace cohort::kernels
