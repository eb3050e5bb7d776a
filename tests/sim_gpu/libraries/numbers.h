#pragma once

#include <bit>
#include <cstdint>

namespace sim_gpu {

inline float FromBf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t ToBf16(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// [rows, heads, width] in float32 or bfloat16. The last stride is 1.
struct Rows {
  float Get(int64_t row, int64_t head, int64_t i) const {
    const int64_t at = row * row_stride + head * head_stride + i;
    return is_bf16 ? FromBf16(static_cast<uint16_t*>(data)[at]) : static_cast<float*>(data)[at];
  }

  void Set(int64_t row, int64_t head, int64_t i, float x) const {
    const int64_t at = row * row_stride + head * head_stride + i;
    if (is_bf16) {
      static_cast<uint16_t*>(data)[at] = ToBf16(x);
    } else {
      static_cast<float*>(data)[at] = x;
    }
  }

  void* data = nullptr;
  bool is_bf16 = false;
  int64_t row_stride = 0, head_stride = 0;
};

float Dot(const float* a, const float* b, int64_t count);
void AddScaled(float* sum, float factor, const float* x, int64_t count);

}  // namespace sim_gpu
