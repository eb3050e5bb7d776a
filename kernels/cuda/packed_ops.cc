// Packed attention on a GPU, by a library or by packed_attention.cuh.
//
// Float32 and unusual head sizes go to the twin. All give the same `lse`, so the backward pass need
// not take the way that the forward pass took.

#include <atomic>

#include "kernels/cuda/attention_calls.h"
#include "kernels/cuda/cuda_ops.h"
#include "kernels/cuda/library_attention.h"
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
          .lse = Data(output.lse),
          .out_stride = Stride(output.out)};
}

}  // namespace

Provider CudaOps::AttentionFor(const Qkv& qkv, const PackedPlan& plan,
                               const AttentionOptions& options, int out_stride,
                               bool backward) const {
  const std::vector<Provider>& order = choices_.attention(plan.training);
  for (const Provider provider : order) {
    if (!LibraryAttention(provider, qkv, plan, options, out_stride).Suits(backward)) continue;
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
                                         const AttentionOptions& options, Margins margins) const {
  if (!FitTensorCores(qkv.q, qkv.k, qkv.v))
    return Ops::PackedAttention(qkv, plan, options, margins);
  if ((margins.before | margins.after) % 8 != 0) margins = {};
  const int stride = Size(qkv.q, 1) * Size(qkv.q, 2) + margins.total();
  const Provider provider = AttentionFor(qkv, plan, options, stride, /*backward=*/false);
  if (provider != Provider::kOwn)
    return LibraryAttention(provider, qkv, plan, options, stride).Forward(margins);
  AttentionOutput output = {.out = EmptyHeads(qkv.q, margins),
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
  const int stride = Stride(output.out);
  const Provider provider = AttentionFor(qkv, plan, options, stride, /*backward=*/true);
  if (provider != Provider::kOwn)
    return LibraryAttention(provider, qkv, plan, options, stride).Backward(grad_out, output);
  Qkv grad = {EmptyLike(qkv.q), EmptyLike(qkv.k), EmptyLike(qkv.v)};
  const at::Tensor statistics =
      grad_out.new_empty({qkv.q.size(1), plan.tokens, sizeof(cuda::TokenStatistics)}, at::kByte);
  Launch(cuda::PackedBackwardCall{.forward = PackedCall(qkv, plan, options, output),
                                  .token_table = Data<cuda::PackedToken>(plan.tables.tokens),
                                  .grad_out = grad_out.data_ptr(),
                                  .statistics = Data<cuda::TokenStatistics>(statistics),
                                  .grad_q = grad.q.data_ptr(),
                                  .grad_k = grad.k.data_ptr(),
                                  .grad_v = grad.v.data_ptr(),
                                  .grad_out_stride = Stride(grad_out)},
         grad_out.device());
  return grad;
}

}  // namespace cohort::kernels
