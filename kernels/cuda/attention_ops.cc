// Chooses how attention runs on a GPU.
//
// Packed attention takes LibTorch's flash attention where that fits, and otherwise the kernels of
// packed_attention.cuh: flash attention has no soft-cap, and needs a copy of the prompt for each
// sample. Float32 and unusual head sizes go to the twin.

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>

#include <algorithm>
#include <optional>

#include "kernels/cuda/cuda_ops.h"
#include "kernels/packed_plan.h"
#include "kernels/pointers.h"

namespace cohort::kernels {
namespace {

using cuda::DivideUp;

constexpr int kUnlimitedWindow = 1 << 30;

template <typename... Tensors>
bool FitTensorCores(const at::Tensor& q, const Tensors&... others) {
  return !IsFloat32(q) && cuda::FitsTensorCores(Size(q, 2)) &&
         cuda::AreAligned(q.data_ptr(), others.data_ptr()...);
}

cuda::ScoreRule Rule(const AttentionOptions& options) {
  return {options.scale, options.softcap, options.window > 0 ? options.window : kUnlimitedWindow};
}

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
                               cuda::kMostSplits);
  }
}

cuda::PackedCall PackedCall(const Qkv& qkv, const PackedPlan& plan, const AttentionOptions& options,
                            const AttentionOutput& output) {
  return {.tokens = plan.tokens,
          .block_count = Size(plan.tables.blocks, 0),
          .shape = {Size(qkv.q, 1), Size(qkv.k, 1), Size(qkv.q, 2)},
          .rule = Rule(options),
          .blocks = Data<cuda::TokenBlock>(plan.tables.blocks),
          .q = qkv.q.data_ptr(),
          .k = qkv.k.data_ptr(),
          .v = qkv.v.data_ptr(),
          .out = output.out.data_ptr(),
          .lse = Data(output.lse)};
}

bool UsesFlash(const PackedPlan& plan, const AttentionOptions& options) {
  return plan.tables.suits_flash && options.softcap == 0;
}

at::Tensor WithCopies(const at::Tensor& keys, const PackedTables& tables) {
  return tables.key_rows.defined() ? keys.index_select(0, tables.key_rows) : keys;
}

// How many keys before its own a query sees.
std::optional<int64_t> FlashWindow(const AttentionOptions& options) {
  return options.window > 0 ? std::optional<int64_t>(options.window - 1) : std::nullopt;
}

}  // namespace

at::Tensor CudaOps::DecodeAttention(const at::Tensor& q, const KvPages& cache,
                                    const DecodeLayout& layout,
                                    const AttentionOptions& options) const {
  at::Tensor out = EmptyLike(q);
  cuda::DecodeCall call = {.is_bf16 = !IsFloat32(q),
                           .rows = Size(q, 0),
                           .group_size = layout.group_size,
                           .shape = {Size(q, 1), Size(cache.keys, 1), Size(q, 2)},
                           .rule = Rule(options),
                           .group_starts = Data<int>(layout.group_starts),
                           .prompt = Table(layout.prompt_lengths, layout.prompt_pages),
                           .own = Table(layout.own_lengths, layout.own_pages),
                           .q = q.data_ptr(),
                           .keys = cache.keys.data_ptr(),
                           .values = cache.values.data_ptr(),
                           .out = out.data_ptr()};
  at::Tensor parts, part_lse;
  if (FitTensorCores(q, cache.keys, cache.values)) {
    ChooseSplits(Multiprocessors(q.device()), call);
    const int splits = call.prompt.splits + call.own.splits;
    parts = q.new_empty({q.size(0), q.size(1), splits, q.size(2)}, at::kFloat);
    part_lse = parts.new_empty({q.size(0), q.size(1), splits});
    call.parts = Data(parts);
    call.part_lse = Data(part_lse);
  }
  Launch(call, q.device());
  return out;
}

AttentionOutput CudaOps::PackedAttention(const Qkv& qkv, const PackedPlan& plan,
                                         const AttentionOptions& options) const {
  if (!FitTensorCores(qkv.q, qkv.k, qkv.v)) return Ops::PackedAttention(qkv, plan, options);
  const PackedTables& tables = plan.tables;
  if (UsesFlash(plan, options)) {
    const auto results = at::_flash_attention_forward(
        qkv.q, WithCopies(qkv.k, tables), WithCopies(qkv.v, tables), tables.query_starts,
        tables.key_starts, tables.most_queries, tables.most_keys, /*dropout_p=*/0,
        /*is_causal=*/true, /*return_debug_mask=*/false, options.scale, FlashWindow(options));
    return {.out = std::get<0>(results), .lse = std::get<1>(results)};
  }
  AttentionOutput output = {.out = EmptyLike(qkv.q),
                            .lse = qkv.q.new_empty({qkv.q.size(1), plan.tokens}, at::kFloat)};
  Launch(PackedCall(qkv, plan, options, output), qkv.q.device());
  return output;
}

Qkv CudaOps::PackedAttentionBackward(const at::Tensor& grad_out, const Qkv& qkv,
                                     const AttentionOutput& output, const PackedPlan& plan,
                                     const AttentionOptions& options) const {
  if (!FitTensorCores(qkv.q, qkv.k, qkv.v, grad_out, output.out)) {
    return Ops::PackedAttentionBackward(grad_out, qkv, output, plan, options);
  }
  const PackedTables& tables = plan.tables;
  const auto* const token_table = Data<cuda::PackedToken>(tables.tokens);
  if (UsesFlash(plan, options)) {
    const at::Tensor random_state = grad_out.new_empty({2}, at::kUInt64);  // Only dropout reads it.
    const auto [grad_q, grad_k, grad_v] = at::_flash_attention_backward(
        grad_out, qkv.q, WithCopies(qkv.k, tables), WithCopies(qkv.v, tables), output.out,
        output.lse, tables.query_starts, tables.key_starts, tables.most_queries, tables.most_keys,
        /*dropout_p=*/0, /*is_causal=*/true, random_state, random_state, options.scale,
        FlashWindow(options));
    if (!tables.key_rows.defined()) return {grad_q, grad_k, grad_v};
    // index_add_ would round to bfloat16 after each copy.
    const auto sum = [&](const at::Tensor& copies) {
      at::Tensor sums = EmptyLike(qkv.k);
      Launch(cuda::SumCopiesCall{.tokens = plan.tokens,
                                 .width = Size(sums, 1) * Size(sums, 2),
                                 .token_table = token_table,
                                 .sequence_starts = Data<int>(tables.key_starts),
                                 .copies = copies.data_ptr(),
                                 .sums = sums.data_ptr()},
             sums.device());
      return sums;
    };
    return {grad_q, sum(grad_k.contiguous()), sum(grad_v.contiguous())};
  }
  Qkv grad = {EmptyLike(qkv.q), EmptyLike(qkv.k), EmptyLike(qkv.v)};
  const at::Tensor statistics =
      grad_out.new_empty({qkv.q.size(1), plan.tokens, sizeof(cuda::TokenStatistics)}, at::kByte);
  Launch(cuda::PackedBackwardCall{.forward = PackedCall(qkv, plan, options, output),
                                  .token_table = token_table,
                                  .grad_out = grad_out.data_ptr(),
                                  .statistics = Data<cuda::TokenStatistics>(statistics),
                                  .grad_q = grad.q.data_ptr(),
                                  .grad_k = grad.k.data_ptr(),
                                  .grad_v = grad.v.data_ptr()},
         grad_out.device());
  return grad;
}

}  // namespace cohort::kernels
