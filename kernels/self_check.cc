#include "kernels/self_check.h"

#include <algorithm>
#include <cmath>

#include "kernels/cuda/cuda_ops.h"
#include "kernels/full_attention.h"
#include "kernels/trials/trial.h"

namespace cohort::kernels {
namespace {

// Two results that are each rounded to bfloat16 may be one step of it apart. Tensor cores round
// their operands as well.
constexpr double kFloatTolerance = 2e-5;
constexpr double kBf16Tolerance = 0x1p-7;
constexpr double kTensorCoreTolerance = 0x1p-6;
constexpr double kFp8Tolerance = 2e-4;  // Of KeptShare.

struct Case {
  const char* name;
  Results (Trial::*run)();
  double tolerance;
  bool is_used = true;
  std::vector<Provider> libraries;  // Those that can also do it.
};

std::vector<Case> CasesFor(const KernelShapes& shapes) {
  const double rounded = shapes.bfloat16 ? kBf16Tolerance : kFloatTolerance;
  const double product = shapes.bfloat16 ? kTensorCoreTolerance : kFloatTolerance;
  // The rounding of a float32 sum grows with the root of its length.
  const double long_sum = kFloatTolerance * std::sqrt(std::max(shapes.vocabulary / 5000.0, 1.0));
  using enum Provider;
  const bool has_tower = shapes.tower_head_dim > 0;
  const bool has_low_scores = shapes.learns && shapes.bfloat16 && shapes.attention_softcap == 0;
  return {
      {"norm", &Trial::Norms, rounded},
      {"rotary", &Trial::Rotation, rounded},
      {"tower_rotary", &Trial::TowerRotation, rounded, has_tower && shapes.tower_rotates},
      {"tower_attention", &Trial::TowerAttention, product, has_tower, {kTowerFlash}},
      {"gated_activation", &Trial::Gates, rounded},
      {"dropout", &Trial::Dropouts, rounded, shapes.learns && shapes.dropout},
      {"dequantize", &Trial::Dequantization, rounded, shapes.quantized},
      {"quantized_product", &Trial::QuantizedProducts, rounded, shapes.quantized},
      {"expert_product",
       &Trial::ExpertProducts,
       rounded,
       shapes.expert_inner > 0,
       {kGroupedProduct}},
      {"routing", &Trial::Routes, rounded, shapes.expert_inner > 0},
      {"routing_gradient", &Trial::RouteGradient, product,
       shapes.learns && shapes.expert_inner > 0},
      {"low_rank", &Trial::LowRankProducts, product},
      {"row_adapters", &Trial::RowAdapters, product, shapes.generates && shapes.several_adapters},
      {"delta_step", &Trial::DeltaStep, rounded, shapes.generates && shapes.delta_key_dim > 0},
      {"delta_chunks", &Trial::DeltaChunks, FusesDeltaNet(shapes) ? product : rounded,
       shapes.delta_key_dim > 0},
      {"gradient_product", &Trial::GradientProduct, kFloatTolerance, shapes.learns},
      {"sample", &Trial::Sampling, kFloatTolerance, shapes.generates},
      {"log_probs", &Trial::LogProbs, std::max(product, long_sum), shapes.learns},
      {"decode_attention", &Trial::Decode, product, shapes.generates},
      {"fp8_store", &Trial::Fp8Store, kFp8Tolerance, shapes.generates && shapes.fp8_cache},
      {"fp8_decode_attention", &Trial::Fp8Decode, shapes.bfloat16 ? product : kFp8Tolerance,
       shapes.generates && shapes.fp8_cache},
      {"prefill_attention", &Trial::Prefill, product, shapes.generates, {kFlash}},
      {"packed_attention", &Trial::ShortPrompt, product, shapes.learns, {kCudnn, kFlash}},
      {"packed_attention_long_prompt",
       &Trial::LongPrompt,
       product,
       shapes.learns,
       {kCudnn, kFlash}},
      {"packed_attention_past_window",
       &Trial::PastWindow,
       product,
       shapes.learns && shapes.windowed,
       {kCudnn, kFlash}},
      {"packed_attention_low_scores", &Trial::LowScores, product, has_low_scores, {kCudnn, kFlash}},
      {"packed_attention_low_prompt_scores",
       &Trial::LowPromptScores,
       product,
       has_low_scores,
       {kCudnn, kFlash}}};
}

bool CanUse(Provider library, at::Device device, const KernelShapes& shapes) {
  if (!device.is_cuda() || !shapes.bfloat16) return false;
  if (library == Provider::kTowerFlash) return TowerSuitsFlash(true, shapes.tower_head_dim);
  if (library == Provider::kGroupedProduct) return IsHopper(device);
  return FitsTensorCores(shapes.head_dim) && shapes.attention_softcap == 0 &&
         (library == Provider::kFlash || IsHopper(device));
}

double Difference(const Results& actual, const Results& expected) {
  double worst = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    const at::Tensor wanted = expected[i].to(at::kDouble);
    const at::Tensor error = actual[i].cpu().to(at::kDouble).sub(wanted).abs().max();
    const double difference = error.div(wanted.abs().max()).item<double>();
    if (std::isnan(difference)) return difference;
    worst = std::max(worst, difference);
  }
  return worst;
}

}  // namespace

std::vector<KernelCheck> CheckKernels(c10::Device device, const KernelShapes& shapes,
                                      Provider provider, const Ops* ops) {
  const bool is_own = provider == Provider::kOwn;
  if (!is_own && (ops != nullptr || !CanUse(provider, device, shapes))) return {};
  const Choices choices = Choices::Only(provider);
  const CudaOps on_gpu(choices);
  if (ops == nullptr) ops = device.is_cuda() ? &on_gpu : &FusedOps(device);
  std::vector<KernelCheck> checks;
  for (const auto& [name, run, tolerance, is_used, libraries] : CasesFor(shapes)) {
    if (!is_used || (!is_own && std::ranges::count(libraries, provider) == 0)) continue;
    KernelCheck& check = checks.emplace_back(
        KernelCheck{.name = name, .provider = provider, .tolerance = tolerance});
    try {
      Trial subject(*ops, choices, device, shapes);
      Trial twin(ReferenceOps(), choices, at::kCPU, shapes);
      check.difference = Difference((subject.*run)(), (twin.*run)());
    } catch (const std::exception& error) {
      const std::string message = error.what();  // LibTorch's go on with a backtrace.
      check.error = message.substr(0, message.find('\n'));
    }
  }
  return checks;
}

std::vector<KernelCheck> CheckKernels(c10::Device device, const Ops* ops) {
  const std::pair<const char*, KernelShapes> variants[] = {
      {"",
       {.tower_head_dim = 72, .delta_key_dim = 128, .delta_value_dim = 128, .expert_inner = 320}},
      {"_float32",
       {.bfloat16 = false, .delta_key_dim = 24, .delta_value_dim = 40, .expert_inner = 24}},
      {"_window", {.hidden = 320, .head_dim = 64, .qk_norm = false, .windowed = true, .rank = 32}},
      {"_softcap",
       {.head_dim = 256,
        .gelu = true,
        .norm_offset = 1,
        .attention_softcap = 2,
        .logit_softcap = 9}}};
  std::vector<KernelCheck> checks;
  const auto add = [&](Provider provider) {
    for (const auto& [suffix, shapes] : variants) {
      for (KernelCheck& check : CheckKernels(device, shapes, provider, ops)) {
        check.name += suffix;
        checks.push_back(std::move(check));
      }
    }
  };
  add(Provider::kOwn);
  std::ranges::for_each(kLibraries, add);
  return checks;
}

}  // namespace cohort::kernels
