#include "rollout/engine/kv_cache.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <sys/mman.h>

namespace cohort {
namespace {

// On a CPU, only the pages that come to be used take memory.
at::Tensor LazyZeros(at::IntArrayRef shape, const at::TensorOptions& options) {
  if (!options.device().is_cpu()) return at::zeros(shape, options);
  const size_t bytes = c10::multiply_integers(shape) * options.dtype().itemsize();
  void* const data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK(data != MAP_FAILED, "out of memory for the KV cache. Lower kv_cache_tokens.");
  return at::from_blob(data, shape, [bytes](void* mapped) { ::munmap(mapped, bytes); }, options);
}

}  // namespace

bool KvCache::Acquire() {
  if (!layers_.empty()) return false;
  const ModelConfig& config = model_.config;
  const at::Tensor block = LazyZeros({std::ssize(config.layers), 2, pages_ + 1, config.num_kv_heads,
                                      kernels::kPageTokens, config.head_dim},
                                     model_.options);
  for (const at::Tensor& layer : block.unbind()) layers_.push_back({layer[0], layer[1]});
  return std::exchange(address_, block.data_ptr()) != block.data_ptr();
}

}  // namespace cohort
