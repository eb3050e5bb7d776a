#include "tests/sim_gpu/libraries/attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace sim_gpu {
namespace {

// One head's rows in float32.
struct Head {
  Head(int64_t rows, int64_t width) : width(width), values(rows * width) {}
  Head(const Rows& from, int64_t head, int64_t rows, int64_t width) : Head(rows, width) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = from.Get(i / width, head, i % width);
  }
  void Store(const Rows& to, int64_t head) const {
    for (size_t i = 0; i < values.size(); ++i) to.Set(i / width, head, i % width, values[i]);
  }
  float* operator[](int64_t row) { return values.data() + row * width; }

  int64_t width;
  std::vector<float> values;
};

std::pair<int64_t, int64_t> KeysSeen(const Attention& call, int64_t query) {
  const int64_t own = query + call.keys - call.queries;
  return {call.before < 0 ? 0 : std::max<int64_t>(own - call.before, 0),
          call.after < 0 ? call.keys : std::min(own + call.after + 1, call.keys)};
}

// Tensor cores take the weights and their gradients in the type of the inputs.
float AsOperand(const Attention& call, float x) { return call.q.is_bf16 ? FromBf16(ToBf16(x)) : x; }

}  // namespace

void Attention::Forward() const {
  std::vector<float> scores(keys);
  for (int64_t head = 0; head < heads; ++head) {
    const int64_t kv_head = head / (heads / kv_heads);
    Head qs(q, head, queries, width), ks(k, kv_head, keys, width), vs(v, kv_head, keys, width),
        outs(queries, width);
    for (int64_t i = 0; i < queries; ++i) {
      const auto [first, end] = KeysSeen(*this, i);
      float most = -INFINITY, sum = 0;
      for (int64_t j = first; j < end; ++j)
        most = std::max(most, scores[j] = scale * Dot(qs[i], ks[j], width));
      for (int64_t j = first; j < end; ++j) sum += scores[j] = std::exp(scores[j] - most);
      for (int64_t j = first; j < end; ++j)
        AddScaled(outs[i], AsOperand(*this, scores[j]) / sum, vs[j], width);
      if (lse.data != nullptr) lse.Set(i, head, 0, most + std::log(sum));
    }
    outs.Store(out, head);
  }
}

void Attention::Backward() const {
  const int64_t group = heads / kv_heads;
  for (int64_t kv_head = 0; kv_head < kv_heads; ++kv_head) {
    Head ks(k, kv_head, keys, width), vs(v, kv_head, keys, width), dk(keys, width), dv(keys, width);
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      Head qs(q, head, queries, width), outs(out, head, queries, width),
          upstream(grad_out, head, queries, width);
      Head dq(queries, width);
      for (int64_t i = 0; i < queries; ++i) {
        const auto [first, end] = KeysSeen(*this, i);
        const float expected = Dot(upstream[i], outs[i], width), log_sum = lse.Get(i, head, 0);
        for (int64_t j = first; j < end; ++j) {
          const float weight = std::exp(scale * Dot(qs[i], ks[j], width) - log_sum);
          const float grad_score =
              scale * AsOperand(*this, weight * (Dot(upstream[i], vs[j], width) - expected));
          AddScaled(dv[j], AsOperand(*this, weight), upstream[i], width);
          AddScaled(dk[j], grad_score, qs[i], width);
          AddScaled(dq[i], grad_score, ks[j], width);
        }
      }
      dq.Store(grad_q, head);
    }
    dk.Store(grad_k, kv_head);
    dv.Store(grad_v, kv_head);
  }
}

}  // namespace sim_gpu
