#include "kernels/self_check.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>

#include "kernels/cuda/cuda_ops.h"
#include "kernels/full_attention.h"
#include "kernels/ops.h"
#include "kernels/synthetic.h"

namespace cohort::kernels {
namespace {

// Two results that are each rounded to bfloat16 may be one step of it apart. Tensor cores round
// their operands as well.
constexpr double kFloatTolerance = 2e-5;
constexpr double kBf16Tolerance = 0x1p-7;
constexpr double kTensorCoreTolerance = 0x1p-6;
constexpr double kFp8Tolerance = 2e-4;  // Of KeptShare.

constexpr int kTokens = 5;
constexpr int kProductRows = 37, kProductOutputs = 40;  // Over one tile of each.
constexpr int kWindow = 30;                             // Short enough to matter at these lengths.
constexpr int kDeltaHeads = 4;
constexpr Margins kMargins = {64, 64};

using Results = std::vector<at::Tensor>;

bool FusesDeltaNet(const KernelShapes& shapes) {
  return shapes.bfloat16 && FitsDeltaKernels(kDeltaHeads, shapes.delta_key_dim,
                                             shapes.delta_value_dim, kFusedDeltaHistory);
}

// Runs ops on one device, on inputs that are the same for every device.
class Trial {
 public:
  Trial(const Ops& ops, const Choices& choices, at::Device device, const KernelShapes& shapes)
      : ops_(ops),
        choices_(choices),
        device_(device),
        shapes_(shapes),
        type_(shapes.bfloat16 ? at::kBFloat16 : at::kFloat) {}

  Results Norms() {
    const at::Tensor x = Random({kTokens, shapes_.hidden}), residual = Random(x.sizes());
    const Norm norm = RandomNorm(shapes_.hidden);
    const NormOutput output = ops_.AddRmsNorm(x, residual, norm, kMargins);
    const at::Tensor grad = CopyWithMargins(x, {.after = 32});
    const at::Tensor grad_sum = CopyWithMargins(residual, kMargins);
    return {output.normed, output.sum,
            ops_.AddRmsNormBackward(grad, grad_sum, output.sum, norm, kMargins)};
  }

  Results Rotation() { return Rotate(RandomHeads()); }

  Results TowerRotation() { return Rotate({2, 2, shapes_.tower_head_dim}); }

  // The twin is in float32, since a CPU's bfloat16 rounds more than tensor cores do.
  Results TowerAttention() {
    const c10::AutoGradMode with_autograd(true);
    const auto input = [&] {
      const at::Tensor x = Random({2, 70, 2, shapes_.tower_head_dim}).transpose(1, 2);
      return (device_.is_cpu() ? x.to(at::kFloat) : x).requires_grad_(shapes_.tower_learns);
    };
    const at::Tensor q = input(), k = input(), v = input();
    const at::Tensor out = FullAttention(q, k, v, choices_);
    if (!shapes_.tower_learns) return {out};
    out.backward(input().detach());
    return {out.detach(), q.grad(), k.grad(), v.grad()};
  }

  Results Gates() {
    const at::Tensor gate_up = Random({kTokens, 2 * shapes_.inner});
    const at::Tensor grad = Random({kTokens, shapes_.inner});
    return {ops_.GatedActivation(gate_up, activation(), kMargins),
            ops_.GatedActivationBackward(grad, gate_up, activation(), kMargins)};
  }

  Results Dropouts() {
    return {ops_.Dropout(Random({kTokens, shapes_.hidden}), Counting(kTokens, 1), 7, 0.25)};
  }

  Results Dequantization() {
    Results results;
    for (const int bits : {4, 8}) {
      const QuantizedMatrix matrix = RandomQuantized(3, shapes_.hidden, bits);
      ops_.Dequantize(matrix,
                      results.emplace_back(CopyWithMargins(Random({3, shapes_.hidden}), kMargins)));
    }
    return results;
  }

  Results QuantizedProducts() {
    const at::Tensor x = Random({kProductRows, shapes_.hidden});
    Results results;
    for (const int bits : {4, 8}) {
      const at::Tensor sum = CopyWithMargins(Random({kProductRows, kProductOutputs}), kMargins);
      ops_.AddQuantizedProduct(x, RandomQuantized(kProductOutputs, shapes_.hidden, bits), sum);
      results.push_back(sum);
    }
    return results;
  }

  Results RowAdapters() {
    FactorTable table;
    for (const int ranks : {3, 70})
      table.factors.push_back({Random({ranks, shapes_.hidden}), Random({kProductOutputs, ranks})});
    table.addresses = FactorAddresses(table.factors).to(device_);
    const at::Tensor adapters = at::tensor({1, 1, 1, 0, -1, 0, 0, 0, 0}, at::kInt).to(device_);
    return {ops_.LowRankByRow(Random({9, shapes_.hidden}), table, adapters, kProductOutputs)};
  }

