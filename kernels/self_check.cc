#include "kernels/self_check.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/randn.h>

#include <cmath>

#include "kernels/ops.h"
#include "kernels/synthetic.h"

namespace cohort::kernels {
namespace {

// Two results that are each rounded to bfloat16 may be one step of it apart. Tensor cores round
// their operands as well.
constexpr double kFloatTolerance = 2e-5;
constexpr double kBf16Tolerance = 0x1p-7;
constexpr double kTensorCoreTolerance = 0x1p-6;

constexpr int kTokens = 5;
constexpr int kVocabulary = 5000;

using Results = std::vector<at::Tensor>;

// Runs ops on one device, on inputs that are the same for every device.
class Trial {
 public:
  Trial(const Ops& ops, at::Device device, at::ScalarType type)
      : ops_(ops), device_(device), type_(type) {}

  Results Norms() {
    const at::Tensor x = Random({kTokens, 1096}), residual = Random(x.sizes());
    const Norm norm = {Random({x.size(1)}), 1e-6, 1};
    const NormOutput output = ops_.AddRmsNorm(x, residual, norm);
    return {output.normed, output.sum, ops_.AddRmsNormBackward(x, residual, output.sum, norm)};
  }

  Results Rotation() {
    const at::Tensor joined = Random({kTokens, 10 * 128}), angles = Floats({kTokens, 64});
    const HeadLayout layout = {6, 2, 128, {Random({128}), 1e-6}, {Random({128}), 1e-6}};
    const Rotary rotary = {angles.cos(), angles.sin()};
    const KvPages cache = {Random({2, 2, kPageTokens, 128}), Random({2, 2, kPageTokens, 128})};
    const Qkv qkv = ops_.SplitAndRotate(joined, layout, rotary, &cache, Counting(kTokens, 13));
    const Qkv grad = RandomQkv(kTokens, layout.heads, layout.kv_heads, layout.head_dim);
    return {qkv.q,      qkv.k,        qkv.v,
            cache.keys, cache.values, ops_.SplitAndRotateBackward(grad, joined, layout, rotary)};
  }

  Results Gates() {
    const at::Tensor gate_up = Random({kTokens, 2 * 1096}), grad = Random({kTokens, 1096});
    Results results;
    for (const Activation activation : {Activation::kSilu, Activation::kGeluTanh}) {
      results.push_back(ops_.GatedActivation(gate_up, activation));
      results.push_back(ops_.GatedActivationBackward(grad, gate_up, activation));
    }
    return results;
  }

  Results Dropouts() {
    return {ops_.Dropout(Random({kTokens, 1096}), Counting(kTokens, 1), 7, 0.25)};
  }

  Results Sampling() {
    const at::Tensor logits = Floats({kTokens, kVocabulary});
    Results results;
    for (const SamplingOptions& options : {SamplingOptions{}, {{0}}, {Policy(), 40, 0.8}}) {
      const Samples samples = ops_.Sample(logits.mul(3), Counting(kTokens, 1), options);
      results.insert(results.end(), {samples.tokens, samples.logprobs});
    }
    return results;
  }

  Results LogProbs() {
    const at::Tensor hidden = Random({kTokens, 64}).div(4), weight = Random({kVocabulary, 64});
    const TokenLogProbs result =
        ops_.FusedLogProbs(hidden, weight, Counting(kTokens, 7), Policy(), /*with_grad=*/true);
    return {result.logprobs, result.entropy, result.grad_hidden};
  }

  Results Decode() {
    const SyntheticGroups groups = {2, 70, {1, 33, 100}};
    Results results;
    for (const int dim : {64, 128, 256}) {
      const at::Tensor keys = Random({groups.Pages(), 2, kPageTokens, dim});
      const KvPages cache = {keys, Random(keys.sizes())};
      const AttentionOptions options = dim == 256 ? Options(dim, 2, 50) : Options(dim, 0, 0);
      results.push_back(ops_.DecodeAttention(Random({groups.Rows(), 4, dim}), cache,
                                             groups.Layout(device_), options));
    }
    return results;
  }

