#include <ATen/ops/tensor.h>

#include "kernels/trials/trial.h"

namespace cohort::kernels {
namespace {

constexpr int kDeltaHeads = 4;

}  // namespace

bool FusesDeltaNet(const KernelShapes& shapes) {
  return shapes.bfloat16 && FitsDeltaKernels(kDeltaHeads, shapes.delta_key_dim,
                                             shapes.delta_value_dim, kFusedDeltaHistory);
}

// The rows start from a shared state, from their own and from none. The last is padding.
Results Trial::DeltaStep() {
  const DeltaNetWeights weights = RandomDeltaNet();
  const DeltaStates states = {Floats({5, kDeltaHeads, weights.key_dim, weights.value_dim}),
                              Floats({5, weights.history(), weights.channels()})};
  const at::Tensor slots = at::tensor({1, 3, 0, 0, 2, 3, 4, 0}, at::kInt).to(device_).view({2, 4});
  return {ops_.DeltaNetStep(Random({4, weights.columns()}), weights, states, slots[0], slots[1],
                            kMargins),
          states.matrices, states.tails};
}

Results Trial::DeltaChunks() {
  const DeltaNetWeights weights = RandomDeltaNet();
  const DeltaRun runs[] = {{0, 70, 0, 1}, {70, 2, 1}, {72, 9, 1}};
  const auto plan =
      PlanDeltaNet(runs, weights.history(), device_, device_.is_cuda() && FusesDeltaNet(shapes_));
  const at::Tensor joined = Random({81, weights.columns()});
  DeltaTape tape;
  const at::Tensor out = DeltaNet(joined, weights, *plan, nullptr, &tape, kMargins);
  return {out, DeltaNetBackward(Random(out.sizes()), joined, weights, *plan, tape, kMargins)};
}

DeltaNetWeights Trial::RandomDeltaNet() {
  DeltaNetWeights weights = {2, kDeltaHeads, shapes_.delta_key_dim, shapes_.delta_value_dim, 1e-6};
  weights.convolution = Floats({4, weights.channels()});
  weights.rate = Floats({kDeltaHeads}).abs().div(20);
  weights.bias = Floats({kDeltaHeads});
  weights.norm = Floats({weights.value_dim});
  return weights;
}

}  // namespace cohort::kernels
