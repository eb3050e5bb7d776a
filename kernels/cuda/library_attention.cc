#include "kernels/cuda/library_attention.h"

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <optional>

#include "kernels/cuda/cuda_ops.h"

namespace cohort::kernels {
namespace {

// How many keys before its own a query sees.
std::optional<int64_t> FlashWindow(const AttentionOptions& options) {
  return options.window > 0 ? std::optional<int64_t>(options.window - 1) : std::nullopt;
}

}  // namespace

LibraryAttention::LibraryAttention(Provider provider, const Qkv& qkv, const PackedPlan& plan,
                                   const AttentionOptions& options, int out_stride)
    : provider_(provider),
      qkv_(qkv),
      plan_(plan),
      passes_(plan.tables.passes),
      options_(options),
      out_stride_(out_stride) {
  if (passes_.size() > 1 && options.window >= plan.tables.longest) options_.window = 0;
}

bool LibraryAttention::Suits(bool backward) const {
  if (provider_ == Provider::kOwn) return true;
  if (passes_.empty() || options_.softcap > 0 || (passes_.size() > 1 && options_.window > 0))
    return false;
  if (provider_ == Provider::kFlash) return plan_.tables.suits_flash;
  if (!plan_.training || !IsHopper(qkv_.q.device())) return false;
  const c10::cuda::CUDAGuard guard(qkv_.q.device());
  return std::ranges::all_of(passes_, [&](const LibraryPass& pass) {
    const auto bytes = cuda::CudnnWorkspaceBytes(ShapeOf(pass, backward));
    return bytes && *bytes <= CudnnWorkspaceBound(plan_.tokens, pass.keys.back(), width());
  });
}

Qkv LibraryAttention::InputsOf(const LibraryPass& pass) const {
  if (!pass.key_rows.defined()) return qkv_;
  return {qkv_.q, qkv_.k.index_select(0, pass.key_rows), qkv_.v.index_select(0, pass.key_rows)};
}

cuda::CudnnShape LibraryAttention::ShapeOf(const LibraryPass& pass, bool backward) const {
  const auto bound = [](int size) { return static_cast<int>(CudnnRows(size)); };
  return {.backward = backward,
          .causal = pass.causal,
          .heads = Size(qkv_.q, 1),
          .kv_heads = Size(qkv_.k, 1),
          .head_dim = Size(qkv_.q, 2),
          .out_stride = pass.causal || backward ? out_stride_ : width(),
          .scale = options_.scale,
          .window = options_.window,
          .sequences = Size(pass.cudnn_lengths, 1),
          .longest = bound(std::max(pass.most_queries, pass.most_keys)),
          // Only the backward pass's workspace depends on these.
          .queries = backward ? bound(plan_.tokens) : 0,
          .keys = backward ? bound(pass.keys.back()) : 0};
}

Qkv LibraryAttention::RunCudnn(const LibraryPass& pass, const at::Tensor& out,
                               const at::Tensor& lse, const at::Tensor& grad_out) const {
  const c10::cuda::CUDAGuard guard(out.device());
  const cuda::CudnnShape shape = ShapeOf(pass, grad_out.defined());
  const Qkv inputs = InputsOf(pass);
  const at::Tensor& offsets =
      pass.CudnnOffsets({width(), shape.kv_heads * shape.head_dim, shape.heads, shape.out_stride});
  const at::Tensor workspace = out.new_empty({*cuda::CudnnWorkspaceBytes(shape)}, at::kByte);
  Qkv grad;
  if (shape.backward) grad = {EmptyLike(inputs.q), EmptyLike(inputs.k), EmptyLike(inputs.v)};
  cuda::RunCudnn({.shape = shape,
                  .query_lengths = Data<int>(pass.cudnn_lengths[0]),
                  .key_lengths = Data<int>(pass.cudnn_lengths[1]),
                  .query_offsets = Data<int64_t>(offsets[0]),
                  .key_offsets = Data<int64_t>(offsets[1]),
                  .lse_offsets = Data<int64_t>(offsets[2]),
                  .out_offsets = Data<int64_t>(offsets[3]),
                  .q = inputs.q.data_ptr(),
                  .k = inputs.k.data_ptr(),
                  .v = inputs.v.data_ptr(),
                  .out = out.data_ptr(),
                  .lse = Data(lse),
                  .grad_out = Data<void>(grad_out),
                  .grad_q = Data<void>(grad.q),
                  .grad_k = Data<void>(grad.k),
                  .grad_v = Data<void>(grad.v),
                  .workspace = workspace.data_ptr()},
                 c10::cuda::getCurrentCUDAStream().stream());
  return grad;
}

AttentionOutput LibraryAttention::ForwardPass(const LibraryPass& pass, Margins margins) const {
  if (provider_ == Provider::kCudnn) {
    const at::Tensor out = EmptyHeads(qkv_.q, margins);
    const at::Tensor lse = out.new_empty({out.size(0), out.size(1)}, at::kFloat);
    RunCudnn(pass, out, lse);
    return {out, lse.t().contiguous()};
  }
  const auto [q, k, v] = InputsOf(pass);
  const auto results = at::_flash_attention_forward(
      q, k, v, pass.query_starts, pass.key_starts, pass.most_queries, pass.most_keys,
      /*dropout_p=*/0, pass.causal, /*return_debug_mask=*/false, options_.scale,
      FlashWindow(options_));
  return {.out = std::get<0>(results), .lse = std::get<1>(results)};
}

AttentionOutput LibraryAttention::Forward(Margins margins) const {
  AttentionOutput own = ForwardPass(passes_[0], margins);
  if (passes_.size() == 1) return own;
  const AttentionOutput seen = ForwardPass(passes_[1], {});
  const at::Tensor lse = EmptyLike(own.lse);
  Launch(cuda::JoinPassesCall{.tokens = plan_.tokens,
                              .width = width(),
                              .head_dim = Size(qkv_.q, 2),
                              .out_stride = Stride(own.out),
                              .token_table = Data<cuda::PackedToken>(plan_.tables.tokens),
                              .prompt_out = seen.out.data_ptr(),
                              .own_lse = Data(own.lse),
                              .prompt_lse = Data(seen.lse),
                              .out = own.out.data_ptr(),
                              .lse = Data(lse)},
         lse.device());
  return {own.out, lse};
}

// `output` has the provider's own layout.
Qkv LibraryAttention::BackwardPass(const LibraryPass& pass, const at::Tensor& grad_out,
                                   const AttentionOutput& output) const {
  if (provider_ == Provider::kCudnn) return RunCudnn(pass, output.out, output.lse, grad_out);
  const at::Tensor random_state = grad_out.new_empty({2}, at::kUInt64);  // Only dropout reads it.
  const auto [q, k, v] = InputsOf(pass);
  const auto [grad_q, grad_k, grad_v] = at::_flash_attention_backward(
      grad_out, q, k, v, output.out, output.lse, pass.query_starts, pass.key_starts,
      pass.most_queries, pass.most_keys, /*dropout_p=*/0, pass.causal, random_state, random_state,
      options_.scale, FlashWindow(options_));
  return {grad_q, grad_k.contiguous(), grad_v.contiguous()};
}

// index_add_ would round to bfloat16 after each copy.
Qkv LibraryAttention::SumPromptCopies(const Qkv& grad) const {
  if (!passes_[0].key_rows.defined()) return grad;
  const auto sum = [&](const at::Tensor& copies) {
    at::Tensor sums = EmptyLike(qkv_.k);
    Launch(cuda::SumCopiesCall{.tokens = plan_.tokens,
                               .width = Size(sums, 1) * Size(sums, 2),
                               .token_table = Data<cuda::PackedToken>(plan_.tables.tokens),
                               .sequence_starts = Data<int>(passes_[0].key_starts),
                               .copies = copies.data_ptr(),
                               .sums = sums.data_ptr()},
           sums.device());
    return sums;
  };
  return {grad.q, sum(grad.k), sum(grad.v)};
}

// Given the output and the `lse` of both passes together, each gives its own keys' share.
Qkv LibraryAttention::Backward(const at::Tensor& grad_out, const AttentionOutput& output) const {
  const bool is_cudnn = provider_ == Provider::kCudnn;
  const AttentionOutput given = {is_cudnn ? output.out : output.out.contiguous(),
                                 is_cudnn ? output.lse.t().contiguous() : output.lse};
  const at::Tensor upstream =
      Stride(grad_out) == Stride(given.out)
          ? grad_out
          : EmptyHeads(grad_out, {.after = Stride(given.out) - width()}).copy_(grad_out);
  Qkv grad = BackwardPass(passes_[0], upstream, given);
  if (passes_.size() == 1) return SumPromptCopies(grad);
  const Qkv second = BackwardPass(passes_[1], upstream, given);
  Launch(cuda::AddPassCall{.tokens = plan_.tokens,
                           .width = width(),
                           .key_width = Size(grad.k, 1) * Size(grad.k, 2),
                           .token_table = Data<cuda::PackedToken>(plan_.tables.tokens),
                           .q = second.q.data_ptr(),
                           .k = second.k.data_ptr(),
                           .v = second.v.data_ptr(),
                           .sum_q = grad.q.data_ptr(),
                           .sum_k = grad.k.data_ptr(),
                           .sum_v = grad.v.data_ptr()},
         grad_out.device());
  return grad;
}

}  // namespace cohort::kernels
