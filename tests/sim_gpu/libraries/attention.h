#pragma once

#include "tests/sim_gpu/libraries/numbers.h"

namespace sim_gpu {

// One sequence of attention, by its definition. The last query is aligned to the last key.
struct Attention {
  void Forward() const;
  void Backward() const;

  int64_t queries = 0, keys = 0, heads = 0, kv_heads = 0, width = 0;
  float scale = 1;
  int64_t before = -1, after = -1;  // How many keys a query sees beside its own. -1 is all.
  Rows q, k, v, out, lse, grad_out, grad_q, grad_k, grad_v;
};

}  // namespace sim_gpu
