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
void ChooseSplits(int multiprocessors, cuda::DecodeCall& call) {
  constexpr int kWarpsPerMultiprocessor = 8;  // As many as its shared memory holds.
  constexpr int kMostWaves = 4;
  const int slots = multiprocessors * kWarpsPerMultiprocessor;
  const int tasks = std::max(call.rows * call.shape.kv_heads, 1);
  for (cuda::PageTable* table : {&call.prompt, &call.own}) {
    const int sharers = table == &call.prompt ? call.group_size : 1;
    const int wanted = DivideUp(kMostWaves * slots, DivideUp(tasks, sharers));
    table->least_pages = std::clamp(8 * tasks / slots, 2, 8);
    table->splits = std::clamp(std::min(DivideUp(table->stride, table->least_pages), wanted), 1,
                               kMostDecodeSplits);
  }
}

}  // namespace

at::Tensor CudaOps::DecodeAttention(const at::Tensor& q, const KvPages& cache,
                                    const DecodeLayout& layout, const AttentionOptions& options,
                                    Margins margins) const {
  const at::Tensor out = EmptyRows(q, q.size(0), q.size(1) * q.size(2), margins);
  cuda::DecodeCall call = {.is_bf16 = !IsFloat32(q),
                           .rows = Size(q, 0),
                           .group_size = layout.group_size,
                           .shape = {Size(q, 1), Size(cache.keys, 1), Size(q, 2)},
                           .rule = RuleOf(options),
                           .group_starts = Data<int>(layout.group_starts),
                           .prompt = Table(layout.prompt_lengths, layout.prompt_pages),
                           .own = Table(layout.own_lengths, layout.own_pages),
                           .q = q.data_ptr(),
                           .keys = cache.keys.data_ptr(),
                           .values = cache.values.data_ptr(),
                           .out = out.data_ptr(),
                           .out_stride = Stride(out)};
  at::Tensor parts, part_lse;
  if (FitTensorCores(q, cache.keys, cache.values, out) && call.out_stride % 8 == 0) {
    ChooseSplits(GpuAttribute(cudaDevAttrMultiProcessorCount, q.device()), call);
    const int splits = call.prompt.splits + call.own.splits;
    parts = q.new_empty({q.size(0), q.size(1), splits, q.size(2)}, at::kFloat);
    part_lse = parts.new_empty({q.size(0), q.size(1), splits});
    call.parts = Data(parts);
    call.part_lse = Data(part_lse);
  }
  Launch(call, q.device());
  return out.view(q.sizes());
}

}  // namespace cohort::kernels
