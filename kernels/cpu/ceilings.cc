#include "kernels/cpu/ceilings.h"

#include <ATen/Parallel.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>

#include <algorithm>

#include "absl/functional/function_ref.h"
#include "absl/time/clock.h"
#include "kernels/products.h"

namespace cohort::kernels::cpu {
namespace {

double BestRate(double work, absl::FunctionRef<void()> run) {
  const absl::Time end = absl::Now() + absl::Milliseconds(150);
  absl::Duration best = absl::InfiniteDuration();
  do {
    const absl::Time began = absl::Now();
    run();
    best = std::min(best, absl::Now() - began);
  } while (absl::Now() < end);
  return work / absl::ToDoubleSeconds(best);
}

}  // namespace

Ceilings MeasureCeilings(c10::ScalarType type) {
  constexpr int64_t kSide = 768, kCopiedBytes = 256 << 20;
  const int64_t rows = kSide * at::get_num_threads();
  const at::Tensor x = at::rand({rows, kSide}).to(type);
  const at::Tensor weights = at::rand({2 * kSide, kSide}).to(type);
  const Matrix packed = Pack(weights);
  at::Tensor out = x.new_zeros({rows, 2 * kSide});
  const double flops = 2.0 * out.numel() * kSide;
  const at::Tensor from = at::ones({kCopiedBytes / 4}), to = from.clone();
  return {std::max(BestRate(flops, [&] { Product(x, packed, out); }),
                   BestRate(flops, [&] { at::mm_out(out, x, weights.t()); })),
          BestRate(2 * kCopiedBytes, [&] { to.copy_(from); })};
}

}  // namespace cohort::kernels::cpu
