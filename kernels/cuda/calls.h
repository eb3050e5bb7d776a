#pragma once

#include <cstdint>
#include <variant>

#include "kernels/scratch.h"
#include "runtime/base/random.h"

struct CUstream_st;

// The arguments of each CUDA kernel, as plain pointers and sizes. This is all that LibTorch code
// and CUDA code know of each other. A void pointer is to bfloat16 if `is_bf16` is set and otherwise
// to float32. A null pointer means "none". Shapes are those of the ops. A stride is the distance,
// in elements, between the rows of a matrix that may have margins.
namespace cohort::kernels::cuda {

using Stream = CUstream_st*;

COHORT_HOST_DEVICE constexpr int DivideUp(int a, int b) { return (a + b - 1) / b; }

// Whether 16 bytes at a time can be moved at each.
template <typename... Pointers>
bool AreAligned(const Pointers*... pointers) {
  return ((reinterpret_cast<uintptr_t>(pointers) | ...) & 15) == 0;
}

struct NormWeights {
  const void* weight;
  float epsilon, offset;
};

struct NormCall {
  bool is_bf16;
  int tokens, width;
  NormWeights norm;
  const void *x, *residual;
  void *sum, *normed;  // `sum` is written only with a residual.
  int normed_stride;
};

struct NormBackwardCall {
  bool is_bf16;
  int tokens, width;
  NormWeights norm;
  const void *sum, *grad_normed, *grad_sum;
  void* grad;
  int grad_normed_stride, grad_sum_stride, grad_stride;
};

struct HeadShape {
  int heads, kv_heads, head_dim;
};

// KvPages.
struct Pages {
  void *keys, *values;
  uint8_t *key_factors, *value_factors;
};

struct StoreFp8Call {
  bool is_bf16;
  int tokens;
  HeadShape shape;
  const void *q, *k, *v;
  Pages cache;
  const int64_t* slots;
};

// Forward, this reads `joined` and writes q, k, v and the cache. With `grad_joined`, q, k and v are
// gradients, which it reads.
struct RotaryCall {
  bool is_bf16;
  int tokens;
  HeadShape shape;
  NormWeights q_norm, k_norm;
  const float *cos, *sin;
  const void* joined;
  void *q, *k, *v;
  void *cached_keys, *cached_values;
  const int64_t* slots;
  void* grad_joined;
  int grad_joined_stride;
};

// With `grad`, `out` is the gradient of `gate_up`.
struct GateCall {
  bool is_bf16, is_gelu;
  int tokens, width;
  const void *gate_up, *grad;
  void* out;
  int out_stride;
};

struct DropoutCall {
  bool is_bf16;
  int tokens, width;
  uint32_t threshold;
  float factor;
  uint64_t salt;
  const uint64_t* keys;
  const void* x;
  void* out;
};

// `width`, `group` and the stride are multiples of 8, and `codes` and `out` are aligned.
struct DequantizeCall {
  bool is_bf16, has_nibbles;
  int rows, width, group;
  const uint32_t* codes;
  const float *scales, *table;
  void* out;
  int out_stride;
};

// Each row of x times the transposed matrix of its expert. Without `ends` there is one matrix, and
// the product is added to `out`.
struct ProductCall {
  // Whether the kernel on tensor cores takes it.
  bool FitsTensorCores() const {
    return is_bf16 && width % 64 == 0 && group % 16 == 0 && x_stride % 8 == 0 &&
           AreAligned(x, weights);
  }

  bool is_bf16;
  int bits;  // Of a code. 0 for weights that are not quantised.
  int rows, outputs, width, group, experts;
  const int* ends;
  const int64_t* x_rows;  // The row of x that each reads, unless that is its own.
  const void *x, *weights;
  const float *scales, *table;
  void* out;
  int x_stride, out_stride;
};

// The same with `ends`, for many rows. With `backward` the matrices are not transposed.
struct GroupedCall {
  bool FitsTensorCores() const { return product.FitsTensorCores() && product.outputs % 64 == 0; }

