#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "kernels/cuda/calls.h"

// The arithmetic and the memory traffic of each launch, from its arguments. An input counts once
// and so does a result, whatever the caches would do. Callers hold the lock.
namespace sim_gpu {

struct Effort {
  double flops = 0, bytes = 0;
};

// Whether the setting EFFORT asks for these counts.
bool CountsEffort();

// `kind` is "products", "low rank", "attention", "cache" or "other". In a graph, `effort` is asked
// at each replay, and counts under "decoding" and its kind.
void AddEffort(CUstream_st* stream, const char* kind, std::function<Effort()> effort);
void AddEffort(CUstream_st* stream, const char* kind, Effort effort);

// Of one launch of one of Cohort's kernels.
void AddKernelEffort(CUstream_st* stream, const std::string& name,
                     const cohort::kernels::cuda::KernelCall& call);

// Lengths lie in device memory, which may have no values. So the host's small copies are kept.
void NoteUpload(const void* to, const void* from, size_t bytes);
const void* UploadedBytes(const void* address);
template <typename T>
const T* Uploaded(const T* address) {
  return static_cast<const T*>(UploadedBytes(address));
}

// The pairs of a query and a key in one sequence whose last query is its last key. A query sees
// `window` keys, or all if that is 0.
double CausalPairs(int64_t queries, int64_t keys, int64_t window);

// Of attention over so many pairs, by `width` = heads times head_dim. Its backward pass computes
// the scores again.
inline double AttentionFlops(double pairs, double width, bool backward) {
  return (backward ? 10 : 4) * pairs * width;
}

}  // namespace sim_gpu
