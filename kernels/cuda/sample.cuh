#pragma once

#include "kernels/cuda/logit_row.cuh"
#include "kernels/draws.h"

// The sampler of kernels/draws.h, with a thread block for each row. One pass finds the top and the
// log-sum-exp of every block of ids; those give the log-prob's denominator and choose a block, and
// only that block is read again. top_k and top_p each find their lowest score by radix selection.
namespace cohort::kernels::cuda {
namespace {

constexpr int kLaneIds = kSampleBlock / kWarp;
constexpr int kRadixBits = 11;
constexpr int kBins = 1 << kRadixBits;

// Followed by two floats for each block of ids.
struct SampleShared {
  char reductions[kReduceBytes];
  uint32_t bins[kBins];
  uint32_t lane_sums[kWarp];
  uint32_t wanted;
  int chosen_bin;
};

__device__ __forceinline__ float FromOrderedBits(uint32_t bits) {
  return __uint_as_float(bits >> 31 ? bits & 0x7FFFFFFF : ~bits);
}

// The first i in [begin, end) with the highest value(i).
template <typename Value>
__device__ __forceinline__ int BlockArgMax(int begin, int end, Value value) {
  uint64_t best = 0;
  for (int i = begin + threadIdx.x; i < end; i += blockDim.x) {
    best = Max()(best, RankOf(value(i), i));
  }
  return ~static_cast<uint32_t>(BlockReduce(best, Max(), uint64_t{0}));
}

// Every thread of the block calls each method, and all get the same result.
template <int N>
class RowSampler {
 public:
  __device__ explicit RowSampler(const LogitRow& row)
      : row_(row),
        blocks_(DivideUp(row.all.vocabulary, kSampleBlock)),
        shared_(Shared<SampleShared>()),
        tops_(reinterpret_cast<float*>(shared_ + 1)),
        masses_(tops_ + blocks_) {}

  // Weighs each block's ids from the score `lowest` up. Returns their log-sum-exp over the row,
  // which is not finite if a logit is NaN or +infinity, or if no id is allowed.
  __device__ float Weigh(float lowest, bool is_first) {
    bool is_sound = true;
    for (int block = threadIdx.x / kWarp; block < blocks_; block += blockDim.x / kWarp) {
      float mass = -INFINITY;
      if (is_first || tops_[block] >= lowest) {
        const Floats<kLaneIds> scores = Scores(block, is_sound);
        float top = -INFINITY, sum = 0;
#pragma unroll
        for (int i = 0; i < kLaneIds; ++i) top = fmaxf(top, scores[i]);
        top = WarpReduce(top, Max());
#pragma unroll
        for (int i = 0; i < kLaneIds; ++i) sum += scores[i] >= lowest ? Exp(scores[i] - top) : 0;
        sum = WarpReduce(sum, Sum());
        if (top > -INFINITY) mass = top + logf(sum);
        if (is_first && threadIdx.x % kWarp == 0) tops_[block] = top;
      }
      if (threadIdx.x % kWarp == 0) masses_[block] = mass;
    }
    __syncthreads();
    float top = -INFINITY, sum = is_sound ? 0 : NAN;
    for (int i = threadIdx.x; i < blocks_; i += blockDim.x) top = fmaxf(top, masses_[i]);
    top = BlockMax(top);
    for (int i = threadIdx.x; i < blocks_; i += blockDim.x) sum += Exp(masses_[i] - top);
    return top + logf(BlockSum(sum));
  }

  // The highest score such that the ids from it up weigh at least `wanted`, or `lowest` if all
  // from there up weigh less. Weights are integers, so the order of the atomics does not matter.
  template <typename Weight>
  __device__ float Select(float lowest, uint32_t wanted, Weight weight) {
    uint32_t found = 0;  // The answer's ordered bits above `known`.
    for (int known = 32; known > 0;) {
      const int shift = max(known - kRadixBits, 0);
      const uint32_t span = static_cast<uint32_t>((uint64_t{1} << known) - 1);
      const uint32_t floor = max(found, OrderedBits(lowest));
      for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) shared_->bins[bin] = 0;
      __syncthreads();
      for (int block = threadIdx.x / kWarp; block < blocks_; block += blockDim.x / kWarp) {
        if (OrderedBits(tops_[block]) < floor) continue;
        bool unused = true;
        const Floats<kLaneIds> scores = Scores(block, unused);
#pragma unroll
        for (int i = 0; i < kLaneIds; ++i) {
          const uint32_t bits = OrderedBits(scores[i]);
          if (bits < floor || bits - found > span) continue;
          const uint32_t amount = weight(scores[i]);
          if (amount != 0) atomicAdd(&shared_->bins[(bits - found) >> shift], amount);
        }
      }
      const int bin = FindBin(wanted);
      if (bin < 0) return lowest;
      found |= static_cast<uint32_t>(bin) << shift;
      known = shift;
    }
    return FromOrderedBits(found);
  }

  __device__ int Greedy() const {
    const int block = BlockArgMax(0, blocks_, [&](int i) { return tops_[i]; });
    return ArgMaxInBlock(block, [&](int id) { return row_.ScoreOf(id); });
  }

