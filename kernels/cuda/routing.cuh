#pragma once

#include "kernels/cuda/attention_tiles.cuh"
#include "kernels/cuda/elementwise.cuh"

// A warp chooses each token's experts. Then a block for each expert counts its way through all
// pairs, which sorts them with no atomic and so in the same order in every run.
namespace cohort::kernels::cuda {
namespace {

constexpr int kChooseWarps = 4;

__global__ void __launch_bounds__(kChooseWarps* kWarp) ChooseExpertsKernel(RouteCall call) {
  const int64_t token = blockIdx.x * kChooseWarps + threadIdx.x / kWarp;
  if (token >= call.tokens) return;
  const float* const logits = call.logits + token * call.experts;
  int64_t* const chosen = call.chosen + token * call.count;
  uint64_t last = ~uint64_t{0};
  for (int i = 0; i < call.count && call.given.data == nullptr; ++i) {
    uint64_t best = 0;
    for (int expert = Lane(); expert < call.experts; expert += kWarp) {
      const uint64_t rank = RankOf(logits[expert], expert);
      if ((i == 0 || rank < last) && rank > best) best = rank;
    }
    last = WarpReduce(best, Max());
    if (Lane() == 0) chosen[i] = ~static_cast<uint32_t>(last);
  }
  __syncwarp();
  for (int i = Lane(); i < call.count; i += kWarp) {
    if (const auto [data, bytes, stride] = call.given; data != nullptr) {
      chosen[i] = bytes == 1 ? static_cast<const uint8_t*>(data)[token * stride + i]
                             : static_cast<const int16_t*>(data)[token * stride + i];
    }
    const auto [data, bytes, stride] = call.record;
    if (bytes == 1) static_cast<uint8_t*>(data)[token * stride + i] = chosen[i];
    if (bytes == 2) static_cast<int16_t*>(data)[token * stride + i] = chosen[i];
  }
  __syncwarp();
  const int terms = call.renormalize ? call.count : call.experts;
  const auto term = [&](int i) { return logits[call.renormalize ? chosen[i] : i]; };
  float top = -INFINITY, sum = 0;
  for (int i = Lane(); i < terms; i += kWarp) top = fmaxf(top, term(i));
  top = WarpReduce(top, Max());
  for (int i = Lane(); i < terms; i += kWarp) sum += expf(term(i) - top);
  sum = WarpReduce(sum, Sum());
  for (int i = Lane(); i < call.count; i += kWarp)
    call.shares[token * call.count + i] = expf(logits[chosen[i]] - top) / sum;
}

// Each warp takes a span of the pairs.
__global__ void __launch_bounds__(kMostThreads) PlacePairsKernel(RouteCall call) {
  const int expert = blockIdx.x, warp = threadIdx.x / kWarp, pairs = call.tokens * call.count;
  const int span = DivideUp(pairs, blockDim.x) * kWarp;
  const int begin = warp * span, end = min(begin + span, pairs);
  int lower = 0, own = 0;
#pragma unroll 4
  for (int pair = begin + Lane(); pair < end; pair += kWarp) {
    lower += call.chosen[pair] < expert;
    own += call.chosen[pair] == expert;
  }
  int* const by_warp = Shared<int>() + kReduceWords;
  own = WarpReduce(own, Sum());
  if (Lane() == 0) by_warp[warp] = own;
  int place = BlockReduce(lower, Sum(), 0);
  place += WarpReduce(Lane() < warp ? by_warp[Lane()] : 0, Sum());
  if (threadIdx.x + 1 == blockDim.x) call.ends[expert] = place + own;
  for (int first = begin; first < end && own > 0; first += kWarp) {
    const int pair = first + Lane();
    const bool is_own = pair < end && call.chosen[pair] == expert;
    const uint32_t lanes = __ballot_sync(kAllLanes, is_own);
    if (is_own) {
      const int own_place = place + __popc(lanes & ((1u << Lane()) - 1));
      call.places[pair] = own_place;
      call.place_tokens[own_place] = pair / call.count;
    }
    place += __popc(lanes);
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kElementwiseThreads) CollectKernel(CollectCall call) {
  const int column = ElementwiseColumn<N>();
  if (column >= call.width) return;
  Floats<N> sum = {};
#pragma unroll 4
  for (int i = 0; i < call.count; ++i) {
    const int64_t pair = int64_t{blockIdx.x} * call.count + i;
    const float weight = call.weights[pair];
    const Floats<N> x = Load<T, N>(call.x, call.places[pair] * call.width + column);
#pragma unroll
    for (int j = 0; j < N; ++j) sum[j] += weight * x[j];
  }
  Store<T, N>(call.out, int64_t{blockIdx.x} * call.width + column, sum);
}

constexpr int kRouteBackwardThreads = 256;

// A block takes a token, and first a warp each of its pairs.
template <typename T, int N>
__global__ void __launch_bounds__(kRouteBackwardThreads)
    RouteBackwardKernel(RouteBackwardCall call) {
  const GateCall& gate = call.gate;
  const int64_t first_pair = int64_t{blockIdx.x} * call.count;
  float* const along = Shared<float>() + kReduceWords;
  for (int i = threadIdx.x / kWarp; i < call.count; i += blockDim.x / kWarp) {
    const int64_t row = call.places[first_pair + i] * gate.width;
    float sum = 0;
    for (int column = Lane() * N; column < gate.width; column += kWarp * N) {
      const Floats<N> grad = Load<T, N>(gate.grad, row + column);
      const Floats<N> gated =
          Gated(Load<T, N>(gate.gate_up, 2 * row + column),
                Load<T, N>(gate.gate_up, 2 * row + gate.width + column), gate.is_gelu);
#pragma unroll
      for (int j = 0; j < N; ++j) sum += grad[j] * gated[j];
    }
    sum = WarpReduce(sum, Sum());
    if (Lane() == 0) along[i] = sum * call.weights[first_pair + i];
  }
  const float* const logits = call.logits + int64_t{blockIdx.x} * call.experts;
  float top = -INFINITY, sum = 0, total = 0;
  for (int e = threadIdx.x; e < call.experts; e += blockDim.x) top = fmaxf(top, logits[e]);
  top = BlockMax(top);
  for (int e = threadIdx.x; e < call.experts; e += blockDim.x) sum += expf(logits[e] - top);
  sum = BlockSum(sum);
  for (int i = 0; i < call.count; ++i) total += along[i];
  for (int e = threadIdx.x; e < call.experts; e += blockDim.x) {
    float own = 0, share = call.renormalize ? 0 : expf(logits[e] - top) / sum;
    for (int i = 0; i < call.count; ++i) {
      if (call.chosen[first_pair + i] != e) continue;
      own += along[i];
      if (call.renormalize) share += call.shares[first_pair + i];
    }
    Store<T, 1>(gate.out, int64_t{blockIdx.x} * call.experts + e, {{own - share * total}});
  }
}

void Run(const RouteBackwardCall& call, Stream stream) {
  const GateCall& gate = call.gate;
  WithVectors(gate.is_bf16, gate.width, AreAligned(gate.gate_up, gate.grad),
              [&]<typename T, int N>() {
                Launch(RouteBackwardKernel<T, N>, call.tokens, kRouteBackwardThreads,
                       kReduceBytes + call.count * sizeof(float), stream, call);
              });
}

void Run(const RouteCall& call, Stream stream) {
  Launch(ChooseExpertsKernel, DivideUp(call.tokens, kChooseWarps), kChooseWarps * kWarp, 0, stream,
         call);
  Launch(PlacePairsKernel, call.experts, ThreadsFor(call.tokens * call.count / 2, kMostThreads),
         kReduceBytes + kWarp * sizeof(int), stream, call);
}

void Run(const CollectCall& call, Stream stream) {
  WithVectors(call.is_bf16, call.width, AreAligned(call.x, call.out), [&]<typename T, int N>() {
    LaunchElementwise<N>(CollectKernel<T, N>, call, stream);
  });
}

}  // namespace
}  // namespace cohort::kernels::cuda
