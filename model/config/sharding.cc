#include "model/config/sharding.h"

#include "absl/strings/str_join.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// Divides each size that is split. Returns the first that does not divide, or nothing.
std::string DivideSizes(ModelConfig& config, int count) {
  std::string uneven;
  const auto divide = [&](int& size, const char* name, bool may_repeat = false) {
    if (may_repeat && size > 0 && count % size == 0) size = count;
    if (size % count != 0 && uneven.empty()) uneven = absl::StrCat(size, " ", name);
    size /= count;
  };
  divide(config.num_heads, "attention heads");
  divide(config.num_kv_heads, "key-value heads", /*may_repeat=*/true);
  divide(config.delta_net.value_heads, "DeltaNet value heads");
  divide(config.delta_net.key_heads, "DeltaNet key heads", /*may_repeat=*/true);
  for (int* width :
       {&config.intermediate_size, &config.mixture.inner, &config.mixture.shared_inner})
    divide(*width, "feed-forward units");
  for (LayerConfig& layer : config.layers) {
    divide(layer.kv_heads, "key-value heads", /*may_repeat=*/true);
    divide(layer.intermediate_size, "feed-forward units");
  }
  return uneven;
}

}  // namespace

absl::Status CheckSplits(const ModelConfig& config, int count) {
  const auto uneven = [&](int ways) {
    ModelConfig copy = config;
    return DivideSizes(copy, ways);
  };
  if (uneven(count).empty()) return absl::OkStatus();
  std::vector<int> possible;
  for (int ways = 1; ways <= config.num_heads; ++ways) {
    if (uneven(ways).empty()) possible.push_back(ways);
  }
  return InputError("tensor_parallel_size is ", count, ", which does not divide the model's ",
                    uneven(count), ". It can be ", absl::StrJoin(possible, ", "), ".");
}

ModelConfig ShardOf(const ModelConfig& config, Shard shard) {
  ModelConfig own = config;
  if (shard.count == 1) return own;
  own.shard = shard;
  own.whole = std::make_shared<ModelConfig>(config);
  COHORT_CHECK(DivideSizes(own, shard.count).empty());
  return own;
}

}  // namespace cohort
