#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

// The bounds that ops keep on their temporary memory. The memory plan counts on them, so this file
// needs no LibTorch.
namespace cohort::kernels {

inline constexpr int kPageTokens = 32;

// FusedLogProbs, whatever the number of tokens.
constexpr int64_t LogitScratchBytes(int64_t vocabulary, bool gpu) {
  constexpr int64_t kMostBytesPerLogit = 32;  // One row always fits.
  return std::max(int64_t{gpu ? 1024 : 128} << 20, kMostBytesPerLogit * vocabulary);
}

// Flash attention and cuDNN take a copy of a prompt's keys for each sample. Beyond this many keys
// for each token, the kernel that reads prompts in place is used.
inline constexpr int kMostFlashKeysPerToken = 2;
inline constexpr int kMostCudnnKeysPerToken = 6;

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

// The values of the adapter that the optimizer works on at once.
inline constexpr int64_t kOptimizerValues = 1 << 25;

// The rows that SplitLogProbs widens to float32 at once.
inline constexpr int64_t kSplitProductRows = 1024;

}  // namespace cohort::kernels
