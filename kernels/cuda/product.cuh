#pragma once

#include "kernels/cuda/attention_tiles.cuh"

// Products of few rows, whose time goes to reading the weights: quantised ones, or those of the
// experts that the rows chose.
namespace cohort::kernels::cuda {
namespace {

constexpr int kProductWarps = 4;
constexpr int kProductTile = 32;  // A block's outputs, and the rows that it takes at a time.
constexpr int kProductStep = 64;  // The columns that a warp takes at a time.
constexpr int kMostCodes = 256;

struct ExpertRows {
  __device__ explicit ExpertRows(const ProductCall& call)
      : begin(blockIdx.y > 0 ? call.ends[blockIdx.y - 1] : 0),
        end(call.ends != nullptr ? call.ends[blockIdx.y] : call.rows) {}
  const int begin, end;
};

__device__ __forceinline__ int InputRow(const ProductCall& call, int row) {
  return call.x_rows != nullptr ? call.x_rows[row] : row;
}

template <typename T>
__device__ __forceinline__ const T* InputOf(const ProductCall& call, int input_row) {
  return static_cast<const T*>(call.x) + int64_t{input_row} * call.x_stride;
}

template <typename T>
__device__ __forceinline__ void StoreProduct(const ProductCall& call, int64_t row, int output,
                                             float sum) {
  const int64_t index = row * call.out_stride + output;
  if (call.ends == nullptr) sum += Load<T, 1>(call.out, index)[0];
  Store<T, 1>(call.out, index, {{sum}});
}

__device__ __forceinline__ float ScaleAt(const ProductCall& call, int64_t row, int column) {
  return call.scales[row * DivideUp(call.width, call.group) + column / call.group];
}

using Pairs = Vector<uint32_t, 8>;  // Sixteen bfloat16 values.

// Sixteen weights of one row, as they are stored. With 0 bits those are their values.
template <int kBits>
struct Codes {
  using Words = Vector<uint32_t, kBits == 0 ? 8 : kBits / 2>;

  __device__ void Read(const ProductCall& call, int64_t row, int column) {
    words = static_cast<const Words*>(call.weights)[(row * call.width + column) / 16];
    if (kBits > 0) scale = ScaleAt(call, row, column);
  }

  __device__ Pairs Weights(const float* table) const {
    if constexpr (kBits == 0) {
      return words;
    } else {
      Pairs pairs;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t both = words[i * kBits / 16] >> 2 * kBits * i % 32;
        const uint32_t first = kBits == 4 ? both >> 4 & 15 : both & 255;
        const uint32_t second = kBits == 4 ? both & 15 : both >> 8 & 255;
        pairs[i] = PackBf16(table[first] * scale, table[second] * scale);
      }
      return pairs;
    }
  }

  Words words;
  float scale;
};

// Into shared memory. A barrier must follow.
template <int kBits>
__device__ __forceinline__ void LoadTable(const ProductCall& call, float* table) {
  for (int code = threadIdx.x; kBits > 0 && code < 1 << kBits; code += blockDim.x)
    table[code] = call.table[code];
}

// The weights are Mma's left operand, and eight rows of x its right. A sum does not depend on the
// order of its columns, so each lane loads sixteen adjacent ones of both, straight into registers.
// The warps divide the columns between them.
template <int kBits>
__global__ void __launch_bounds__(kProductWarps* kWarp, 4) ProductKernel(ProductCall call) {
  const ExpertRows rows(call);
  if (rows.begin >= rows.end) return;
  float* const table = Shared<float>();
  auto* const sums =
      reinterpret_cast<float (*)[kProductTile][kProductTile + 1]>(table + kMostCodes);
  LoadTable<kBits>(call, table);
  const int warp = threadIdx.x / kWarp, first_output = blockIdx.x * kProductTile;
  for (int first = rows.begin; first < rows.end; first += kProductTile) {
    __syncthreads();  // For the table, and then for the last tile's sums.
    float c[2][4][4] = {};
    int inputs[4];
#pragma unroll
    for (int n = 0; n < 4; ++n)
      inputs[n] = InputRow(call, min(first + 8 * n + Lane() / 4, rows.end - 1));
    for (int step = warp * kProductStep; step < call.width; step += kProductWarps * kProductStep) {
      const int column = step + Lane() % 4 * 16;
      Pairs weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int output = min(first_output + 8 * i + Lane() / 4, call.outputs - 1);
        Codes<kBits> codes;
        codes.Read(call, int64_t{blockIdx.y} * call.outputs + output, column);
        weights[i] = codes.Weights(table);
      }
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        if (first + 8 * n >= rows.end) break;
        const Pairs x = *reinterpret_cast<const Pairs*>(InputOf<Bf16>(call, inputs[n]) + column);
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
#pragma unroll
          for (int m = 0; m < 2; ++m) {
            const Pairs &upper = weights[2 * m], &lower = weights[2 * m + 1];
            const uint32_t a[4] = {upper[i], lower[i], upper[i + 1], lower[i + 1]};
            Mma(c[m][n], a, x[i], x[i + 1]);
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int m = i / 16, n = i / 4 % 4;
      sums[warp][FragmentColumn(n) + i % 2][16 * m + FragmentRow(i / 2 % 2)] = c[m][n][i % 4];
    }
    __syncthreads();
    if (first_output + Lane() >= call.outputs) continue;
    for (int row = warp; row < min(kProductTile, rows.end - first); row += kProductWarps) {
      float sum = 0;
#pragma unroll
      for (int part = 0; part < kProductWarps; ++part) sum += sums[part][row][Lane()];
      StoreProduct<Bf16>(call, first + row, first_output + Lane(), sum);
    }
  }
}

// For float32 and other widths: a warp for each output.
template <typename T>
__global__ void __launch_bounds__(kWarp) SimpleProductKernel(ProductCall call) {
  const ExpertRows rows(call);
  const int64_t output = int64_t{blockIdx.y} * call.outputs + blockIdx.x;
  const auto weight = [&](int column) {
    const int64_t index = output * call.width + column;
    if (call.bits == 0) return Load<T, 1>(call.weights, index)[0];
    const int byte = static_cast<const uint8_t*>(call.weights)[index * call.bits / 8];
    const int code = call.bits == 8 ? byte : index % 2 == 0 ? byte >> 4 : byte & 15;
    return Rounded<T>(call.table[code] * ScaleAt(call, output, column));
  };
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float sum = 0;
    for (int column = Lane(); column < call.width; column += kWarp)
      sum += weight(column) * Load<T, 1>(InputOf<T>(call, InputRow(call, row)), column)[0];
    sum = WarpReduce(sum, Sum());
    if (Lane() == 0) StoreProduct<T>(call, row, blockIdx.x, sum);
  }
}

void Run(const ProductCall& call, Stream stream) {
  if (!call.FitsTensorCores()) {
    Launch(call.is_bf16 ? SimpleProductKernel<Bf16> : SimpleProductKernel<float>,
           dim3(call.outputs, call.experts), kWarp, 0, stream, call);
    return;
  }
  void (*const kernels[])(ProductCall) = {ProductKernel<0>, ProductKernel<4>, ProductKernel<8>};
  Launch(kernels[call.bits / 4], dim3(DivideUp(call.outputs, kProductTile), call.experts),
         kProductWarps * kWarp,
         sizeof(float) * (kMostCodes + kProductWarps * kProductTile * (kProductTile + 1)), stream,
         call);
}

}  // namespace
}  // namespace cohort::kernels::cuda
