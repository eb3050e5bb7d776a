// Chooses how the products of quantised weights, experts and adapters run on a GPU.

#include <ATen/ops/_grouped_mm.h>

#include "kernels/cuda/cuda_ops.h"
#include "kernels/pointers.h"

namespace cohort::kernels {
namespace {

cuda::ProductCall ProductCall(const at::Tensor& x, const Experts& experts, const at::Tensor& ends,
                              const at::Tensor& out, const at::Tensor& rows = {}) {
  const QuantizedMatrix& matrix = experts.quantized;
  return {.is_bf16 = !IsFloat32(x),
          .bits = !experts.is_quantized() ? 0
                  : matrix.has_nibbles()  ? 4
                                          : 8,
          .rows = Size(out, 0),
          .outputs = static_cast<int>(experts.outputs()),
          .width = static_cast<int>(experts.inputs()),
          .group = matrix.group,
          .experts = experts.count,
          .ends = Data<int>(ends),
          .x_rows = Data<int64_t>(rows),
          .x = x.data_ptr(),
          .weights = Data<void>(experts.is_quantized() ? matrix.codes : experts.values),
          .scales = Data(matrix.scales),
          .table = Data(matrix.table),
          .out = out.data_ptr(),
          .x_stride = Stride(x),
          .out_stride = Stride(out)};
}

cuda::ExpertNumbers NumbersIn(const at::Tensor& matrix) {
  if (!matrix.defined()) return {};
  return {matrix.data_ptr(), static_cast<int>(matrix.element_size()), Stride(matrix)};
}

}  // namespace

void CudaOps::AddQuantizedProduct(const at::Tensor& x, const QuantizedMatrix& matrix,
                                  const at::Tensor& sum) const {
  const cuda::ProductCall call = ProductCall(x, {.count = 1, .quantized = matrix}, {}, sum);
  if (!call.FitsTensorCores()) return Ops::AddQuantizedProduct(x, matrix, sum);
  Launch(call, x.device());
}

at::Tensor CudaOps::LowRankByRow(const at::Tensor& x, const FactorTable& table,
                                 const at::Tensor& adapters, int64_t outputs) const {
  at::Tensor out = x.new_empty({x.size(0), outputs});
  Launch(cuda::LowRankCall{.is_bf16 = !IsFloat32(x),
                           .rows = Size(x, 0),
                           .width = Size(x, 1),
                           .outputs = Size(out, 1),
                           .x = x.data_ptr(),
                           .x_stride = Stride(x),
                           .adapters = Data<int>(adapters),
                           .table = Data<cuda::FactorAddress>(table.addresses),
                           .out = out.data_ptr()},
         x.device());
  return out;
}

Routing CudaOps::Route(const at::Tensor& logits, const RouteOptions& options) const {
  const int count = options.count;
  const int64_t tokens = logits.size(0);
  const auto indexes = [&](at::IntArrayRef sizes) { return logits.new_empty(sizes, at::kLong); };
  Routing routing = {.chosen = indexes({tokens, count}),
                     .shares = logits.new_empty({tokens, count}),
                     .places = indexes({tokens, count}),
                     .tokens = indexes({tokens * count}),
                     .ends = logits.new_empty({logits.size(1)}, at::kInt)};
  Launch(cuda::RouteCall{.renormalize = options.renormalize,
                         .tokens = Size(logits, 0),
                         .experts = Size(logits, 1),
                         .count = count,
                         .logits = Data(logits),
                         .given = NumbersIn(options.given),
                         .record = NumbersIn(options.record),
                         .chosen = Data<int64_t>(routing.chosen),
                         .places = Data<int64_t>(routing.places),
                         .place_tokens = Data<int64_t>(routing.tokens),
                         .shares = Data(routing.shares),
                         .ends = Data<int>(routing.ends)},
         logits.device());
  return routing;
}

at::Tensor CudaOps::RouteBackward(const PairInputs& pairs, const at::Tensor& logits,
                                  const Routing& routing, const at::Tensor& weights,
                                  bool renormalize) const {
  at::Tensor grad = pairs.gate_up.new_empty(logits.sizes());
  Launch(cuda::RouteBackwardCall{.gate = GateCall(pairs.gate_up, pairs.grad_gated, pairs.activation,
                                                  grad),
                                 .renormalize = renormalize,
                                 .tokens = Size(logits, 0),
                                 .experts = Size(logits, 1),
                                 .count = Size(weights, 1),
                                 .logits = Data(logits),
                                 .shares = Data(routing.shares),
                                 .weights = Data(weights),
                                 .chosen = Data<int64_t>(routing.chosen),
                                 .places = Data<int64_t>(routing.places)},
         logits.device());
  return grad;
}

at::Tensor CudaOps::CollectPairs(const at::Tensor& x, const at::Tensor& places,
                                 const at::Tensor& weights) const {
  at::Tensor out = x.new_empty({places.size(0), x.size(1)});
  Launch(cuda::CollectCall{.is_bf16 = !IsFloat32(x),
                           .tokens = Size(places, 0),
                           .width = Size(x, 1),
                           .count = Size(places, 1),
                           .x = x.data_ptr(),
                           .places = Data<int64_t>(places),
                           .weights = Data(weights),
                           .out = out.data_ptr()},
         x.device());
  return out;
}

at::Tensor CudaOps::ExpertProduct(const at::Tensor& x, const Experts& experts,
                                  const at::Tensor& ends, ExpertPass pass,
                                  const at::Tensor& rows) const {
  const bool backward = pass == ExpertPass::kBackward;
  // Only on Hopper is LibTorch's grouped product more than the twin's loop.
  if (pass != ExpertPass::kDecode && !experts.is_quantized() && !IsFloat32(x) &&
      IsHopper(x.device()) && choices_.grouped_product &&
      (experts.inputs() | experts.outputs()) % 8 == 0) {
    const at::Tensor matrices = experts.values.unflatten(0, {experts.count, -1});
    return at::_grouped_mm(rows.defined() ? x.index_select(0, rows) : x,
                           backward ? matrices : matrices.mT(), ends);
  }
  at::Tensor out = x.new_empty(
      {(rows.defined() ? rows : x).size(0), backward ? experts.inputs() : experts.outputs()});
  const cuda::GroupedCall call = {ProductCall(x, experts, ends, out, rows), backward};
  if (pass == ExpertPass::kDecode) {
    Launch(call.product, x.device());
  } else if (call.FitsTensorCores()) {
    Launch(call, x.device());
  } else {
    out.reset();
    return Ops::ExpertProduct(x, experts, ends, pass, rows);
  }
  return out;
}

}  // namespace cohort::kernels
