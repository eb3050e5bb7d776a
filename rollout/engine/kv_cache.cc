#include "rollout/engine/kv_cache.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <sys/mman.h>

namespace cohort {
namespace {

// On a CPU, only the pages that come to be used take memory.
at::Tensor LazyZeros(int64_t bytes, at::Device device) {
  const auto options = at::device(device).dtype(at::kByte);
  if (!device.is_cpu()) return at::zeros({bytes}, options);
  void* const data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK(data != MAP_FAILED, "out of memory for the KV cache. Lower kv_cache_tokens.");
  return at::from_blob(data, {bytes}, [bytes](void* mapped) { ::munmap(mapped, bytes); }, options);
}

}  // namespace

bool KvCache::Acquire() {
  if (!layers_.empty()) return false;
  const ModelConfig& config = model_.config;
  struct Place {
    at::Tensor* tensor;
    std::vector<int64_t> sizes;
    at::ScalarType type;
    int64_t offset;
  };
  std::vector<Place> places;
  int64_t bytes = 0;
  const auto add = [&](at::Tensor& tensor, std::vector<int64_t> sizes, at::ScalarType type) {
    constexpr int64_t kAlignment = 256;
    const int64_t size = c10::multiply_integers(sizes) * c10::elementSize(type);
    places.push_back({&tensor, std::move(sizes), type, bytes});
    bytes += (size + kAlignment - 1) / kAlignment * kAlignment;
  };
  std::vector<LayerCache> layers(config.layers.size());
  for (int i = 0; i < std::ssize(layers); ++i) {
    auto& [pages, states] = layers[i];
    if (config.layers[i].mixer == PartType::kDeltaNet) {
      const DeltaNetConfig& delta = config.delta_net;
      add(states.matrices, {states_ + 1, delta.value_heads, delta.key_dim, delta.value_dim},
          at::kFloat);
      add(states.tails, {states_ + 1, delta.history, delta.channels()}, at::kFloat);
    } else if (!config.layers[i].kv_layer) {
      pages.ForEachTensor(pages_ + 1, config.KvHeads(i), config.HeadDim(i),
                          model_.options.dtype().toScalarType(), fp8_, add);
    }
  }
  const at::Tensor block = LazyZeros(bytes, model_.device());
  for (const auto& [tensor, sizes, type, offset] : places)
    *tensor =
        block.slice(0, offset).view(type).narrow(0, 0, c10::multiply_integers(sizes)).view(sizes);
  layers_ = std::move(layers);
  return std::exchange(address_, block.data_ptr()) != block.data_ptr();
}

}  // namespace cohort
