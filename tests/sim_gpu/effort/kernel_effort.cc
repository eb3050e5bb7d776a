// What each of Cohort's kernels reads, writes and computes.

#include <algorithm>
#include <cmath>
#include <map>

#include "kernels/fp8.h"
#include "tests/sim_gpu/effort/effort.h"

namespace sim_gpu {
namespace {

namespace kernels = cohort::kernels;
namespace cuda = kernels::cuda;

constexpr double kFloat = 4, kBf16 = 2;

template <typename Call>
double ValueBytes(const Call& call) {
  return call.is_bf16 ? kBf16 : kFloat;
}

double Width(const cuda::HeadShape& shape) { return shape.heads * shape.head_dim; }
double KeyWidth(const cuda::HeadShape& shape) { return shape.kv_heads * shape.head_dim; }

// A call may make several launches, which it tells apart by their names.
class Meter {
 public:
  Meter(cuda::Stream stream, const std::string& name) : stream_(stream), name_(name) {}

  void operator()(const cuda::NormCall& call) const { Rows(call, call.residual ? 4 : 2); }
  void operator()(const cuda::NormBackwardCall& call) const { Rows(call, call.grad_sum ? 4 : 3); }
  void operator()(const cuda::GateCall& call) const { Rows(call, call.grad ? 5 : 3); }
  void operator()(const cuda::DropoutCall& call) const { Rows(call, 2); }
  void operator()(const cuda::CollectCall& call) const { Rows(call, call.count + 1); }

  void operator()(const cuda::RotaryCall& call) const {
    const double joined = Width(call.shape) + 2 * KeyWidth(call.shape);
    const double values = joined * (call.grad_joined && call.q_norm.weight ? 3 : 2) +
                          (call.cached_keys ? 2 * KeyWidth(call.shape) : 0);
    Other(call.tokens * (values * ValueBytes(call) + call.shape.head_dim * kFloat));
  }

  void operator()(const cuda::StoreFp8Call& call) const {
    const double read = (Width(call.shape) + 2 * KeyWidth(call.shape)) * ValueBytes(call);
    Other(call.tokens * (read + call.shape.kv_heads * kernels::Fp8HeadBytes(call.shape.head_dim)));
  }

  void operator()(const cuda::DequantizeCall& call) const {
    Other(1.0 * call.rows * call.width *
          (ValueBytes(call) + (call.has_nibbles ? 0.5 : 1) + kFloat / call.group));
  }

  // Only the card knows the experts that rows chose, so they count as spread evenly.
  void operator()(const cuda::ProductCall& call) const {
    const double used = call.experts * (1 - std::pow(1 - 1.0 / call.experts, call.rows));
    const double each = call.bits == 0 ? ValueBytes(call) : call.bits / 8.0 + kFloat / call.group;
    const double matrix = 1.0 * call.outputs * call.width;
    AddEffort(stream_, "products",
              {2 * call.rows * matrix,
               used * matrix * each + ValueBytes(call) * call.rows * (call.width + call.outputs)});
  }
  void operator()(const cuda::GroupedCall& call) const { (*this)(call.product); }

  void operator()(const cuda::RouteCall& call) const {
    Other(call.tokens * (Is("Choose") ? kFloat * call.experts : 3.0 * 8 * call.count));
  }

  void operator()(const cuda::RouteBackwardCall& call) const { Rows(call.gate, 3); }

  // The gate would move as much without LoRA, so that counts apart.
  void operator()(const cuda::GatedLowRankCall& call) const {
    (*this)(call.gate);
    const double tokens = call.gate.tokens, a = 1.0 * call.ranks * call.gate.width;
    AddEffort(stream_, "low rank", {2 * tokens * a, kBf16 * (a + tokens * call.columns)});
  }

  void operator()(const cuda::LowRankGradientCall& call) const {
    double outputs = 0;
    for (int i = 0; i < call.run_count; ++i) outputs += call.runs[i].outputs;
    const double tokens = call.tokens, b = outputs * call.rank;
    const double parts = kFloat * (tokens * call.blocks() * call.rank + call.bands() * b);
    const double narrow = kBf16 * tokens * call.columns;
    if (Is("Parts")) return AddEffort(stream_, "low rank", {0, parts + narrow + 2 * kFloat * b});
    if (call.gate.grad) (*this)(call.gate);
    const double wide = call.gate.grad ? 0 : kBf16 * tokens * outputs;
    AddEffort(stream_, "low rank", {4 * tokens * b, wide + parts + narrow + kBf16 * b});
  }

  void operator()(const cuda::LowRankCall& call) const {
    AddEffort(stream_, "low rank", {0, ValueBytes(call) * call.rows * (call.width + call.outputs)});
  }

  void operator()(const cuda::DeltaStepCall& call) const {
    const double state = 1.0 * call.value_heads * call.key_dim * call.value_dim;
    const double values = Is("Convolve") ? (2.0 * call.history + 2) * call.channels : 2 * state;
    AddEffort(stream_, "cache", {0, kFloat * call.rows * values});
  }

