#include "kernels/timing.h"

#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAGuard.h>

#include <cmath>
#include <functional>

#include "kernels/cuda/cuda_ops.h"
#include "kernels/cuda/library_attention.h"

namespace cohort::kernels {
namespace {

constexpr double kClearWin = 0.95;
constexpr int kTimedRuns = 3;
constexpr Margins kUsualMargins = {.after = 64};  // So that a step can use cuDNN's plans again.
constexpr int kFewestRowsFromCodes = 8, kMostRowsFromCodes = 256;

class Stopwatch {
 public:
  explicit Stopwatch(c10::Device gpu) : guard_(gpu) {
    const int64_t cache = GpuAttribute(cudaDevAttrL2CacheSize, gpu);
    filler_ = at::empty({2 * cache}, at::device(gpu).dtype(at::kByte));
  }

  // The best of a few runs, after one that loads the code.
  double Milliseconds(const std::function<void()>& work) const {
    work();
    double best = INFINITY;
    for (int run = 0; run < kTimedRuns; ++run) {
      // As in a step, the inputs are then not in the cache, and the host is ahead of the card.
      filler_.zero_();
      c10::cuda::CUDAEvent begin(cudaEventDefault), end(cudaEventDefault);
      begin.record();
      work();
      end.record();
      end.synchronize();
      best = std::min<double>(best, begin.elapsed_time(end));
    }
    return best;
  }

 private:
  const c10::cuda::CUDAGuard guard_;
  at::Tensor filler_;
};

at::Tensor NormalOn(c10::Device gpu, at::IntArrayRef sizes, at::ScalarType type = at::kBFloat16) {
  return at::empty(sizes, at::device(gpu).dtype(type)).normal_();
}

}  // namespace

Provider FastestAttention(c10::Device gpu, const KernelShapes& shapes, const SyntheticGroups& batch,
                          bool training, std::span<const Provider> candidates) {
  const auto plan = PlanPackedAttention(batch.Segments(), gpu, training);
  const auto heads = [&](int count) {
    return NormalOn(gpu, {batch.Tokens(), count, shapes.head_dim});
  };
  const Qkv qkv = {heads(shapes.heads), heads(shapes.kv_heads), heads(shapes.kv_heads)};
  const AttentionOptions options = {1 / std::sqrt(static_cast<float>(shapes.head_dim)),
                                    shapes.attention_softcap};
  std::vector<Provider> suited;
  for (const Provider provider : candidates) {
    const LibraryAttention attention(provider, qkv, *plan, options,
                                     Stride(qkv.q) + kUsualMargins.total());
    if (attention.Suits(/*backward=*/false) && (!training || attention.Suits(/*backward=*/true)))
      suited.push_back(provider);
  }
  Provider fastest = suited.at(0);
  if (suited.size() == 1) return fastest;
  const Stopwatch stopwatch(gpu);
  double to_beat = INFINITY;
  for (const Provider provider : suited) {
    const Choices choices = Choices::Only(provider);
    const CudaOps ops(choices);
    const double time = stopwatch.Milliseconds([&] {
      const AttentionOutput output = ops.PackedAttention(qkv, *plan, options, kUsualMargins);
      if (training) ops.PackedAttentionBackward(output.out, qkv, output, *plan, options);
    });
    if (time >= to_beat) continue;
    fastest = provider;
    to_beat = kClearWin * time;
  }
  return fastest;
}

int MostRowsFromCodes(c10::Device gpu, int outputs, int inputs, int bits) {
  constexpr int kGroup = 64;
  const QuantizedMatrix matrix = {
      at::empty({outputs, inputs * bits / 8}, at::device(gpu).dtype(at::kByte)).random_(),
      NormalOn(gpu, {outputs, (inputs + kGroup - 1) / kGroup}, at::kFloat),
      NormalOn(gpu, {1 << bits}, at::kFloat), kGroup};
  const Stopwatch stopwatch(gpu);
  const auto codes_against_values = [&](int rows) {
    const at::Tensor x = NormalOn(gpu, {rows, inputs}), sum = NormalOn(gpu, {rows, outputs});
    const double codes = stopwatch.Milliseconds([&] { AddQuantizedProduct(x, matrix, sum); });
    return codes / stopwatch.Milliseconds([&] {
      const at::Tensor values = x.new_empty({outputs, inputs});
      Dequantize(matrix, values);
      sum.addmm_(x, values.t());
    });
  };
  int rows = kUsualQuantizedRows;
  while (rows < kMostRowsFromCodes && codes_against_values(2 * rows) < kClearWin) rows *= 2;
  if (rows > kUsualQuantizedRows) return rows;
  while (rows >= kFewestRowsFromCodes && codes_against_values(rows) > 1 / kClearWin) rows /= 2;
  return rows < kFewestRowsFromCodes ? 0 : rows;
}

}  // namespace cohort::kernels
