#pragma once

#include "kernels/cuda/logit_row.cuh"

// Log-softmax, entropy and gradient in one pass over float32 logits, with a block for each row.
//
// A softmax usually takes one pass for its sum and another to divide by it. Here the gradient is
// written undivided, as exp(score - the target's score), and the division is left to the far
// smaller result of the next matrix product. bfloat16 has the range for that. The target's own
// entry is minus the sum of the others, which does not cancel when its probability is near 1.
namespace cohort::kernels::cuda {
namespace {

constexpr int kLogProbsThreads = 512;

// A row whose top score is further than this from the shift is done again, shifted by its top.
// Sampled targets are almost never that unlikely.
constexpr float kWidestShift = 16;

template <typename T, int N>
__global__ void __launch_bounds__(kLogProbsThreads) LogProbsKernel(LogProbsCall call) {
  const LogitRow row(call.logits);
  const int vocabulary = call.logits.vocabulary;
  const int64_t grad_row = int64_t{blockIdx.x} * vocabulary;
  const int64_t given = call.targets[blockIdx.x];
  const bool is_known = given >= 0 && given < vocabulary;
  const int target = is_known ? given : 0;
  const float capped_target = is_known ? row.Capped(row.data[target]) : NAN;
  const float target_score = row.Score(capped_target, row.Banned<1>(target)[0]);

  float shift = row.Score(capped_target, false);
  float others, moment;  // Sums over all ids but the target, of exp(x) and of x * exp(x).
  for (bool is_second = false;; is_second = true) {
    float top = target_score;
    others = moment = 0;
    // Each load is issued an iteration early, so that it overlaps the arithmetic and the store.
    const int stride = blockDim.x * N;
    int id = threadIdx.x * N;
    Floats<N> next = {};
    if (id < vocabulary) next = Load<float, N>(row.data, id);
    for (; id < vocabulary; id += stride) {
      Floats<N> values = next;
      const Vector<uint8_t, N> banned = row.Banned<N>(id);
      if (id + stride < vocabulary) next = Load<float, N>(row.data, id + stride);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float capped = row.Capped(values[i]);
        const float score = row.Score(capped, banned[i] || id + i == target);
        const float weight = Exp(score - shift);
        top = fmaxf(top, score);
        others += weight;
        moment += weight * fmaxf(score - shift, -1e4f);  // Not 0 * infinity.
        values[i] = weight * row.Slope(capped);
      }
      if (call.grad != nullptr) Store<T, N>(call.grad, grad_row + id, values);
    }
    top = BlockMax(top);
    if (is_second || !(fabsf(top - shift) > kWidestShift)) break;
    shift = top;
  }
  others = BlockSum(others);
  moment = BlockSum(moment);
  if (threadIdx.x != 0) return;

  const float target_weight = Exp(target_score - shift);
  const float total = others + target_weight;
  moment += target_weight * fmaxf(target_score - shift, -1e4f);
  call.logprobs[blockIdx.x] = target_score - shift - logf(total);
  call.entropy[blockIdx.x] = logf(total) - moment / total;
  if (call.grad == nullptr) return;
  // The barriers above put this after the zero that another thread stored here.
  Store<T, 1>(call.grad, grad_row + target, {{-others * row.Slope(capped_target)}});
  call.factors[blockIdx.x] = -call.logits.inverse_temperature / total;
}

void Run(const LogProbsCall& call, Stream stream) {
  const Logits& logits = call.logits;
  const bool is_aligned = AreAligned(logits.data, logits.banned, call.grad);
  WithVectors(call.is_bf16, logits.vocabulary, is_aligned, [&]<typename T, int N>() {
    Launch(LogProbsKernel<T, N>, logits.rows, ThreadsFor(logits.vocabulary / N, kLogProbsThreads),
           kReduceBytes, stream, call);
  });
}

}  // namespace
}  // namespace cohort::kernels::cuda
