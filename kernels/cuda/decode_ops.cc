// Chooses how decode attention runs on a GPU.

#include <algorithm>

#include "kernels/cuda/attention_calls.h"
#include "kernels/cuda/cuda_ops.h"

namespace cohort::kernels {
namespace {

using cuda::DivideUp;

cuda::PageTable Table(const at::Tensor& lengths, const at::Tensor& pages) {
  return {.lengths = Data<int>(lengths), .pages = Data<int>(pages), .stride = Size(pages, 1)};
}

// Only the device knows the lengths, so this goes by the most that the tables can hold. Short parts
// fill the card when there are few rows. With many rows, parts only keep the longest sample from
// finishing alone, and each costs a launch slot even when it is empty.
void ChooseSplits(int multiprocessors, cuda::CacheReader& call) {
  constexpr int kWarpsPerMultiprocessor = 8;  // As many as its shared memory holds.
  constexpr int kMostWaves = 4;
  const int slots = multiprocessors * kWarpsPerMultiprocessor;
  const int tasks = std::max(call.rows * call.shape.kv_heads, 1);
  for (cuda::PageTable* table : {&call.prompt, &call.own}) {
    const int sharers = table == &call.prompt ? call.group_size : 1;
    const int wanted = DivideUp(kMostWaves * slots, DivideUp(tasks, sharers));
    table->least_pages = std::clamp(8 * tasks / slots, 3, 8);
    table->splits = std::clamp(std::min(DivideUp(table->stride, table->least_pages), wanted), 1,
                               kMostDecodeSplits);
  }
}

// out: [rows, heads, head_dim].
cuda::CacheReader ReaderOf(const KvPages& cache, const DecodeLayout& layout,
                           const AttentionOptions& options, const at::Tensor& out) {
  return {.rows = Size(out, 0),
          .group_size = layout.group_size,
          .shape = {Size(out, 1), Size(cache.keys, 1), Size(out, 2)},
          .rule = RuleOf(options),
          .group_starts = Data<int>(layout.group_starts),
          .prompt = Table(layout.prompt_lengths, layout.prompt_pages),
          .own = Table(layout.own_lengths, layout.own_pages),
          .cache = PagesOf(cache),
          .out = out.data_ptr(),
          .out_stride = Stride(out)};
}

}  // namespace

at::Tensor CudaOps::DecodeAttention(const NewTokens& tokens, const KvPages& cache,
                                    const DecodeLayout& layout, const AttentionOptions& options,
                                    Margins margins) const {
  const at::Tensor& joined = tokens.joined;
  const int64_t rows = joined.size(0), heads = tokens.heads.heads, dim = tokens.heads.head_dim;
  cuda::RotaryCall rotary = RotaryCall(joined, tokens.heads, tokens.rotary);
  const cuda::Pages pages = PagesOf(cache);
  if (IsFloat32(joined) || !FitsTensorCores(dim) || (margins.before | margins.after) % 8 != 0 ||
      !cuda::AreAligned(rotary.joined, rotary.cos, rotary.sin, rotary.q_norm.weight,
                        rotary.k_norm.weight, pages.keys, pages.values, pages.key_factors,
                        pages.value_factors)) {
    return Ops::DecodeAttention(tokens, cache, layout, options, margins);
  }
  rotary.slots = Data<int64_t>(tokens.slots);
  at::Tensor out = ViewRows(EmptyRows(joined, rows, heads * dim, margins), {rows, heads, dim});
  cuda::CacheReader reader = ReaderOf(cache, layout, options, out);
  ChooseSplits(GpuAttribute(cudaDevAttrMultiProcessorCount, out.device()), reader);
  const int splits = reader.prompt.splits + reader.own.splits;
  const at::Tensor parts = out.new_empty({rows, heads, splits, dim}, at::kFloat);
  const at::Tensor part_lse = parts.new_empty({rows, heads, splits});
  Launch(cuda::DecodeCall{reader, cuda::DecodeGrid(reader), rotary, Data(parts), Data(part_lse),
                          Data<uint32_t>(layout.arrivals)},
         out.device());
  return out;
}

void CudaOps::StoreInCache(const Qkv& qkv, const KvPages& cache, const at::Tensor& slots) const {
  if (!cache.is_fp8()) return Ops::StoreInCache(qkv, cache, slots);
  Launch(cuda::StoreFp8Call{.is_bf16 = !IsFloat32(qkv.k),
                            .tokens = Size(qkv.k, 0),
                            .shape = {Size(qkv.q, 1), Size(qkv.k, 1), Size(qkv.k, 2)},
                            .q = qkv.q.data_ptr(),
                            .k = qkv.k.data_ptr(),
                            .v = qkv.v.data_ptr(),
                            .cache = PagesOf(cache),
                            .slots = Data<int64_t>(slots)},
         qkv.k.device());
}

at::Tensor CudaOps::AttendToCache(const at::Tensor& q, const KvPages& cache,
                                  const DecodeLayout& layout, const AttentionOptions& options,
                                  Margins margins) const {
  at::Tensor out = EmptyHeads(q, margins);
  Launch(cuda::SimpleDecodeCall{!IsFloat32(q), ReaderOf(cache, layout, options, out), q.data_ptr()},
         q.device());
  return out;
}

}  // namespace cohort::kernels