  Results ExpertProducts() {
    const at::Tensor ends = at::tensor({2, 2, kProductRows}, at::kInt).to(device_);
    const at::Tensor picked = Counting(kProductRows, 5).remainder(kProductRows);
    constexpr int kOutputs = 64;
    const int rows = 3 * kOutputs, inputs = shapes_.expert_inner;
    std::vector<Experts> formats = {{3, Random({rows, inputs})}};
    for (const int bits : {4, 8}) {
      if (shapes_.quantized) formats.push_back({3, {}, RandomQuantized(rows, inputs, bits)});
    }
    Results results;
    for (const Experts& experts : formats) {
      for (const ExpertPass pass :
           {ExpertPass::kDecode, ExpertPass::kForward, ExpertPass::kBackward}) {
        const int width = pass == ExpertPass::kBackward ? kOutputs : inputs;
        results.push_back(
            ops_.ExpertProduct(Random({kProductRows, width}), experts, ends, pass, picked));
      }
    }
    return results;
  }

  Results Routes() {
    const at::Tensor logits = Floats({kProductRows, 40});
    const at::Tensor record = logits.new_zeros({kProductRows, 2, 3}, at::kByte);
    const Routing routing = ops_.Route(logits, {.count = 3, .record = record.select(1, 1)});
    const Routing again = ops_.Route(logits.neg(), {3, true, record.select(1, 1)});
    const at::Tensor rows = Random({3 * kProductRows, shapes_.hidden});
    return {routing.chosen, routing.shares,
            routing.tokens, routing.ends,
            again.shares,   ops_.CollectPairs(rows, routing.places, routing.shares)};
  }

  Results RouteGradient() {
    const at::Tensor logits = Floats({kTokens, 40});
    const PairInputs pairs = {Random({3 * kTokens, 2 * shapes_.expert_inner}), activation(),
                              Random({3 * kTokens, shapes_.expert_inner})};
    Results results;
    for (const bool renormalize : {false, true}) {
      const Routing routing = ops_.Route(logits, {3, renormalize});
      results.push_back(ops_.RouteBackward(pairs, logits, routing, routing.shares, renormalize));
    }
    return results;
  }

  Results LowRankProducts() {
    const int rank = shapes_.rank, inner = shapes_.inner, ranks = (2 * rank + 15) / 16 * 16;
    const Margins margins = {.after = ranks};
    const at::Tensor gate_up = Random({kProductRows, 2 * inner});
    const at::Tensor gated =
        ops_.GatedWithLowRank(gate_up, activation(), Random({rank, inner}), rank, margins);
    Results results = {gated, InMargins(gated, margins, rank)};
    LowRankSite site = {
        Random({kProductRows, ranks}), gate_up.new_zeros({2 * inner, ranks}), {}, 2};
    for (const int i : {0, 1}) {
      site.b.narrow(0, i * inner, inner).narrow(1, i * rank, rank).copy_(Random({inner, rank}));
      site.runs.push_back({i * inner, i * rank, results.emplace_back(Floats({inner, rank}))});
    }
    const at::Tensor grad = ops_.GatedLowRankBackward(Random({kProductRows, inner}), gate_up,
                                                      activation(), site, margins);
    ops_.LowRankBackward(gate_up, site, results.emplace_back(Random({kProductRows, ranks})));
    results.insert(results.end(), {grad, InMargins(grad, margins, ranks)});
    return results;
  }

  // The rows start from a shared state, from their own and from none. The last is padding.
  Results DeltaStep() {
    const DeltaNetWeights weights = RandomDeltaNet();
    const DeltaStates states = {Floats({5, kDeltaHeads, weights.key_dim, weights.value_dim}),
                                Floats({5, weights.history(), weights.channels()})};
    const at::Tensor slots =
        at::tensor({1, 3, 0, 0, 2, 3, 4, 0}, at::kInt).to(device_).view({2, 4});
    return {ops_.DeltaNetStep(Random({4, weights.columns()}), weights, states, slots[0], slots[1],
                              kMargins),
            states.matrices, states.tails};
  }

  Results DeltaChunks() {
    const DeltaNetWeights weights = RandomDeltaNet();
    const DeltaRun runs[] = {{0, 70, 0, 1}, {70, 2, 1}, {72, 9, 1}};
    const auto plan =
        PlanDeltaNet(runs, weights.history(), device_, device_.is_cuda() && FusesDeltaNet(shapes_));
    const at::Tensor joined = Random({81, weights.columns()});
    DeltaTape tape;
    const at::Tensor out = DeltaNet(joined, weights, *plan, nullptr, &tape, kMargins);
    return {out, DeltaNetBackward(Random(out.sizes()), joined, weights, *plan, tape, kMargins)};
  }

