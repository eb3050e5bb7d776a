// Times each kernel beside its ceiling, which is measured in the same run: a copy for those bound
// by memory, and a matrix product for those bound by arithmetic.
//
// Usage: kernels_benchmark [auto|cpu|cuda:N] [--benchmark_filter=... --benchmark_format=json]

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <benchmark/benchmark.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include <chrono>
#include <cmath>
#include <functional>
#include <iostream>

#include "kernels/choices.h"
#include "kernels/fp8.h"
#include "kernels/low_rank.h"
#include "kernels/ops.h"
#include "kernels/synthetic.h"
#include "runtime/base/host.h"
#include "runtime/device/device.h"

namespace cohort::kernels {
namespace {

using Op = std::function<void()>;

struct Sizes {
  int tokens, hidden, intermediate, vocabulary;
  int heads, kv_heads, head_dim;
  int loss_tokens, loss_hidden;
  int64_t copy_bytes;
  int product_side;
  SyntheticGroups groups;  // A step's, at their full lengths.
};

// The `math` workload, with the loss at an 8B model's width, and the `small` workload.
const Sizes kGpuSizes = {16384, 2048,  6144, 151936,  16,   8,
                         128,   16384, 4096, 1 << 30, 8192, {32, 256, std::vector(8, 512)}};
const Sizes kCpuSizes = {2048, 576, 1536, 49152,    9,    3,
                         64,   512, 576,  16 << 20, 1024, {4, 96, std::vector(8, 32)}};

class Suite {
 public:
  explicit Suite(at::Device device)
      : device_(device),
        options_(at::device(device).dtype(device.is_cuda() ? at::kBFloat16 : at::kFloat)),
        sizes_(device.is_cuda() ? kGpuSizes : kCpuSizes) {}

  void MeasureCeilings() {
    const at::Tensor from = Random({sizes_.copy_bytes / Element()}), to = from.clone();
    bytes_per_second_ = 2.0 * sizes_.copy_bytes / SustainedSeconds([&] { to.copy_(from); });
    const at::Tensor a = Random({sizes_.product_side, sizes_.product_side}), b = a.clone();
    flops_ = 2 * std::pow(sizes_.product_side, 3) / SustainedSeconds([&] { a.mm(b.t()); });
    benchmark::AddCustomContext("device", device_.str());
    benchmark::AddCustomContext("copy_GB/s", std::to_string(bytes_per_second_ / 1e9));
    benchmark::AddCustomContext("product_TFLOP/s", std::to_string(flops_ / 1e12));
  }

  void Register() {
    Add("norm", [this](State& state) { Norms(state, /*backward=*/false); });
    Add("norm_backward", [this](State& state) { Norms(state, /*backward=*/true); });
    Add("rotary", [this](State& state) { Rotation(state, /*backward=*/false); });
    Add("rotary_backward", [this](State& state) { Rotation(state, /*backward=*/true); });
    Add("swiglu", [this](State& state) { Gate(state, /*backward=*/false); });
    Add("swiglu_backward", [this](State& state) { Gate(state, /*backward=*/true); });
    Add("swiglu_lora", [this](State& state) { LowRank(state, /*backward=*/false); });
    Add("swiglu_lora_backward", [this](State& state) { LowRank(state, /*backward=*/true); });
    Add("dropout", [this](State& state) { Dropouts(state); });
    Add("sample", [this](State& state) { Sampling(state, {}); });
    Add("sample_top_p", [this](State& state) { Sampling(state, {.top_p = 0.95}); });
    Add("loss", [this](State& state) { Loss(state); });

    SyntheticGroups halfway = sizes_.groups, stragglers = sizes_.groups, batch = sizes_.groups;
    for (int& length : halfway.samples) length /= 2;
    stragglers.samples = {3 * stragglers.samples[0]};
    batch.count = 4;
    const SyntheticGroups long_prompts = {4, 4 * batch.prompt,
                                          std::vector(8, batch.samples[0] / 4)};
    Add("decode_attention", [=, this](State& state) { Decode(state, halfway); });
    Add("decode_attention_fp8", [=, this](State& state) { Decode(state, halfway, /*fp8=*/true); });
    Add("decode_attention_stragglers", [=, this](State& state) { Decode(state, stragglers); });
    Add("packed_attention_softcap", [=, this](State& state) { Packed(state, batch, 50); });
    const auto add_packed = [&](const std::string& suffix, const Choices& choices) {
      for (const auto& [name, groups] :
           {std::pair("packed_attention", batch), {"packed_attention_long_prompt", long_prompts}}) {
        Add((name + suffix).c_str(),
            [this, choices, groups = groups](State& state) { Packed(state, groups, 0, choices); });
      }
    };
    add_packed("", {});
    if (!device_.is_cuda()) return;
    add_packed("_without_cudnn", {.training = {Provider::kFlash, Provider::kOwn}});
    add_packed("_own", Choices::Only(Provider::kOwn));
  }

 private:
  using State = benchmark::State;

