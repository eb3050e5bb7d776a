#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/randn.h>

#include <vector>

#include "kernels/ops.h"
#include "kernels/self_check.h"
#include "kernels/synthetic.h"

// The small calls that the self-check compares.
namespace cohort::kernels {

using Results = std::vector<at::Tensor>;

bool FusesDeltaNet(const KernelShapes& shapes);

// Runs ops on one device, on inputs that are the same for every device.
class Trial {
 public:
  Trial(const Ops& ops, const Choices& choices, at::Device device, const KernelShapes& shapes)
      : ops_(ops),
        choices_(choices),
        device_(device),
        shapes_(shapes),
        type_(shapes.bfloat16 ? at::kBFloat16 : at::kFloat) {}

  Results Norms();
  Results Rotation();
  Results TowerRotation();
  Results Gates();
  Results Dropouts();
  Results Sampling();
  Results LogProbs();

  Results DeltaStep();
  Results DeltaChunks();

  Results Dequantization();
  Results QuantizedProducts();
  Results RowAdapters();
  Results ExpertProducts();
  Results Routes();
  Results RouteGradient();
  Results LowRankProducts();
  Results GradientProduct();

  Results TowerAttention();
  Results Decode();
  Results Fp8Decode();
  Results Fp8Store();
  Results Prefill();
  Results ShortPrompt();
  Results LongPrompt();
  Results PastWindow();
  Results LowScores();
  Results LowPromptScores();

 private:
  static constexpr int kTokens = 5;
  static constexpr int kProductRows = 37, kProductOutputs = 40;  // Over one tile of each.
  static constexpr Margins kMargins = {64, 64};

  KvPages EmptyCache(int pages, bool fp8) const;
  static at::Tensor KeptShare(const KvPages& cache, const at::Tensor& slots, const Qkv& wanted);
  Results DecodeFrom(bool fp8);
  Results Rotate(const HeadLayout& layout);
  Results Packed(const SyntheticGroups& groups, bool training, double score = 0);
  std::vector<AttentionOptions> Attentions() const;
  LogitOptions Policy() const;
  QuantizedMatrix RandomQuantized(int rows, int columns, int bits);
  DeltaNetWeights RandomDeltaNet();

  Activation activation() const { return shapes_.gelu ? Activation::kGeluTanh : Activation::kSilu; }
  HeadLayout RandomHeads() {
    HeadLayout layout = {shapes_.heads, shapes_.kv_heads, shapes_.head_dim};
    if (shapes_.qk_norm) {
      layout.q_norm = RandomNorm(layout.head_dim);
      layout.k_norm = RandomNorm(layout.head_dim);
    }
    return layout;
  }
  Norm RandomNorm(int width) { return {Random({width}), 1e-6, shapes_.norm_offset}; }
  at::Tensor Floats(at::IntArrayRef sizes) { return at::randn(sizes, generator_).to(device_); }
  at::Tensor Random(at::IntArrayRef sizes) { return Floats(sizes).to(type_); }
  Qkv RandomQkv(int tokens, int heads, int kv_heads, int dim) {
    return {Random({tokens, heads, dim}), Random({tokens, kv_heads, dim}),
            Random({tokens, kv_heads, dim})};
  }
  at::Tensor Counting(int count, int step) const {
    return at::arange(count, at::kLong).mul(step).to(device_);
  }

  const Ops& ops_;
  const Choices& choices_;
  const at::Device device_;
  const KernelShapes shapes_;
  const at::ScalarType type_;
  const at::Generator generator_ = at::detail::createCPUGenerator(1);
};

}  // namespace cohort::kernels
