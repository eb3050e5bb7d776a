#pragma once

#include "kernels/cpu/key_blocks.h"
#include "kernels/kv_pages.h"

namespace cohort::kernels::cpu {

// Of a cache that is not in FP8.
KeyRows PageOf(const KvPages& cache, int64_t page, int kv_head);

// The first `length` tokens of the listed pages of an FP8 cache. They lie in the calling thread's
// scratch memory until its next call.
KeyRows ReadFp8(const KvPages& cache, const int* pages, int kv_head, int length, bool as_bfloat16);

}  // namespace cohort::kernels::cpu