  static void Add(const char* name, const std::function<void(State&)>& body) {
    benchmark::RegisterBenchmark(name, body)->UseManualTime()->Unit(benchmark::kMicrosecond);
  }

  int64_t Element() const { return options_.dtype().itemsize(); }
  at::Tensor Random(at::IntArrayRef sizes) const { return at::empty(sizes, options_).normal_(); }
  at::Tensor Counting(int count) const { return at::arange(count, options_.dtype(at::kLong)); }
  Qkv RandomQkv(int tokens) const {
    const at::Tensor k = Random({tokens, sizes_.kv_heads, sizes_.head_dim});
    return {Random({tokens, sizes_.heads, sizes_.head_dim}), k, Random(k.sizes())};
  }
  float Scale() const { return 1 / std::sqrt(static_cast<float>(sizes_.head_dim)); }

  // On a GPU several calls are queued, so that it does not wait for the host between them.
  double Seconds(const Op& op) const {
    const int calls = device_.is_cuda() ? 20 : 1;
    Synchronize(device_);
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) op();
    Synchronize(device_);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls;
  }

  // The mean of the second second, by which a card has left its burst clock.
  double SustainedSeconds(const Op& op) const {
    double sum = 0;
    int count = 0;
    for (int round = 0; round < 2; ++round) {
      const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(1);
      for (sum = count = 0; std::chrono::steady_clock::now() < end; ++count) sum += Seconds(op);
    }
    return sum / count;
  }

  // Returns the mean time, and reports the share of the ceiling that it reaches.
  double Time(State& state, double least_seconds, const Op& op) const {
    op();
    double sum = 0;
    for ([[maybe_unused]] const auto iteration : state) {
      const double seconds = Seconds(op);
      state.SetIterationTime(seconds);
      sum += seconds;
    }
    const double mean = sum / state.iterations();
    state.counters["of_ceiling"] = least_seconds / mean;
    return mean;
  }

  // `bytes` counts each input and result once.
  void TimeTraffic(State& state, double bytes, const Op& op) const {
    state.counters["GB/s"] = bytes / Time(state, bytes / bytes_per_second_, op) / 1e9;
  }

  void Norms(State& state, bool backward) const {
    const at::Tensor x = Random({sizes_.tokens, sizes_.hidden}), y = x.neg(), z = x.mul(2);
    const Norm norm = {Random({sizes_.hidden}), 1e-6};
    TimeTraffic(state, 4.0 * x.nbytes(), [&] {
      backward ? AddRmsNormBackward(x, y, z, norm) : AddRmsNorm(x, z, norm).normed;
    });
  }

  void Rotation(State& state, bool backward) const {
    const int dim = sizes_.head_dim;
    const at::Tensor joined = Random({sizes_.tokens, (sizes_.heads + 2 * sizes_.kv_heads) * dim});
    const Norm norm = {Random({dim}), 1e-6};
    const HeadLayout layout = {sizes_.heads, sizes_.kv_heads, dim, norm, norm};
    const at::Tensor angles = Random({sizes_.tokens, dim / 2}).to(at::kFloat);
    const Rotary rotary = {angles.cos(), angles.sin()};
    const Qkv grad = RandomQkv(sizes_.tokens);
    const size_t reread = backward ? grad.q.nbytes() + grad.k.nbytes() : 0;
    TimeTraffic(state, 2.0 * (joined.nbytes() + angles.nbytes()) + reread, [&] {
      backward ? SplitAndRotateBackward(grad, joined, layout, rotary)
               : SplitAndRotate(joined, layout, rotary).q;
    });
  }

  void Gate(State& state, bool backward) const {
    const at::Tensor grad = Random({sizes_.tokens, sizes_.intermediate});
    const at::Tensor gate_up = Random({sizes_.tokens, 2 * sizes_.intermediate});
    TimeTraffic(state, (backward ? 5.0 : 3.0) * grad.nbytes(), [&] {
      backward ? GatedActivationBackward(grad, gate_up, Activation::kSilu)
               : GatedActivation(gate_up, Activation::kSilu);
    });
  }

  void Dropouts(State& state) const {
    const at::Tensor x = Random({sizes_.tokens, sizes_.hidden}), keys = Counting(sizes_.tokens);
    TimeTraffic(state, 2.0 * x.nbytes(), [&] { Dropout(x, keys, 0, 0.05); });
  }

  // The CPU's sampler overwrites its logits, so there the time includes a copy of them.
  void Sampling(State& state, const UniformSampling& sampling) const {
    const at::Tensor logits =
        Random({sizes_.groups.Rows(), sizes_.vocabulary}).to(at::kFloat).mul(4);
    const at::Tensor keys = Counting(sizes_.groups.Rows());
    const SamplingOptions options = sampling.For(logits);
    TimeTraffic(state, logits.nbytes(),
                [&] { Sample(device_.is_cuda() ? logits : logits.clone(), keys, options); });
  }

