#include "kernels/cuda/delta_ops.h"

#include "kernels/cuda/cuda_ops.h"
#include "kernels/pointers.h"

namespace cohort::kernels {
namespace {

// A call, and the scratch memory that it points to.
class SlabLaunch {
 public:
  SlabLaunch(const DeltaSlab& slab, const at::Tensor& joined, const DeltaNetWeights& weights,
             const DeltaStates& carried, const at::Tensor& out)
      : call{.chunks = slab.chunks(),
             .runs = slab.runs(),
             .key_heads = weights.key_heads,
             .value_heads = weights.value_heads,
             .channels = weights.channels(),
             .columns = weights.columns(),
             .epsilon = weights.epsilon,
             .table = Data<cuda::DeltaChunk>(slab.table),
             .starts = Data<int64_t>(slab.starts),
             .joined = joined.data_ptr(),
             .convolution = Data(weights.convolution),
             .rate = Data(weights.rate),
             .bias = Data(weights.bias),
             .norm = Data(weights.norm),
             .matrices = Data(carried.matrices),
             .out = out.data_ptr(),
             .out_stride = Stride(out)},
        joined_(joined) {
    TORCH_CHECK(!IsFloat32(joined) && joined.is_contiguous() && call.out_stride % 8 == 0 &&
                    cuda::AreAligned(call.joined, call.out) &&
                    FitsDeltaKernels(weights.value_heads, weights.key_dim, weights.value_dim,
                                     weights.history()),
                "DeltaNet: a fused plan does not suit these rows or weights");
    call.mixed = Keep(joined.new_empty({call.chunks, call.channels, kDeltaChunk}));
    call.inverses = ForEachHead(2 * kDeltaChunk * kDeltaChunk);
    call.scores = ForEachHead(kDeltaChunk * kDeltaChunk);
    call.gates = static_cast<cuda::DeltaGates*>(ForEachHead(sizeof(cuda::DeltaGates) / 2));
  }

  // New memory with so many bfloat16 values for each value head of each chunk.
  void* ForEachHead(int64_t values) {
    return Keep(joined_.new_empty({call.chunks, call.value_heads, values}));
  }

  // One block reads a run's tails while another writes them, so there are two sets.
  float* CopyOf(const at::Tensor& tails) {
    return static_cast<float*>(Keep(tails.narrow(0, 0, call.runs).clone()));
  }

  cuda::DeltaSlabCall call;

 private:
  void* Keep(at::Tensor scratch) { return kept_.emplace_back(std::move(scratch)).data_ptr(); }

  const at::Tensor& joined_;
  std::vector<at::Tensor> kept_;
};

}  // namespace

void FusedDeltaSlab(const DeltaSlab& slab, const at::Tensor& joined, const DeltaNetWeights& weights,
                    const DeltaStates& carried, const at::Tensor& out) {
  SlabLaunch launch(slab, joined, weights, carried, out);
  launch.call.tails = launch.CopyOf(carried.tails);
  launch.call.next_tails = Data(carried.tails);
  Launch(launch.call, joined.device());
}

void FusedDeltaSlabBackward(const DeltaSlab& slab, const at::Tensor& joined,
                            const DeltaNetWeights& weights, const DeltaStates& carried,
                            const at::Tensor& grad_out, const DeltaStates& grad_carried,
                            const at::Tensor& grad_joined) {
  SlabLaunch launch(slab, joined, weights, carried, grad_joined);
  cuda::DeltaSlabCall& call = launch.call;
  const at::Tensor grad = grad_out.contiguous();
  call.tails = Data(carried.tails);
  call.grad_out = grad.data_ptr();
  call.grad_stride = Stride(grad);
  call.grad_matrices = Data(grad_carried.matrices);
  call.grad_next_tails = launch.CopyOf(grad_carried.tails);
  call.grad_tails = Data(grad_carried.tails);
  for (void** rows :
       {&call.writes, &call.grad_reads, &call.grad_queries, &call.grad_keys, &call.grad_values})
    *rows = launch.ForEachHead(kDeltaChunk * kFusedDeltaDim);
  for (void** states : {&call.states, &call.grad_states})
    *states = launch.ForEachHead(kFusedDeltaDim * kFusedDeltaDim);
  Launch(call, joined.device());
}

}  // namespace cohort::kernels