  Results PlainAttention() { return Packed(128, 0, 0); }
  Results WindowedAttention() { return Packed(64, 0, 30); }
  Results CappedAttention() { return Packed(256, 2, 30); }

 private:
  Results Packed(int dim, float softcap, int window) {
    const SyntheticGroups groups = {1, 19, {1, 70}};
    const auto plan = PlanPackedAttention(groups.Segments(), device_);
    const Qkv qkv = RandomQkv(groups.Tokens(), 2, 1, dim);
    const AttentionOptions options = Options(dim, softcap, window);
    const AttentionOutput output = ops_.PackedAttention(qkv, *plan, options);
    const Qkv grad =
        ops_.PackedAttentionBackward(Random(qkv.q.sizes()), qkv, output, *plan, options);
    return {output.out, grad.q, grad.k, grad.v};
  }

  static AttentionOptions Options(int dim, float softcap, int window) {
    return {1 / std::sqrt(static_cast<float>(dim)), softcap, window};
  }

  LogitOptions Policy() const { return {0.7, 9, Counting(kVocabulary, 1).remainder(7).eq(3)}; }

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
  const at::Device device_;
  const at::ScalarType type_;
  const at::Generator generator_ = at::detail::createCPUGenerator(1);
};

struct Case {
  const char* name;
  Results (Trial::*run)();
  at::ScalarType type;
  double tolerance;
};

constexpr Case kCases[] = {
    {"norm", &Trial::Norms, at::kBFloat16, kBf16Tolerance},
    {"norm_float32", &Trial::Norms, at::kFloat, kFloatTolerance},
    {"rotary", &Trial::Rotation, at::kBFloat16, kBf16Tolerance},
    {"rotary_float32", &Trial::Rotation, at::kFloat, kFloatTolerance},
    {"gated_activation", &Trial::Gates, at::kBFloat16, kBf16Tolerance},
    {"gated_activation_float32", &Trial::Gates, at::kFloat, kFloatTolerance},
    {"dropout", &Trial::Dropouts, at::kBFloat16, kBf16Tolerance},
    {"sample", &Trial::Sampling, at::kFloat, kFloatTolerance},
    {"log_probs", &Trial::LogProbs, at::kBFloat16, kTensorCoreTolerance},
    {"log_probs_float32", &Trial::LogProbs, at::kFloat, kFloatTolerance},
    {"decode_attention", &Trial::Decode, at::kBFloat16, kTensorCoreTolerance},
    {"decode_attention_float32", &Trial::Decode, at::kFloat, kFloatTolerance},
    {"packed_attention", &Trial::PlainAttention, at::kBFloat16, kTensorCoreTolerance},
    {"packed_attention_window", &Trial::WindowedAttention, at::kBFloat16, kTensorCoreTolerance},
    {"packed_attention_softcap", &Trial::CappedAttention, at::kBFloat16, kTensorCoreTolerance},
};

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

std::vector<KernelCheck> CheckKernels(c10::Device device) {
  return CheckKernels(device, FusedOps(device));
}

std::vector<KernelCheck> CheckKernels(c10::Device device, const Ops& ops) {
  std::vector<KernelCheck> checks;
  for (const auto& [name, run, type, tolerance] : kCases) {
    KernelCheck& check = checks.emplace_back(KernelCheck{.name = name, .tolerance = tolerance});
    try {
      Trial subject(ops, device, type), twin(ReferenceOps(), at::kCPU, type);
      check.difference = Difference((subject.*run)(), (twin.*run)());
    } catch (const std::exception& error) {
      const std::string message = error.what();  // LibTorch's go on with a backtrace.
      check.error = message.substr(0, message.find('\n'));
    }
  }
  return checks;
}

}  // namespace cohort::kernels