  void operator()(const cuda::DeltaSlabCall& call) const {
    constexpr double kTile = kBf16 * kernels::kDeltaChunk * kernels::kFusedDeltaDim;
    const double mixed = 1.0 * call.channels / kernels::kFusedDeltaDim / call.value_heads;
    // The tiles that a kernel moves for each value head of each chunk. A state has two.
    const std::map<std::string, double> tiles = {{"MixKernel", 2 * mixed},
                                                 {"SolveKernel", mixed - 1 + 1.5},
                                                 {"ScanKernel<false>", mixed + 3.5},
                                                 {"ScanKernel<true>", mixed + 8.5},
                                                 {"ScanBackwardKernel", mixed + 4.5},
                                                 {"GradientKernel", mixed + 8},
                                                 {"MixBackwardKernel", 2 * mixed + 3}};
    for (const auto& [kernel, count] : tiles) {
      if (Is(kernel)) Other(count * kTile * call.chunks * call.value_heads);
    }
    if (Is("Scan")) Other(4 * 2 * kTile * call.runs * call.value_heads);
  }

  void operator()(const cuda::SampleCall& call) const {
    Other(kFloat * call.logits.rows * call.logits.vocabulary);
  }

  void operator()(const cuda::LogProbsCall& call) const {
    Other((kFloat + (call.grad ? ValueBytes(call) : 0)) * call.logits.rows *
          call.logits.vocabulary);
  }

  void operator()(const cuda::SimpleDecodeCall& call) const {
    ReadCache(call.reader, ValueBytes(call));
  }
  void operator()(const cuda::DecodeCall& call) const {
    Other(2 * kBf16 * call.reader.rows * 2 * KeyWidth(call.rotary.shape));
    ReadCache(call.reader, kBf16);
  }

  void operator()(const cuda::PackedCall& call) const { Attend(call, /*backward=*/false); }
  void operator()(const cuda::PackedBackwardCall& call) const {
    if (!Is("Statistics")) Attend(call.forward, /*backward=*/true);
  }

  void operator()(const cuda::SumCopiesCall& call) const {
    const cuda::PackedToken* const tokens = Uploaded(call.token_table);
    double rows = 0;
    for (int i = 0; i < call.tokens; ++i) rows += 1 + tokens[i].readers;
    Other(kBf16 * rows * call.width);
  }

  void operator()(const cuda::JoinPassesCall& call) const {
    Other(3 * kBf16 * SampleRows(call.token_table, call.tokens) * call.width);
  }

  void operator()(const cuda::AddPassCall& call) const {
    const double samples = SampleRows(call.token_table, call.tokens);
    Other(3 * kBf16 * (samples * call.width + (call.tokens - samples) * 2 * call.key_width));
  }

 private:
  static double SampleRows(const cuda::PackedToken* table, int tokens) {
    return std::count_if(Uploaded(table), Uploaded(table) + tokens,
                         [](const cuda::PackedToken& token) { return token.prefix_length > 0; });
  }

  bool Is(const std::string& part) const { return name_.find(part) != std::string::npos; }
  void Other(double bytes) const { AddEffort(stream_, "other", {0, bytes}); }

  template <typename Call>
  void Rows(const Call& call, double matrices) const {
    Other(matrices * ValueBytes(call) * call.tokens * call.width);
  }

  void ReadCache(const cuda::CacheReader& call, double value_bytes) const {
    Other(2 * value_bytes * call.rows * Width(call.shape));
    const int dim = call.shape.head_dim;
    const double head = call.cache.key_factors ? kernels::Fp8HeadBytes(dim) : 2 * dim * value_bytes;
    AddEffort(stream_, "cache", [call, head] {
      const int* const starts = Uploaded(call.group_starts);
      const int *prompts = Uploaded(call.prompt.lengths), *own = Uploaded(call.own.lengths);
      double tokens = 0;
      for (int group = 0; group < call.rows && starts[group] < starts[group + 1]; ++group) {
        int shortest = call.rule.window;
        for (int row = starts[group]; row < starts[group + 1]; ++row) {
          tokens += std::min(own[row], call.rule.window);
          shortest = std::min(shortest, own[row]);
        }
        tokens += std::min(prompts[group], call.rule.window - shortest);
      }
      return Effort{0, tokens * call.shape.kv_heads * head};
    });
  }

  void Attend(const cuda::PackedCall& call, bool backward) const {
    const cuda::TokenBlock* const blocks = Uploaded(call.blocks);
    double pairs = 0;
    for (int i = 0; i < call.block_count; ++i) {
      const auto& [begin, count, segment_begin, prefix_begin, prefix_length, readers] = blocks[i];
      pairs += CausalPairs(count, prefix_length + begin + count - segment_begin, call.rule.window);
    }
    AddEffort(stream_, "attention", {AttentionFlops(pairs, Width(call.shape), backward)});
  }

  cuda::Stream stream_;
  const std::string& name_;
};

}  // namespace

void AddKernelEffort(cuda::Stream stream, const std::string& name, const cuda::KernelCall& call) {
  if (CountsEffort()) std::visit(Meter(stream, name), call);
}

}  // namespace sim_gpu