  ProductCall product;
  bool backward;
};

// A matrix of experts' numbers, each of `bytes` bytes.
struct ExpertNumbers {
  void* data;
  int bytes, stride;
};

struct RouteCall {
  bool renormalize;
  int tokens, experts, count;
  const float* logits;
  ExpertNumbers given, record;
  int64_t *chosen, *places, *place_tokens;
  float* shares;
  int* ends;
};

// The gate's `grad` is that of its result, and its `out` gets that of the logits.
struct RouteBackwardCall {
  GateCall gate;
  bool renormalize;
  int tokens, experts, count;
  const float *logits, *shares, *weights;
  const int64_t *chosen, *places;
};

struct CollectCall {
  bool is_bf16;
  int tokens, width, count;
  const void* x;
  const int64_t* places;
  const float* weights;
  void* out;
};

// In bfloat16. `low_rank` has the stride of the gate's `out`.
struct GatedLowRankCall {
  GateCall gate;
  int ranks, columns, a_stride;
  const void* a;
  void* low_rank;
};

// LowRankSite::Run, with the thread blocks that lie across it.
struct GradientRun {
  float* sum;
  int first_output, outputs, first_rank, first_block, blocks;
};

// In bfloat16. `wide` is the gradient, or with a gate's `grad` its gate_up.
struct LowRankGradientCall {
  int blocks() const { return runs[run_count - 1].first_block + runs[run_count - 1].blocks; }
  COHORT_HOST_DEVICE int bands() const { return DivideUp(tokens, band_rows); }

  int tokens, outputs, rank, columns;
  float scale;
  const void *wide, *low_rank, *b;
  void* out;
  int stride, low_rank_stride, b_stride, out_stride;
  GateCall gate;
  int run_count, band_rows;
  GradientRun runs[kMostGradientRuns];
  float *row_parts, *column_parts;  // Scratch: [blocks, tokens, rank] and [bands, outputs, rank].
};

struct FactorAddress {
  const void *a, *b;
  int64_t a_stride, b_stride, ranks;
};

struct LowRankCall {
  bool is_bf16;
  int rows, width, outputs;
  const void* x;
  int x_stride;
  const int* adapters;
  const FactorAddress* table;
  void* out;
};

struct DeltaStepCall {
  bool is_bf16;
  int rows, key_heads, value_heads, key_dim, value_dim, history, channels, columns;
  float epsilon;
  const void* joined;
  const float *convolution, *rate, *bias, *norm;
  const int *sources, *targets;
  float *matrices, *tails;
  float* mixed;  // Scratch, [rows, channels].
  void* out;
  int out_stride;
};

// Up to kDeltaChunk rows of one run, from `row` of the batch. In its slab the run has `before` rows
// before these, and `rest` from the first of these on.
struct DeltaChunk {
  int64_t run, row, before, rest;
};

struct alignas(16) DeltaGates {
  float beta[kDeltaChunk];
  float sums[kDeltaChunk];  // Of the log-decays up to each row, in base 2.
};

// In bfloat16. Scratch arrays have a tile for each head of each chunk, with zeros where the chunk
// has no row. With `grad_out` it is the backward pass, and `out` is the gradient of `joined`.
struct DeltaSlabCall {
  int chunks, runs, key_heads, value_heads, channels, columns;
  float epsilon;
  const DeltaChunk* table;  // By run, and then in order.
  const int64_t* starts;    // [runs + 1]: each run's first chunk.
  const void* joined;
  const float *convolution, *rate, *bias, *norm;
  const float* tails;
  float *next_tails, *matrices;
  void* out;
  int out_stride;
  void *mixed, *inverses, *scores;  // Scratch.
  DeltaGates* gates;                // Scratch.

  const void* grad_out;
  int grad_stride;
  const float* grad_next_tails;
  float *grad_tails, *grad_matrices;
  // Scratch. The states are transposed: each chunk's first, and the gradient of its last.
  void *writes, *grad_reads, *grad_queries, *grad_keys, *grad_values, *states, *grad_states;
};

struct Logits {
  int rows, vocabulary;
  float inverse_temperature, softcap;
  const float* data;
  const bool* banned;
};

struct SampleCall {
  Logits logits;      // Without a temperature.
  const float* rows;  // Each row's temperature, top_k and top_p.
  const uint64_t* keys;
  int64_t* tokens;
  float* logprobs;
};

// d logprobs[r] / d logits[r] is factors[r] * grad[r]. Both may be null.
struct LogProbsCall {
  Logits logits;
  bool is_bf16;
  const int64_t* targets;
  float *logprobs, *entropy, *factors;
  void* grad;
};

struct ScoreRule {
  float scale, softcap;
  int window;  // Above 0. An unlimited window is a very large one.
};

// The prompts' pages by group, or the samples' own by row.
struct PageTable {
  const int *lengths, *pages;
  int stride;
  // For tensor cores: a cache is cut into at most `splits` parts of at least `least_pages`.
  int splits, least_pages;
};

inline constexpr int kTileQueries = 16;

// What both kernels for decoding read and write.
struct CacheReader {
  int rows, group_size;
  HeadShape shape;
  ScoreRule rule;
  const int* group_starts;
  PageTable prompt, own;
  Pages cache;
  void* out;
  int out_stride;
};

struct SimpleDecodeCall {
  bool is_bf16;
  CacheReader reader;
  const void* q;
};

// How the tasks of decoding on tensor cores lie in the grid. The prompts' come first.
struct DecodeGrid {
  explicit DecodeGrid(const CacheReader& call)
      : sharing(call.shape.heads / call.shape.kv_heads),
        own_tiles(DivideUp(sharing, kTileQueries)),
        prompt_tiles(DivideUp(sharing * call.group_size, kTileQueries)),
        // The number of groups is known only on the device. This allows for half-finished groups,
        // and if there are more still, a block takes several.
        groups(std::min(2 * DivideUp(call.rows, call.group_size), call.rows)),
        prompt_blocks(prompt_tiles * call.shape.kv_heads * groups * call.prompt.splits),
        own_blocks(own_tiles * call.shape.kv_heads * call.rows * call.own.splits) {}

