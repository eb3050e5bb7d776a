#pragma once

#include <cstdint>
#include <cstring>

// Addresses of float32 or bfloat16 values. The type is a field, so one loop serves both.
namespace cohort::kernels::cpu {

struct Row {
  Row() = default;
  Row(const float* values) : data(const_cast<float*>(values)) {}
  Row(const void* data, bool is_bfloat16)
      : data(const_cast<void*>(data)), is_bfloat16(is_bfloat16) {}

  int value_bytes() const { return is_bfloat16 ? 2 : 4; }
  char* bytes() const { return static_cast<char*>(data); }
  Row operator+(int64_t values) const { return {bytes() + values * value_bytes(), is_bfloat16}; }
  explicit operator bool() const { return data != nullptr; }

  void* data = nullptr;
  bool is_bfloat16 = false;
};

struct Rows {
  Row operator[](int64_t row) const { return first + row * stride; }
  Rows From(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }
  int64_t stride_bytes() const { return stride * first.value_bytes(); }

  Row first;
  int64_t stride = 0;  // In values.
};

// Between rows of one type.
inline void Copy(Row from, int64_t n, Row to) {
  std::memcpy(to.data, from.data, n * from.value_bytes());
}

inline void Clear(Row row, int64_t n) { std::memset(row.data, 0, n * row.value_bytes()); }

constexpr int64_t DivideUp(int64_t n, int64_t step) { return (n + step - 1) / step; }
constexpr int64_t RoundUp(int64_t n, int64_t step) { return DivideUp(n, step) * step; }

}  // namespace cohort::kernels::cpu