  __device__ int Draw(uint64_t key, float lowest) const {
    const uint64_t block_key = Derive(key, kBlockNoise), token_key = Derive(key, kTokenNoise);
    const int block =
        BlockArgMax(0, blocks_, [&](int i) { return masses_[i] + Gumbel(block_key, i); });
    return ArgMaxInBlock(block, [&](int id) {
      const float score = row_.ScoreOf(id);
      return score >= lowest ? score + Gumbel(token_key, id) : -INFINITY;
    });
  }

 private:
  // This lane's share of a block's scores.
  __device__ Floats<kLaneIds> Scores(int block, bool& is_sound) const {
    // All the loads come before any use, so that they are in flight together.
    Floats<N> logits[kLaneIds / N];
    Vector<uint8_t, N> banned[kLaneIds / N];
    const int first = block * kSampleBlock + threadIdx.x % kWarp * N;
#pragma unroll
    for (int v = 0; v < kLaneIds / N; ++v) {
      const int id = min(first + v * kWarp * N, row_.all.vocabulary - N);
      logits[v] = Load<float, N>(row_.data, id);
      banned[v] = row_.template Banned<N>(id);
    }
    Floats<kLaneIds> scores;
#pragma unroll
    for (int i = 0; i < kLaneIds; ++i) {
      const float logit = logits[i / N][i % N];
      const bool is_past_end = first + i / N * kWarp * N >= row_.all.vocabulary;
      is_sound &= logit < INFINITY;
      scores[i] = row_.Score(row_.Capped(logit), banned[i / N][i % N] || is_past_end);
    }
    return scores;
  }

  // Walks the bins from the top to the one that reaches `wanted`, and takes those above it off
  // `wanted`. Returns -1 if none does.
  __device__ int FindBin(uint32_t& wanted) const {
    constexpr int kLaneBins = kBins / kWarp;
    __syncthreads();
    if (threadIdx.x < kWarp) {
      uint32_t sum = 0;
      for (int i = 0; i < kLaneBins; ++i) {  // Each lane starts in another memory bank.
        sum += shared_->bins[threadIdx.x * kLaneBins + (i + threadIdx.x) % kLaneBins];
      }
      shared_->lane_sums[threadIdx.x] = sum;
      __syncwarp();
    }
    if (threadIdx.x == 0) {
      int lane = kWarp - 1;
      while (lane >= 0 && shared_->lane_sums[lane] < wanted) wanted -= shared_->lane_sums[lane--];
      int bin = (lane + 1) * kLaneBins - 1;
      while (bin >= 0 && shared_->bins[bin] < wanted) wanted -= shared_->bins[bin--];
      shared_->chosen_bin = bin;
      shared_->wanted = wanted;
    }
    __syncthreads();
    wanted = shared_->wanted;
    return shared_->chosen_bin;
  }

  template <typename Value>
  __device__ int ArgMaxInBlock(int block, Value value) const {
    const int first = block * kSampleBlock;
    return BlockArgMax(first, min(first + kSampleBlock, row_.all.vocabulary), value);
  }

  const LogitRow& row_;
  const int blocks_;
  SampleShared* const shared_;
  float* const tops_;
  float* const masses_;
};

template <int N>
__global__ void __launch_bounds__(kMostThreads) SampleKernel(SampleCall call) {
  const float* const options = call.rows + 3 * blockIdx.x;
  const bool is_greedy = options[0] == 0;
  const uint32_t top_k =
      options[1] < call.logits.vocabulary ? static_cast<uint32_t>(options[1]) : 0;
  const float top_p = options[2];
  Logits logits = call.logits;
  logits.inverse_temperature = is_greedy ? 1 : 1 / options[0];
  const LogitRow row(logits);
  RowSampler<N> sampler(row);
  const float total = sampler.Weigh(-INFINITY, /*is_first=*/true);
  int token = -1;
  if (fabsf(total) < INFINITY && is_greedy) {
    token = sampler.Greedy();
  } else if (fabsf(total) < INFINITY) {
    constexpr float kWhole = 0x1p31f;  // The integer weight of a probability of 1.
    float lowest = -INFINITY, kept = total;
#pragma unroll 1
    for (int rule = 0; rule < 2; ++rule) {
      const bool is_top_k = rule == 0;
      if (is_top_k ? top_k == 0 : top_p >= 1) continue;
      const uint32_t wanted = is_top_k ? top_k : static_cast<uint32_t>(ceilf(top_p * kWhole));
      lowest = sampler.Select(lowest, wanted, [&](float score) {
        return is_top_k ? 1 : static_cast<uint32_t>(rintf(Exp(score - kept) * kWhole));
      });
      kept = sampler.Weigh(lowest, /*is_first=*/false);
    }
    token = sampler.Draw(call.keys[blockIdx.x], lowest);
  }
  if (threadIdx.x != 0) return;
  call.tokens[blockIdx.x] = token;
  call.logprobs[blockIdx.x] = token < 0 ? NAN : row.ScoreOf(token) - total;
}

void Run(const SampleCall& call, Stream stream) {
  const Logits& logits = call.logits;
  const int blocks = DivideUp(logits.vocabulary, kSampleBlock);
  const bool is_wide = logits.vocabulary % 4 == 0 && AreAligned(logits.data, logits.banned);
  Launch(is_wide ? SampleKernel<4> : SampleKernel<1>, logits.rows,
         ThreadsFor(blocks * kWarp, kMostThreads),
         sizeof(SampleShared) + 2 * blocks * sizeof(float), stream, call);
}

}  // namespace
}  // namespace cohort::kernels::cuda