  int sharing, own_tiles, prompt_tiles, groups, prompt_blocks, own_blocks;
};

// On tensor cores. Of `rotary`, only the inputs and the slots are used.
struct DecodeCall {
  CacheReader reader;
  DecodeGrid grid;
  RotaryCall rotary;
  float* parts;     // [rows, heads, all splits, head_dim]
  float* part_lse;  // [rows, heads, all splits]
  uint32_t* arrivals;
};

inline constexpr int kBlockTokens = 64;

// Up to kBlockTokens consecutive rows of one segment.
struct TokenBlock {
  int begin, count;
  int segment_begin, prefix_begin, prefix_length;
  int readers_end;  // The rows from `begin` to here may attend to it.
};

struct PackedToken {
  int position;  // In its sequence.
  // The segments that attend to it: its own and, if that is a prefix, the samples'.
  int first_reader, readers;
  int prefix_length;
};

struct PackedCall {
  int tokens, block_count;
  HeadShape shape;
  ScoreRule rule;
  const TokenBlock* blocks;
  const void *q, *k, *v;
  void* out;
  float* lse;
  int out_stride;
};

struct alignas(16) TokenStatistics {
  int position;
  float lse;       // In base 2.
  float expected;  // The dot product of the output and its gradient.
};

struct PackedBackwardCall {
  PackedCall forward;
  const PackedToken* token_table;
  const void* grad_out;
  TokenStatistics* statistics;  // Scratch, [heads, tokens].
  void *grad_q, *grad_k, *grad_v;
  int grad_out_stride;
};

// Adds up each token's rows of `copies`, a bfloat16 matrix with one sequence for each segment.
// `width` is a multiple of 8.
struct SumCopiesCall {
  int tokens, width;
  const PackedToken* token_table;
  const int* sequence_starts;
  const void* copies;
  void* sums;
};

// Joins what the samples got from their prompts to `out`, which has what they got from themselves.
// `lse` gets that of both, and is another array than `own_lse`.
struct JoinPassesCall {
  int tokens, width, head_dim, out_stride;
  const PackedToken* token_table;
  const void* prompt_out;
  const float *own_lse, *prompt_lse;
  void* out;
  float* lse;
};

// Adds the second pass's gradients to the first's: of the samples' queries, and of the prompts'
// keys and values.
struct AddPassCall {
  int tokens, width, key_width;
  const PackedToken* token_table;
  const void *q, *k, *v;
  void *sum_q, *sum_k, *sum_v;
};

using KernelCall =
    std::variant<NormCall, NormBackwardCall, StoreFp8Call, RotaryCall, GateCall, DropoutCall,
                 DequantizeCall, ProductCall, GroupedCall, RouteCall, RouteBackwardCall,
                 CollectCall, GatedLowRankCall, LowRankGradientCall, LowRankCall, DeltaStepCall,
                 DeltaSlabCall, SampleCall, LogProbsCall, SimpleDecodeCall, DecodeCall, PackedCall,
                 PackedBackwardCall, SumCopiesCall, JoinPassesCall, AddPassCall>;

// Queues the call on a stream of the current device. Throws if CUDA refuses it.
void LaunchOnGpu(const KernelCall& call, Stream stream);

}  // namespace cohort::kernels::cuda
