#pragma once

#include "kernels/cuda/common.cuh"

namespace cohort::kernels::cuda {
namespace {

// The block's row of logits, as both the sampler and the learner read it.
struct LogitRow {
  __device__ explicit LogitRow(const Logits& logits)
      : all(logits), data(logits.data + int64_t{blockIdx.x} * logits.vocabulary) {}

  __device__ float Capped(float logit) const {
    return all.softcap > 0 ? all.softcap * tanhf(logit / all.softcap) : logit;
  }

  // The derivative of Capped, from its result.
  __device__ float Slope(float capped) const {
    return all.softcap > 0 ? 1 - capped * capped / (all.softcap * all.softcap) : 1;
  }

  // Adding 0 turns -0 into 0, so that equal scores have equal bits.
  __device__ float Score(float capped, bool is_banned) const {
    return is_banned ? -INFINITY : capped * all.inverse_temperature + 0.f;
  }

  template <int N>
  __device__ Vector<uint8_t, N> Banned(int id) const {
    if (all.banned == nullptr) return {};
    return *reinterpret_cast<const Vector<uint8_t, N>*>(all.banned + id);
  }

  __device__ float ScoreOf(int id) const { return Score(Capped(data[id]), Banned<1>(id)[0]); }

  const Logits& all;
  const float* data;
};

}  // namespace
}  // namespace cohort::kernels::cuda
