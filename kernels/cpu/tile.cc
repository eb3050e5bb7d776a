#include "kernels/cpu/tile.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/cpu/onednn.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/tile.cc"
#include <hwy/foreach_target.h>  // Before all other headers that use Highway.

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cohort::kernels::cpu::HWY_NAMESPACE {
namespace {

// What a word holds, and how it is multiplied.
enum class Kind { kFloat, kPair, kWidenedPair };

// So many vectors of sums stay in registers.
constexpr int kSums = kLanes == 16 ? 24 : 12;
constexpr int kMostVectors = 4;
constexpr int MostRows(int vectors) {
  return vectors == 3 ? kSums / 4 : std::min(kSums / vectors, 12);
}

// The passes over a panel share out the fetching of the next.
struct Fetch {
  const char* next;
  int step;  // Bytes for each word of a pass.
};

template <Kind kKind>
HWY_INLINE Floats Half(Floats word, int half) {
  if (kKind != Kind::kWidenedPair) return word;
  return AsFloats(half == 0 ? hn::ShiftLeft<16>(AsWords(word))
                            : AsWords(word) & hn::Set(kWords, 0xFFFF0000));
}

template <Kind kKind>
HWY_INLINE Floats AddProduct(Floats a, Floats b, Floats sum) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (kKind == Kind::kPair) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
#endif
  return hn::MulAdd(a, b, sum);
}

template <Kind kKind, int kVectors, int kRows>
void Pass(const Tile& tile, int row, int column, Fetch fetch) {
  Floats sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = All(0);
  const char* left = tile.left[row].bytes();
  const int64_t stride = tile.left.stride_bytes();
  const auto* right = reinterpret_cast<const float*>(tile.panel) + column;
  for (int word = tile.words; word > 0; --word, left += sizeof(Word), right += kPanelWidth) {
    FetchLine(fetch.next);
    if (fetch.step > kLineBytes) {
      FetchLine(fetch.next + kLineBytes);
      if (fetch.step > 2 * kLineBytes) {
        FetchLine(fetch.next + 2 * kLineBytes);
        FetchLine(fetch.next + 3 * kLineBytes);
      }
    }
    fetch.next += fetch.step;
#pragma GCC unroll 2
    for (int half = 0; half < (kKind == Kind::kWidenedPair ? 2 : 1); ++half) {
      Floats b[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        b[v] = Half<kKind>(hn::LoadU(kFloats, right + v * kLanes), half);
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        float value;
        std::memcpy(&value, left + r * stride, sizeof(value));
        const Floats a = Half<kKind>(All(value), half);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[r][v] = AddProduct<kKind>(a, b[v], sums[r][v]);
      }
      // Words that stayed in registers for their other half would push sums out.
      if (kKind == Kind::kWidenedPair) asm volatile("" ::: "memory");
    }
  }
  const bool adds = tile.adds;
  const int64_t sums_stride = tile.sums_stride;
  float* const first = tile.sums + row * sums_stride + column;
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    float* const to = first + i / kVectors * sums_stride + i % kVectors * kLanes;
    const Floats sum = sums[i / kVectors][i % kVectors];
    hn::StoreU(adds ? sum + hn::LoadU(kFloats, to) : sum, kFloats, to);
  }
}

// With `vectors` and `rows` for the template's arguments.
template <Kind kKind, int kVectors = kMostVectors, int kRows = MostRows(kVectors)>
HWY_INLINE void PassOf(int vectors, int rows, const Tile& tile, int row, int column, Fetch fetch) {
  if constexpr (kVectors > 1 && kRows == MostRows(kVectors)) {
    if (vectors < kVectors)
      return PassOf<kKind, kVectors - 1>(vectors, rows, tile, row, column, fetch);
  }
  if constexpr (kRows > 1) {
    if (rows < kRows)
      return PassOf<kKind, kVectors, kRows - 1>(vectors, rows, tile, row, column, fetch);
  }
  Pass<kKind, kVectors, kRows>(tile, row, column, fetch);
}

template <Kind kKind>
void Passes(const Tile& tile) {
  const int all_vectors = DivideUp(tile.columns, kLanes);
  const int widest = kLanes == 16 || tile.rows <= MostRows(kMostVectors) ? kMostVectors : 2;
  const int strip = std::min(all_vectors, widest);
  const int blocks = DivideUp(tile.rows, MostRows(strip));
  Fetch fetch = {reinterpret_cast<const char*>(tile.panel), 0};
  if (tile.ahead != nullptr) {
    const int passes = blocks * DivideUp(all_vectors, strip);
    fetch = {reinterpret_cast<const char*>(tile.ahead),
             static_cast<int>(DivideUp(kPanelWidth * sizeof(Word), passes))};
  }
  for (int vector = 0; vector < all_vectors; vector += strip) {
    for (int block = blocks, row = 0; block > 0; --block) {
      const int rows = DivideUp(tile.rows - row, block);
      PassOf<kKind>(std::min(strip, all_vectors - vector), rows, tile, row, vector * kLanes, fetch);
      fetch.next += fetch.step * tile.words;
      row += rows;
    }
  }
}

}  // namespace

void MultiplyInRegisters(const Tile& tile) {
  if (!tile.left.first.is_bfloat16) return Passes<Kind::kFloat>(tile);
#if HWY_TARGET == HWY_AVX3
  if (kHasBfloat16) return Passes<Kind::kPair>(tile);
#endif
  Passes<Kind::kWidenedPair>(tile);
}

}  // namespace cohort::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cohort::kernels::cpu {

HWY_EXPORT(MultiplyInRegisters);

void Multiply(Tile tile) {
  const Instructions& has = GetInstructions();
  const bool is_bfloat16 = tile.left.first.is_bfloat16;
  // Without AMX, oneDNN's kernels take six rows at a time, and do not fetch the next panel.
  const int step = is_bfloat16 && has.amx ? kTileStep : 3 * kTileStep;
  const bool suits =
      (is_bfloat16 && has.amx) ||
      (tile.ahead == nullptr && tile.columns == kPanelWidth && (!is_bfloat16 || has.bfloat16));
  if (suits && tile.words % kTileStep == 0 && tile.rows >= step) {
    Tile whole = tile;
    whole.rows -= tile.rows % step;
    whole.columns = RoundUp(tile.columns, kColumnStep);
    MultiplyWithOneDnn(whole);
    tile.left = tile.left.From(whole.rows);
    tile.sums += int64_t{whole.rows} * tile.sums_stride;
    tile.rows -= whole.rows;
    tile.ahead = nullptr;
  }
  if (tile.rows > 0) HWY_DYNAMIC_DISPATCH(MultiplyInRegisters)(tile);
}

void EndTiles() {
  if (GetInstructions().amx) ReleaseOneDnn();
}

}  // namespace cohort::kernels::cpu
#endif