  // Its ceiling is its two matrix products alone.
  void Loss(State& state) const {
    constexpr int kProductRows = 2048;
    const at::Tensor hidden = Random({sizes_.loss_tokens, sizes_.loss_hidden});
    const at::Tensor weight = Random({sizes_.vocabulary, sizes_.loss_hidden}).mul_(0.02);
    const at::Tensor targets = Counting(sizes_.loss_tokens);
    const double products = SustainedSeconds([&] {
      for (const at::Tensor& rows : hidden.split(kProductRows)) rows.mm(weight.t()).mm(weight);
    });
    const Op op = [&] { FusedLogProbs(hidden, weight, targets, {}, /*with_grad=*/true); };
    state.counters["times_products"] = Time(state, products, op) / products;
    if (!device_.is_cuda()) return;
    namespace allocator = c10::cuda::CUDACachingAllocator;
    allocator::resetPeakStats(device_.index());
    op();
    const auto bytes = allocator::getDeviceStats(device_.index()).allocated_bytes[0];
    state.counters["GiB"] = static_cast<double>(bytes.peak - bytes.current) / (1 << 30);
  }

  // A shared prompt counts once.
  void Decode(State& state, const SyntheticGroups& groups, bool fp8 = false) const {
    const int rows = groups.Rows(), kv_heads = sizes_.kv_heads, dim = sizes_.head_dim;
    const DecodeLayout layout = groups.Layout(sizes_.heads, device_);
    const at::Tensor angles = Random({rows, dim / 2}).to(at::kFloat);
    const NewTokens tokens = {Random({rows, (sizes_.heads + 2 * kv_heads) * dim}),
                              {sizes_.heads, kv_heads, dim},
                              {angles.cos(), angles.sin()},
                              LastSlots(layout)};
    KvPages cache;
    cache.ForEachTensor(
        groups.Pages(), kv_heads, dim, tokens.joined.scalar_type(), fp8,
        [&](at::Tensor& tensor, const std::vector<int64_t>& sizes, at::ScalarType type) {
          tensor = fp8 ? Random(sizes).clamp_(-1, 1).add_(112).to(type) : Random(sizes);
        });
    const double head = fp8 ? Fp8HeadBytes(dim) : 2 * dim * Element();
    TimeTraffic(state, head * groups.Tokens() * kv_heads,
                [&] { DecodeAttention(tokens, cache, layout, {Scale()}); });
  }

  // Of the gate's product, counting the activation's inputs and results.
  void LowRank(State& state, bool backward) const {
    constexpr int kRank = 16;
    const int tokens = sizes_.tokens, inner = sizes_.intermediate;
    const at::Tensor gate_up = Random({tokens, 2 * inner}), grad = Random({tokens, inner});
    const at::Tensor a = Random({kRank, inner}), sums = Random({2, inner, kRank}).to(at::kFloat);
    const LowRankSite site = {Random({tokens, 2 * kRank}),
                              Random({2 * inner, 2 * kRank}),
                              {{0, 0, sums[0]}, {inner, kRank, sums[1]}}};
    TimeTraffic(state, (backward ? 5.0 : 3.0) * tokens * inner * Element(), [&] {
      backward ? GatedLowRankBackward(grad, gate_up, Activation::kSilu, site, {.after = 64})
               : GatedWithLowRank(gate_up, Activation::kSilu, a, kRank, {.after = 64});
    });
  }

  // Two products forward and five backward, over the pairs that the mask leaves.
  void Packed(State& state, const SyntheticGroups& groups, float softcap,
              const Choices& choices = {}) const {
    SetChoices(choices);
    const std::vector<Segment> segments = groups.Segments();
    double pairs = 0;
    for (const Segment& s : segments) pairs += s.length * (s.prefix_length + (s.length + 1) / 2.0);
    const double work = 7 * 2 * pairs * sizes_.heads * sizes_.head_dim;
    const auto plan = PlanPackedAttention(segments, device_);
    const Qkv qkv = RandomQkv(groups.Tokens());
    const at::Tensor grad = Random(qkv.q.sizes());
    const AttentionOptions options = {Scale(), softcap};
    const double seconds = Time(state, work / flops_, [&] {
      PackedAttentionBackward(grad, qkv, PackedAttention(qkv, *plan, options), *plan, options);
    });
    state.counters["TFLOP/s"] = work / seconds / 1e12;
  }

  const at::Device device_;
  const at::TensorOptions options_;
  const Sizes sizes_;
  double bytes_per_second_ = 0, flops_ = 0;
};

}  // namespace
}  // namespace cohort::kernels

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  auto device = cohort::ChooseDevice(argc > 1 ? argv[1] : "auto");
  if (!device.ok()) {
    std::cerr << device.status().message() << "\n";
    return 2;
  }
  cohort::SetCpuThreads(cohort::UsableCpus());
  cohort::kernels::Suite suite(*device);
  suite.MeasureCeilings();
  suite.Register();
  return benchmark::RunSpecifiedBenchmarks() > 0 ? 0 : 2;
}
