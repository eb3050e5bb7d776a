// Chooses how LoRA's narrow products over many rows run on a GPU.

#include <algorithm>
#include <optional>

#include "kernels/cuda/cuda_ops.h"
#include "kernels/pointers.h"

namespace cohort::kernels {
namespace {

using cuda::DivideUp;

bool HasWholeVectors(const at::Tensor& x) {
  return !IsFloat32(x) && (x.size(1) | x.stride(0)) % 8 == 0 && cuda::AreAligned(x.data_ptr());
}

bool HasWholePairs(const at::Tensor& x) { return (x.storage_offset() | x.stride(0)) % 2 == 0; }

// `wide` is the gradient, or with `gated` the gate and the up. Empty if the kernel does not take
// it.
std::optional<cuda::LowRankGradientCall> GradientCall(const at::Tensor& wide, bool gated,
                                                      const LowRankSite& site,
                                                      const at::Tensor& out) {
  const int rank = Size(site.runs[0].sum, 1);
  if (!FitsLowRankKernels(rank) || site.runs.size() > kMostGradientRuns || !HasWholeVectors(wide) ||
      !HasWholePairs(site.low_rank) || !HasWholePairs(out) || out.size(1) % 2 != 0 ||
      wide.size(0) == 0) {
    return std::nullopt;
  }
  cuda::LowRankGradientCall call = {.tokens = Size(wide, 0),
                                    .outputs = Size(wide, 1),
                                    .rank = rank,
                                    .columns = Size(out, 1),
                                    .scale = site.scale,
                                    .wide = wide.data_ptr(),
                                    .low_rank = site.low_rank.data_ptr(),
                                    .b = site.b.data_ptr(),
                                    .out = out.data_ptr(),
                                    .stride = Stride(wide),
                                    .low_rank_stride = Stride(site.low_rank),
                                    .b_stride = Stride(site.b),
                                    .out_stride = Stride(out)};
  for (const auto& [first_output, first_rank, sum] : site.runs) {
    const int outputs = Size(sum, 0), first_block = call.run_count > 0 ? call.blocks() : 0;
    if ((first_output | outputs) % 8 != 0 || first_rank % 2 != 0) return std::nullopt;
    if (gated && (2 * outputs != call.outputs || first_output != call.run_count * outputs))
      return std::nullopt;
    const int blocks = DivideUp(outputs, LowRankBlockOutputs(rank, gated));
    call.runs[call.run_count++] = {Data(sum),  first_output, outputs,
                                   first_rank, first_block,  blocks};
  }
  if (gated && call.run_count != 2) return std::nullopt;
  return call;
}

// One block for each multiprocessor, since each band adds a part to every output.
void LaunchGradient(cuda::LowRankGradientCall call, const at::Tensor& like) {
  const int slots =
      std::min(GpuAttribute(cudaDevAttrMultiProcessorCount, like.device()), kMostLowRankBlocks);
  const int across = call.gate.grad != nullptr ? call.blocks() / 2 : call.blocks();
  const int rows = DivideUp(call.tokens, std::max(slots / across, 1));
  call.band_rows = 16 * DivideUp(std::max(rows, 4 * call.rank), 16);
  const at::Tensor by_row = like.new_empty({call.blocks(), call.tokens, call.rank}, at::kFloat);
  const at::Tensor by_column = by_row.new_empty({call.bands(), call.outputs, call.rank});
  call.row_parts = Data(by_row);
  call.column_parts = Data(by_column);
  Launch(call, like.device());
}

}  // namespace

at::Tensor CudaOps::GatedWithLowRank(const at::Tensor& gate_up, Activation activation,
                                     const at::Tensor& a, int ranks, Margins margins) const {
  if (ranks > kMostFusedRank || !HasWholeVectors(a) || !HasWholeVectors(gate_up) ||
      (margins.before | margins.after) % 8 != 0) {
    return Ops::GatedWithLowRank(gate_up, activation, a, ranks, margins);
  }
  at::Tensor out = EmptyRows(gate_up, gate_up.size(0), a.size(1), margins);
  Launch(cuda::GatedLowRankCall{.gate = GateCall(gate_up, {}, activation, out),
                                .ranks = ranks,
                                .columns = Size(a, 0),
                                .a_stride = Stride(a),
                                .a = a.data_ptr(),
                                .low_rank = InMargins(out, margins, a.size(0)).data_ptr()},
         out.device());
  return out;
}

void CudaOps::LowRankBackward(const at::Tensor& grad, const LowRankSite& site,
                              const at::Tensor& out) const {
  const auto call = GradientCall(grad, /*gated=*/false, site, out);
  call ? LaunchGradient(*call, grad) : Ops::LowRankBackward(grad, site, out);
}

at::Tensor CudaOps::GatedLowRankBackward(const at::Tensor& grad, const at::Tensor& gate_up,
                                         Activation activation, const LowRankSite& site,
                                         Margins margins) const {
  at::Tensor result = EmptyRows(gate_up, gate_up.size(0), gate_up.size(1), margins);
  auto call =
      GradientCall(gate_up, /*gated=*/true, site, InMargins(result, margins, site.b.size(1)));
  if (!call || !HasWholeVectors(grad) || !HasWholeVectors(result)) {
    result.reset();
    return Ops::GatedLowRankBackward(grad, gate_up, activation, site, margins);
  }
  call->gate = GateCall(gate_up, grad, activation, result);
  LaunchGradient(*call, grad);
  return result;
}

}  // namespace cohort::kernels
