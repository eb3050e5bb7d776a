#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <span>
#include <vector>

#include "kernels/cpu/buffer.h"
#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/rows.h"
#include "kernels/cpu/scores.h"
#include "kernels/draws.h"
#include "kernels/pointers.h"

namespace cohort::kernels {
namespace {

using cpu::LoopsOfScores;

std::span<float> Block(std::span<float> row, size_t block) {
  const size_t first = block * kSampleBlock;
  return row.subspan(first, std::min<size_t>(kSampleBlock, row.size() - first));
}

size_t BlockCount(std::span<float> row) { return (row.size() + kSampleBlock - 1) / kSampleBlock; }

// Each block's log-sum-exp.
std::vector<float> BlockMasses(std::span<float> scores) {
  std::vector<float> masses(BlockCount(scores));
  for (size_t b = 0; b < masses.size(); ++b) {
    const std::span<float> block = Block(scores, b);
    masses[b] = LoopsOfScores().LogSumExp(block.data(), block.size());
  }
  return masses;
}

double LogSumExp(std::span<const float> x) {
  const double top = *std::ranges::max_element(x);
  double sum = 0;
  for (const float value : x) sum += std::exp(value - top);
  return top + std::log(sum);
}

float LowestOfTopK(std::span<const float> scores, int top_k) {
  std::vector<float> top(top_k);
  std::ranges::partial_sort_copy(scores, top, std::greater());
  return top.back();
}

float LowestOfTopP(std::span<const float> scores, double total, double top_p) {
  // All the ids under this score together weigh less than 1 - top_p, so they need no sorting.
  const float floor = total + std::log((1 - top_p) / scores.size());
  std::vector<float> candidates;
  for (const float score : scores) {
    if (score >= floor) candidates.push_back(score);
  }
  std::ranges::sort(candidates, std::greater());
  double mass = 0;
  for (const float score : candidates) {
    mass += std::exp(score - total);
    if (mass >= top_p) return score;
  }
  return floor;
}

// The counter, from `first` on, whose score plus noise is highest.
int NoisyArgmax(std::span<const float> scores, uint64_t key, int first) {
  int best = 0;
  float top = -INFINITY;
  for (int i = 0; i < scores.size(); ++i) {
    // The noise is below -log(uniform), which the uniform's leading zeros bound.
    if (scores[i] + 0.7f * (std::countl_zero(Derive(key, first + i)) + 1) < top) continue;
    const float noisy = scores[i] + Gumbel(key, first + i);
    if (noisy > top) {
      top = noisy;
      best = i;
    }
  }
  return first + best;
}

std::pair<int64_t, float> SampleRow(std::span<float> row, uint64_t key, const bool* banned,
                                    float softcap, const RowSampling& options) {
  const int n = row.size();
  const float temperature = options.temperature;
  if (!LoopsOfScores().AllBelowInfinity(row.data(), n)) return {-1, NAN};
  if (softcap > 0) LoopsOfScores().Softcap(row.data(), n, 1, softcap, nullptr);
  const float top =
      LoopsOfScores().ScaleAndBan(row.data(), banned, n, temperature == 0 ? 1 : 1 / temperature);
  std::vector<float> masses = BlockMasses(row);
  const double total = LogSumExp(masses);
  if (!std::isfinite(total)) return {-1, NAN};

  int token = 0;
  if (temperature == 0) {
    token = std::ranges::find(row, top) - row.begin();
  } else {
    const auto ban_below = [&](float lowest) {
      LoopsOfScores().BanBelow(row.data(), n, lowest);
      masses = BlockMasses(row);
    };
    if (options.top_k > 0 && options.top_k < n) ban_below(LowestOfTopK(row, options.top_k));
    if (options.top_p < 1) ban_below(LowestOfTopP(row, LogSumExp(masses), options.top_p));
    const int block = NoisyArgmax(masses, Derive(key, kBlockNoise), 0);
    token = NoisyArgmax(Block(row, block), Derive(key, kTokenNoise), block * kSampleBlock);
  }
  return {token, row[token] - total};
}

// Returns the log-prob and the entropy. Writes d logprob / d logits to `grad`, if given, which may
// begin where the row does.
std::pair<float, float> ReduceRow(std::span<float> row, int64_t target, const bool* banned,
                                  const LogitOptions& options, cpu::Row grad) {
  const int n = row.size();
  std::vector<float> slope(options.softcap > 0 ? n : 0);
  if (options.softcap > 0) LoopsOfScores().Softcap(row.data(), n, 1, options.softcap, slope.data());
  const float top = LoopsOfScores().ScaleAndBan(row.data(), banned, n, 1 / options.temperature);
  const float target_score = row[target] - top;
  double sum = 0;
  double moment = 0;
  for (size_t b = 0; b < BlockCount(row); ++b) {  // By block, so that no float32 sum grows long.
    const std::span<float> block = Block(row, b);
    sum += LoopsOfScores().Exponentiate(block.data(), block.size(), top, moment);
  }
  if (grad) {
    row[target] -= sum;
    if (options.softcap > 0) cpu::Loops().Multiply(row.data(), slope.data(), n, row.data());
    cpu::Loops().Scale(row.data(), n, -1 / (sum * options.temperature), grad);
  }
  return {target_score - std::log(sum), std::log(sum) - moment / sum};
}

}  // namespace

Samples CpuOps::Sample(const at::Tensor& logits, const at::Tensor& keys,
                       const SamplingOptions& options) const {
  const size_t vocabulary = logits.size(1);
  Samples result = {.tokens = EmptyLike(keys), .logprobs = logits.new_empty(keys.sizes())};
  cpu::ParallelFor(logits.size(0), vocabulary, [&](int64_t r) {
    std::tie(Data<int64_t>(result.tokens)[r], Data(result.logprobs)[r]) =
        SampleRow({Data(logits) + r * vocabulary, vocabulary}, Data<uint64_t>(keys)[r],
                  Data<bool>(options.banned), options.softcap, Data<RowSampling>(options.rows)[r]);
  });
  return result;
}

TokenLogProbs CpuOps::FusedLogProbs(const at::Tensor& hidden, const Matrix& weight,
                                    const at::Tensor& targets, const LogitOptions& options,
                                    bool with_grad) const {
  const int64_t tokens = hidden.size(0), vocabulary = RowsOf(weight);
  TokenLogProbs result = {.logprobs = hidden.new_empty({tokens}, at::kFloat),
                          .entropy = hidden.new_empty({tokens}, at::kFloat)};
  if (with_grad) result.grad_hidden = EmptyLike(hidden);
  if (tokens == 0) return result;

  // An odd number of cache lines apart, the rows do not evict each other.
  const int64_t stride = cpu::RoundUp(vocabulary, 32) + 16;
  const int64_t most = std::max<int64_t>(LogitScratchBytes(vocabulary, false) / (4 * stride), 1);
  const int64_t chunk = cpu::DivideUp(tokens, cpu::DivideUp(tokens, most));
  // Memory of this size would be mapped afresh in each call, and fault in page by page.
  thread_local cpu::Buffer<float> buffer;
  const at::Tensor scratch = at::from_blob(buffer.Get(most * stride), {chunk, stride}, at::kFloat);
  for (int64_t begin = 0; begin < tokens; begin += chunk) {
    const int64_t rows = std::min(chunk, tokens - begin);
    const auto part = [&](const at::Tensor& all) {
      return all.narrow(0, 0, rows).narrow(1, 0, vocabulary);
    };
    Product(hidden.narrow(0, begin, rows), weight, part(scratch), {});
    cpu::ParallelFor(rows, vocabulary, [&](int64_t r) {
      const int64_t target = Data<int64_t>(targets)[begin + r];
      TORCH_CHECK(target >= 0 && target < vocabulary, "Token ", target,
                  " is not in the vocabulary");
      float* const row = Data(scratch) + r * stride;
      std::tie(Data(result.logprobs)[begin + r], Data(result.entropy)[begin + r]) =
          ReduceRow({row, static_cast<size_t>(vocabulary)}, target, Data<bool>(options.banned),
                    options, with_grad ? cpu::Row(row, !IsFloat32(hidden)) : cpu::Row());
    });
    if (!with_grad) continue;
    Product(part(scratch.view(hidden.scalar_type())), weight,
            result.grad_hidden.narrow(0, begin, rows), {.backward = true});
  }
  return result;
}

}  // namespace cohort::kernels
