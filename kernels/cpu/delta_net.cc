#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/rows.h"
#include "kernels/pointers.h"

namespace cohort::kernels {

at::Tensor CpuOps::DeltaNetStep(const at::Tensor& joined, const DeltaNetWeights& weights,
                                const DeltaStates& states, const at::Tensor& sources,
                                const at::Tensor& targets, Margins margins) const {
  const at::Tensor input = joined.to(at::kFloat);
  const at::Tensor out = EmptyRows(input, input.size(0), weights.values(), margins).zero_();
  const int heads = weights.value_heads, keys = weights.key_dim, values = weights.value_dim;
  const int channels = weights.channels(), history = weights.history();
  const int64_t matrix = int64_t{keys} * values, tail = int64_t{history} * channels;
  const cpu::RowLoops& loops = cpu::Loops();
  const cpu::RowLoops::Norm norm = {Data(weights.norm), weights.epsilon, 0};
  cpu::ParallelFor(input.size(0), heads * matrix, [&](int64_t row) {
    const int64_t source = Data<int>(sources)[row], target = Data<int>(targets)[row];
    if (target == 0) return;
    const float* const x = Data(input) + row * weights.columns();
    const float *const z = x + channels, *const b = z + weights.values(), *const a = b + heads;
    std::vector<float> mixed(channels), gate_up(size_t{2} * values);
    const float* const earlier = Data(states.tails) + source * tail;
    loops.ConvolveWithSilu(earlier, x, Data(weights.convolution), history, channels, mixed.data());
    float* const later = Data(states.tails) + target * tail;
    std::copy_n(x, channels, std::copy(earlier + channels, earlier + tail, later));
    for (int head = 0; head < 2 * weights.key_heads; ++head) {
      float* const key = &mixed[head * keys];
      const float squares = loops.Dot(key, key, keys) + kDeltaKeyEpsilon;
      loops.Scale(key, keys, 1 / std::sqrt(squares * (head < weights.key_heads ? keys : 1)), key);
    }
    for (int head = 0; head < heads; ++head) {
      const float* const q = &mixed[head / (heads / weights.key_heads) * keys];
      const float step = a[head] + Data(weights.bias)[head];
      const float softplus = step > 20 ? step : std::log1p(std::exp(step));
      const cpu::RowLoops::DeltaToken token = {
          .q = q,
          .k = q + weights.keys(),
          .v = &mixed[2 * weights.keys() + head * values],
          .decay = std::exp(-Data(weights.rate)[head] * softplus),
          .beta = 1 / (1 + std::exp(-b[head]))};
      float* const read = &gate_up[values];
      loops.DeltaStep(token, Data(states.matrices) + (source * heads + head) * matrix, keys, values,
                      Data(states.matrices) + (target * heads + head) * matrix, read);
      loops.Normalize(read, norm, values, read);
      std::copy_n(z + head * values, values, gate_up.data());
      loops.Gate(gate_up.data(), /*is_gelu=*/false, values,
                 Data(out) + row * out.stride(0) + head * values);
    }
  });
  return IsFloat32(joined) ? out : CopyWithMargins(out.to(joined.scalar_type()), margins);
}

}  // namespace cohort::kernels