  Results GradientProduct() {
    const at::Tensor sum = Floats({16, shapes_.hidden});
    const at::Tensor low_rank = Random({kTokens, 16});
    AddMatmulFloat(sum, low_rank.t(), CopyWithMargins(Random({kTokens, shapes_.hidden}), kMargins),
                   0.5);
    return {sum};
  }

  Results Sampling() {
    const at::Tensor logits = Floats({kTokens, shapes_.vocabulary});
    Results results;
    for (const UniformSampling& options : {UniformSampling{}, {{0}}, {Policy(), 40, 0.8}}) {
      const Samples samples = ops_.Sample(logits.mul(3), Counting(kTokens, 1), options.For(logits));
      results.insert(results.end(), {samples.tokens, samples.logprobs});
    }
    return results;
  }

  // The kernel sees only the logits, so a narrow output layer does.
  Results LogProbs() {
    const at::Tensor hidden = Random({kTokens, 64}).div(4);
    const at::Tensor weight = Random({shapes_.vocabulary, 64});
    const TokenLogProbs result =
        ops_.FusedLogProbs(hidden, weight, Counting(kTokens, 7), Policy(), /*with_grad=*/true);
    return {result.logprobs, result.entropy, result.grad_hidden};
  }

  Results Decode() { return DecodeFrom(/*fp8=*/false); }
  Results Fp8Decode() { return DecodeFrom(/*fp8=*/true); }

  // Near a tie, kernels may round a value, or choose a step, differently. So only how much of each
  // key and value they keep is compared.
  Results Fp8Store() {
    const KvPages cache = EmptyCache(3, /*fp8=*/true);
    const Qkv qkv = RandomQkv(kProductRows, shapes_.heads, shapes_.kv_heads, shapes_.head_dim);
    const at::Tensor slots = Counting(kProductRows, 2);
    ops_.StoreInCache(qkv, cache, slots);
    return {KeptShare(cache, slots, qkv)};
  }

  Results Prefill() { return Packed({1, 19, {1, 70}}, /*training=*/false); }
  Results ShortPrompt() { return Packed({1, 19, {1, 70}}, /*training=*/true); }
  Results LongPrompt() { return Packed({2, 70, {1, 3, 1, 2}}, /*training=*/true); }
  // No query sees whole tiles of the sample's copy of the prompt, whose gradient must still be 0.
  Results PastWindow() { return Packed({1, 300, {70}}, /*training=*/true); }
  // Where keys end halfway through a tile, cuDNN 9.19 has scored the rest as 0. Beside a
  // log-sum-exp under -88.7, as Qwen2.5 has, their weights then overflow.
  Results LowScores() { return Packed({1, 64, {128, 1}}, /*training=*/true, /*score=*/-120); }
  Results LowPromptScores() {
    return Packed({1, 64, {2, 1, 1}}, /*training=*/true, /*score=*/-120);
  }

 private:
  KvPages EmptyCache(int pages, bool fp8) const {
    KvPages cache;
    cache.ForEachTensor(
        pages, shapes_.kv_heads, shapes_.head_dim, type_, fp8,
        [&](at::Tensor& tensor, const std::vector<int64_t>& sizes, at::ScalarType type) {
          tensor = at::zeros(sizes, at::device(device_).dtype(type));
        });
    return cache;
  }

  // The squared error of what the cache has at the slots, over the squares of what it should have,
  // is about 0.0004 for FP8. This is 1 less ten times that.
  static at::Tensor KeptShare(const KvPages& cache, const at::Tensor& slots, const Qkv& wanted) {
    const Qkv read = cache.Read(slots, at::kFloat);
    const auto share = [](const at::Tensor& x, const at::Tensor& exact) {
      return x.sub(exact).square().sum().div(exact.to(at::kFloat).square().sum()).mul(-10).add(1);
    };
    return at::stack({share(read.k, wanted.k), share(read.v, wanted.v)});
  }

