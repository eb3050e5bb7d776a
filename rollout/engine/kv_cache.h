#pragma once

#include <span>
#include <vector>

#include "model/policy/model.h"

namespace cohort {

// Every layer's pages or states in one block of memory, which can be given up while no sample is
// under way.
class KvCache {
 public:
  // `model` must outlive the cache, which has a spare page 0 and a state 0 besides these.
  KvCache(const Model& model, int pages, int states, bool fp8 = false)
      : model_(model), pages_(pages), states_(states), fp8_(fp8) {}

  // Takes the memory unless it is held. Returns true if it lies elsewhere than it last did.
  bool Acquire();
  void Release() { layers_.clear(); }

  std::span<const LayerCache> layers() const { return layers_; }

 private:
  const Model& model_;
  const int pages_, states_;
  const bool fp8_;
  const void* address_ = nullptr;
  std::vector<LayerCache> layers_;
};

// Where a sequence with these pages caches its token `index`.
inline int64_t SlotOf(std::span<const int32_t> pages, int index) {
  return int64_t{pages[index / kernels::kPageTokens]} * kernels::kPageTokens +
         index % kernels::kPageTokens;
}

}  // namespace cohort
