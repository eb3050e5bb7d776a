#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "runtime/base/random.h"

// The bounds that ops keep on their temporary memory. The memory plan counts on them, so this file
// needs no LibTorch.
namespace cohort::kernels {

inline constexpr int kPageTokens = 32;

// Counts a cache's heads of single tokens.
COHORT_HOST_DEVICE constexpr int64_t HeadAt(int64_t slot, int kv_heads, int kv_head) {
  return (slot / kPageTokens * kv_heads + kv_head) * kPageTokens + slot % kPageTokens;
}

// FusedLogProbs, whatever the number of tokens.
constexpr int64_t LogitScratchBytes(int64_t vocabulary, bool gpu) {
  constexpr int64_t kMostBytesPerLogit = 32;  // One row always fits.
  return std::max(int64_t{gpu ? 1024 : 128} << 20, kMostBytesPerLogit * vocabulary);
}

// Flash attention and cuDNN read a prompt in place in a second pass, which reads the queries and
// writes the result again. Up to this many keys for each token, a copy of the prompt's keys for
// each sample moves fewer bytes.
inline constexpr int kMostCopiedKeysPerToken = 2;

// Flash attention's backward pass pads each sequence by this many float32 rows. It is not used
// where they would be more than MostFlashPadding.
inline constexpr int kFlashPaddingPerSequence = 128;
constexpr int64_t MostFlashPadding(int64_t tokens) { return std::max<int64_t>(2 * tokens, 4096); }

// cuDNN compiles a plan for each size of batch, so it is given only these.
constexpr int64_t CudnnRows(int64_t rows) {
  return std::max<int64_t>(std::bit_ceil(static_cast<uint64_t>(rows)), 1024);
}

// cuDNN's backward pass holds the gradients of the queries, and those of the keys and the values
// for each query head, in float32. An eighth more of the first covers its sums of rows. `width` is
// heads times head_dim. It is not used where it asks for more.
constexpr int64_t CudnnWorkspaceBound(int64_t tokens, int64_t keys, int64_t width) {
  return 4 * width * (CudnnRows(tokens) * 9 / 8 + 2 * CudnnRows(keys)) + (1 << 20);
}

// The twin of packed attention holds the scores of this many queries at a time.
inline constexpr int kTwinBlockQueries = 256;

// Up to this many rows are multiplied straight from a matrix's codes, unless a card finds
// otherwise.
inline constexpr int kUsualQuantizedRows = 64;

// Plain ATen quantises and dequantises this many values at a time, in at most 32 bytes for each.
inline constexpr int64_t kQuantizedChunkValues = 1 << 21;

// DeltaNet works on a slab of chunks at a time. A slab takes at least kLeastDeltaSteps chunks of
// each sequence in it, unless that ends, and the backward pass needs the states between slabs.
inline constexpr int kDeltaChunk = 64;
constexpr int DeltaSlabChunks(bool gpu, bool fused) { return fused ? 128 : gpu ? 32 : 8; }
inline constexpr int kLeastDeltaSteps = 4;
inline constexpr int kMostDeltaHistory = 8;
inline constexpr float kDeltaKeyEpsilon = 1e-6;

// Its fused kernels take the published models' sizes, in bfloat16. Rows must keep 16-byte
// alignment.
inline constexpr int kFusedDeltaDim = 128;
inline constexpr int kFusedDeltaHistory = 3;
constexpr bool FitsDeltaKernels(int value_heads, int key_dim, int value_dim, int history) {
  return value_heads % 4 == 0 && key_dim == kFusedDeltaDim && value_dim == kFusedDeltaDim &&
         history == kFusedDeltaHistory;
}

// Decode attention on tensor cores cuts a prompt's cache, and a sample's, into at most so many
// parts.
inline constexpr int kMostDecodeSplits = 16;

// Attention on tensor cores takes bfloat16 heads of these sizes, aligned to 16 bytes.
constexpr bool FitsTensorCores(int head_dim) {
  return head_dim == 32 || head_dim == 64 || head_dim == 128 || head_dim == 256;
}

// LoRA's own kernels keep a strip of B and of its gradient in registers. At higher ranks, the parts
// of their sums would outweigh the second read of the gradient that they save.
inline constexpr int kMostFusedRank = 32;
inline constexpr int kStripColumns = 32;
inline constexpr int kMostLowRankBlocks = 192;
constexpr bool FitsLowRankKernels(int rank) { return rank <= kMostFusedRank && rank % 2 == 0; }
COHORT_HOST_DEVICE constexpr int LowRankWarps(int rank) { return rank <= 16 ? 16 : 8; }
constexpr int LowRankBlockOutputs(int rank, bool gated) {
  return LowRankWarps(rank) * kStripColumns * (gated ? 1 : 2);
}

// Those parts, for a joined product whose outputs lie in at most kMostGradientRuns runs.
inline constexpr int kMostGradientRuns = 6;
constexpr int64_t LowRankScratchBytes(int64_t tokens, int outputs, int rank) {
  const int64_t blocks = outputs / LowRankBlockOutputs(rank, true) + kMostGradientRuns;
  return int64_t{4} * rank *
         (tokens * blocks +
          std::max(kMostLowRankBlocks * LowRankBlockOutputs(rank, false), outputs));
}

// The values of the adapter that the optimizer works on at once.
inline constexpr int64_t kOptimizerValues = 1 << 25;

// The rows that SplitLogProbs widens to float32 at once.
inline constexpr int64_t kSplitProductRows = 1024;

}  // namespace cohort::kernels