  // With FP8, the new tokens are stored first, and then the rows attend to the same codes on every
  // device.
  Results DecodeFrom(bool fp8) {
    SyntheticGroups groups = {2, 70, {100, 1, 33}};
    groups.samples.resize(std::min(shapes_.group_size, 16), 5);
    const DecodeLayout layout = groups.Layout(shapes_.heads, device_);
    const int rows = groups.Rows(), dim = shapes_.head_dim;
    const at::Tensor angles = Floats({rows, dim / 2});
    NewTokens tokens = {Random({rows, (shapes_.heads + 2 * shapes_.kv_heads) * dim}),
                        RandomHeads(),
                        {angles.cos(), angles.sin()},
                        LastSlots(layout)};
    const KvPages cache = EmptyCache(groups.Pages(), fp8);
    Results results;
    if (fp8) {
      ops_.DecodeAttention(tokens, cache, layout, {}, {});
      const Qkv exact =
          ops_.SplitAndRotate(tokens.joined, tokens.heads, tokens.rotary, nullptr, {});
      results.push_back(KeptShare(cache, tokens.slots, exact));
      tokens.heads.kv_heads = 0;
      tokens.joined = Random({rows, shapes_.heads * dim});
      for (const at::Tensor& factors : {cache.key_factors, cache.value_factors}) {
        factors.copy_(at::randint(256, factors.sizes(), generator_, at::kByte));
        factors.select(3, 0).remainder_(3).add_(119);
      }
    }
    for (const at::Tensor& half : {cache.keys, cache.values}) {
      const at::Tensor x = at::randn(half.sizes(), generator_);
      half.copy_(fp8 ? x.mul(64).to(at::kFloat8_e4m3fn).view(at::kByte) : x);
    }
    for (const AttentionOptions& options : Attentions())
      results.push_back(ops_.DecodeAttention(tokens, cache, layout, options, kMargins));
    results.insert(results.end(), {cache.keys, cache.values});
    return results;
  }

  Results Rotate(const HeadLayout& layout) {
    const int dim = layout.head_dim;
    const at::Tensor joined = Random({kTokens, (layout.heads + 2 * layout.kv_heads) * dim});
    const at::Tensor angles = Floats({kTokens, dim / 2});
    const Rotary rotary = {angles.cos(), angles.sin()};
    const at::Tensor keys = Random({2, layout.kv_heads, kPageTokens, dim});
    const KvPages cache = {keys, Random(keys.sizes())};
    const Qkv qkv = ops_.SplitAndRotate(joined, layout, rotary, &cache, Counting(kTokens, 13));
    const Qkv grad = RandomQkv(kTokens, layout.heads, layout.kv_heads, dim);
    const at::Tensor back = ops_.SplitAndRotateBackward(grad, joined, layout, rotary, kMargins);
    return {qkv.q, qkv.k, qkv.v, cache.keys, cache.values, back};
  }

  // `score` is added to all scores.
  Results Packed(const SyntheticGroups& groups, bool training, double score = 0) {
    const auto plan = PlanPackedAttention(groups.Segments(), device_, training);
    const Qkv qkv = RandomQkv(groups.Tokens(), shapes_.heads, shapes_.kv_heads, shapes_.head_dim);
    if (score != 0) {
      qkv.q.select(2, 0).fill_(score * std::sqrt(shapes_.head_dim));
      qkv.k.select(2, 0).fill_(1);
    }
    Results results;
    for (const AttentionOptions& options : Attentions()) {
      // No library has a window in two passes.
      const bool is_own = choices_.attention(training)[0] == Provider::kOwn;
      if (options.window > 0 && plan->tables.passes.size() > 1 && !is_own) continue;
      const AttentionOutput output = ops_.PackedAttention(qkv, *plan, options, kMargins);
      results.push_back(output.out);
      if (!training) continue;
      const Qkv grad = ops_.PackedAttentionBackward(
          CopyWithMargins(Random(qkv.q.sizes()), kMargins), qkv, output, *plan, options);
      results.insert(results.end(), {grad.q, grad.k, grad.v});
    }
    return results;
  }

  std::vector<AttentionOptions> Attentions() const {
    const float scale = 1 / std::sqrt(static_cast<float>(shapes_.head_dim));
    std::vector<AttentionOptions> all = {{scale, shapes_.attention_softcap}};
    if (shapes_.windowed) all.push_back({scale, shapes_.attention_softcap, kWindow});
    return all;
  }

  Activation activation() const { return shapes_.gelu ? Activation::kGeluTanh : Activation::kSilu; }

  LogitOptions Policy() const {
    return {0.7, shapes_.logit_softcap, Counting(shapes_.vocabulary, 1).remainder(7).eq(3)};
  }

  QuantizedMatrix RandomQuantized(int rows, int columns, int bits) {
    constexpr int kGroup = 64;
    const at::Tensor codes = at::randint(256, {rows, columns * bits / 8}, generator_, at::kByte);
    return {codes.to(device_), Floats({rows, (columns + kGroup - 1) / kGroup}), Floats({1 << bits}),
            kGroup};
  }

  DeltaNetWeights RandomDeltaNet() {
    DeltaNetWeights weights = {2, kDeltaHeads, shapes_.delta_key_dim, shapes_.delta_value_dim,
                               1e-6};
    weights.convolution = Floats({4, weights.channels()});
    weights.rate = Floats({kDeltaHeads}).abs().div(20);
    weights.bias = Floats({kDeltaHeads});
    weights.norm = Floats({weights.value_dim});
    return weights;
  }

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
