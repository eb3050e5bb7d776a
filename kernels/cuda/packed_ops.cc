// Packed attention on a GPU, by cuDNN, by LibTorch's flash attention or by packed_attention.cuh.
//
// Neither library has a soft-cap, and both need a copy of the prompt for each sample. Float32 and
// unusual head sizes go to the twin. All give the same `lse`, so the backward pass need not take
// the way that the forward pass took.

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <c10/cuda/CUDAGuard.h>

#include <atomic>
#include <optional>

#include "kernels/cuda/attention_calls.h"
#include "kernels/cuda/cuda_ops.h"
#include "kernels/cuda/cudnn_attention.h"
#include "kernels/packed_plan.h"
#include "runtime/base/log.h"

namespace cohort::kernels {
namespace {

cuda::PackedCall PackedCall(const Qkv& qkv, const PackedPlan& plan, const AttentionOptions& options,
                            const AttentionOutput& output) {
  return {.tokens = plan.tokens,
          .block_count = Size(plan.tables.blocks, 0),
          .shape = {Size(qkv.q, 1), Size(qkv.k, 1), Size(qkv.q, 2)},
          .rule = RuleOf(options),
          .blocks = Data<cuda::TokenBlock>(plan.tables.blocks),
          .q = qkv.q.data_ptr(),
          .k = qkv.k.data_ptr(),
          .v = qkv.v.data_ptr(),
          .out = output.out.data_ptr(),
          .lse = Data(output.lse)};
}

// How many keys before its own a query sees.
std::optional<int64_t> FlashWindow(const AttentionOptions& options) {
  return options.window > 0 ? std::optional<int64_t>(options.window - 1) : std::nullopt;
}

Qkv WithPromptCopies(const Qkv& qkv, const PackedTables& tables) {
  if (!tables.key_rows.defined()) return qkv;
  return {qkv.q, qkv.k.index_select(0, tables.key_rows), qkv.v.index_select(0, tables.key_rows)};
}

cuda::CudnnShape CudnnShapeOf(const Qkv& qkv, const PackedPlan& plan,
                              const AttentionOptions& options, bool backward) {
  const auto bound = [](int size) { return static_cast<int>(CudnnRows(size)); };
  return {.backward = backward,
          .heads = Size(qkv.q, 1),
          .kv_heads = Size(qkv.k, 1),
          .head_dim = Size(qkv.q, 2),
          .scale = options.scale,
          .window = options.window,
          .sequences = Size(plan.tables.cudnn_lengths, 1),
          .longest = bound(plan.tables.most_keys),
          // Only the backward pass's workspace depends on these.
          .queries = backward ? bound(plan.tokens) : 0,
          .keys = backward ? bound(plan.tables.keys) : 0};
}

// Fills `output`, or with `grad_out` reads it and returns the gradients of the prompt's copies.
Qkv AttendWithCudnn(const Qkv& qkv, const PackedPlan& plan, const AttentionOptions& options,
                    AttentionOutput& output, const at::Tensor& grad_out = {}) {
  const c10::cuda::CUDAGuard guard(qkv.q.device());
  const PackedTables& tables = plan.tables;
  const cuda::CudnnShape shape = CudnnShapeOf(qkv, plan, options, grad_out.defined());
  const Qkv copied = WithPromptCopies(qkv, tables);
  const at::Tensor& offsets = plan.CudnnOffsets(shape.heads, shape.kv_heads, shape.head_dim);
  const at::Tensor workspace = qkv.q.new_empty({*cuda::CudnnWorkspaceBytes(shape)}, at::kByte);
  const at::Tensor lse = shape.backward ? output.lse.t().contiguous()
                                        : qkv.q.new_empty({plan.tokens, shape.heads}, at::kFloat);
  if (!shape.backward) output.out = EmptyLike(qkv.q);
  Qkv result;
  if (shape.backward) result = {EmptyLike(copied.q), EmptyLike(copied.k), EmptyLike(copied.v)};
  cuda::RunCudnn({.shape = shape,
                  .query_lengths = Data<int>(tables.cudnn_lengths[0]),
                  .key_lengths = Data<int>(tables.cudnn_lengths[1]),
                  .query_offsets = Data<int64_t>(offsets[0]),
                  .key_offsets = Data<int64_t>(offsets[1]),
                  .lse_offsets = Data<int64_t>(offsets[2]),
                  .q = copied.q.data_ptr(),
                  .k = copied.k.data_ptr(),
                  .v = copied.v.data_ptr(),
                  .out = output.out.data_ptr(),
                  .lse = Data(lse),
                  .grad_out = Data<void>(grad_out),
                  .grad_q = Data<void>(result.q),
                  .grad_k = Data<void>(result.k),
                  .grad_v = Data<void>(result.v),
                  .workspace = workspace.data_ptr()},
                 c10::cuda::getCurrentCUDAStream().stream());
  if (!shape.backward) output.lse = lse.t().contiguous();
  return result;
}

// index_add_ would round to bfloat16 after each copy.
Qkv SumPromptCopies(const Qkv& grad, const PackedPlan& plan) {
  if (!plan.tables.key_rows.defined()) return grad;
  const auto sum = [&](const at::Tensor& copies) {
    at::Tensor sums = copies.new_empty({plan.tokens, copies.size(1), copies.size(2)});
    Launch(cuda::SumCopiesCall{.tokens = plan.tokens,
                               .width = Size(sums, 1) * Size(sums, 2),
                               .token_table = Data<cuda::PackedToken>(plan.tables.tokens),
                               .sequence_starts = Data<int>(plan.tables.key_starts),
                               .copies = copies.data_ptr(),
                               .sums = sums.data_ptr()},
           sums.device());
    return sums;
  };
  return {grad.q, sum(grad.k.contiguous()), sum(grad.v.contiguous())};
}

}  // namespace

bool AttentionSuits(Provider provider, const Qkv& qkv, const PackedPlan& plan,
                    const AttentionOptions& options, bool backward) {
  if (provider == Provider::kOwn) return true;
  if (options.softcap > 0) return false;
  if (provider == Provider::kFlash) return plan.tables.suits_flash;
  if (!plan.tables.cudnn_lengths.defined() || !IsHopper(qkv.q.device())) return false;
  const c10::cuda::CUDAGuard guard(qkv.q.device());
  const auto bytes = cuda::CudnnWorkspaceBytes(CudnnShapeOf(qkv, plan, options, backward));
  return bytes && *bytes <= CudnnWorkspaceBound(plan.tokens, plan.tables.keys,
                                                qkv.q.size(1) * qkv.q.size(2));
}

Provider CudaOps::AttentionFor(const Qkv& qkv, const PackedPlan& plan,
                               const AttentionOptions& options, bool backward) const {
  const std::vector<Provider>& order = choices_.attention(plan.training);
  for (const Provider provider : order) {
    if (!AttentionSuits(provider, qkv, plan, options, backward)) continue;
    static std::atomic<bool> was_told[2][std::size(kLibraries) + 1];
    if (provider != order[0] &&
        !was_told[plan.training][static_cast<int>(provider)].exchange(true)) {
      LogInfo("attention in ", plan.training ? "training" : "prefill", " takes ", NameOf(provider),
              " for batches that do not suit ", NameOf(order[0]));
    }
    return provider;
  }
  throw std::runtime_error(NameOf(order[0]) + " does not take this batch");
}

AttentionOutput CudaOps::PackedAttention(const Qkv& qkv, const PackedPlan& plan,
                                         const AttentionOptions& options) const {
  if (!FitTensorCores(qkv.q, qkv.k, qkv.v)) return Ops::PackedAttention(qkv, plan, options);
  AttentionOutput output;
  const Provider provider = AttentionFor(qkv, plan, options, /*backward=*/false);
  if (provider == Provider::kCudnn) {
    AttendWithCudnn(qkv, plan, options, output);
    return output;
  }
  if (provider == Provider::kFlash) {
    const PackedTables& tables = plan.tables;
    const auto [q, k, v] = WithPromptCopies(qkv, tables);
    const auto results = at::_flash_attention_forward(
        q, k, v, tables.query_starts, tables.key_starts, tables.most_queries, tables.most_keys,
        /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false, options.scale,
        FlashWindow(options));
    return {.out = std::get<0>(results), .lse = std::get<1>(results)};
  }
  output = {.out = EmptyLike(qkv.q),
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
  const Provider provider = AttentionFor(qkv, plan, options, /*backward=*/true);
  if (provider == Provider::kCudnn) {
    AttentionOutput given = output;
    return SumPromptCopies(AttendWithCudnn(qkv, plan, options, given, grad_out), plan);
  }
  Qkv grad;
  const PackedTables& tables = plan.tables;
  if (provider == Provider::kFlash) {
    const at::Tensor random_state = grad_out.new_empty({2}, at::kUInt64);  // Only dropout reads it.
    const auto [q, k, v] = WithPromptCopies(qkv, tables);
    std::tie(grad.q, grad.k, grad.v) = at::_flash_attention_backward(
        grad_out, q, k, v, output.out, output.lse, tables.query_starts, tables.key_starts,
        tables.most_queries, tables.most_keys, /*dropout_p=*/0, /*is_causal=*/true, random_state,
        random_state, options.scale, FlashWindow(options));
    return SumPromptCopies(grad, plan);
  }
  grad = {EmptyLike(qkv.q), EmptyLike(qkv.k), EmptyLike(qkv.v)};
  const at::Tensor statistics =
      grad_out.new_empty({qkv.q.size(1), plan.tokens, sizeof(cuda::TokenStatistics)}, at::kByte);
  Launch(cuda::PackedBackwardCall{.forward = PackedCall(qkv, plan, options, output),
                                  .token_table = Data<cuda::PackedToken>(tables.tokens),
                                  .grad_out = grad_out.data_ptr(),
                                  .statistics = Data<cuda::TokenStatistics>(statistics),
                                  .grad_q = grad.q.data_ptr(),
                                  .grad_k = grad.k.data_ptr(),
                                  .grad_v = grad.v.data_ptr()},
         grad_out.device());
  return grad;
}

}  // namespace cohort::kernels
