#include "kernels/cpu/tile.h"

#include <algorithm>
#include <bit>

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

constexpr int kMostVectors = 4;

// Their sums stay in registers, of which widening needs a few more.
constexpr int MostRows(Kind kind, int vectors) {
  const int sums = kLanes == 16 ? 24 : kind == Kind::kWidenedPair ? 10 : 12;
  return std::min(sums / static_cast<int>(std::bit_ceil<unsigned>(vectors)), 12);
}

// A panel that streams past so few rows goes in parts that stay in the first-level cache.
constexpr int kWaitingRows = 24, kPartWords = 48;

// One pass over a panel, for some of a tile's rows and columns.
struct Pass {
  int row, column;
  const float* begun;  // Sums to go on from, as a panel's rows. May be null.
  // The passes share out the fetching of the next panel: `step` bytes for each word.
  const char* next;
  int step;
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
void Run(const Tile& tile, const Pass& pass) {
  auto [row, column, begun, next, step] = pass;
  Floats sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = i / kVectors, v = i % kVectors;
    sums[r][v] =
        begun ? hn::LoadU(kFloats, begun + (row + r) * kPanelWidth + column + v * kLanes) : All(0);
  }
  const char* left = tile.left[row].bytes();
  const int64_t stride = tile.left.stride_bytes(), panel_stride = tile.panel_stride;
  const auto* right = reinterpret_cast<const float*>(tile.panel) + column;
  for (int word = tile.words; word > 0; --word, left += sizeof(Word), right += panel_stride) {
    FetchLine(next);
    if (step > kLineBytes) {
      FetchLine(next + kLineBytes);
      if (step > 2 * kLineBytes) {
        FetchLine(next + 2 * kLineBytes);
        FetchLine(next + 3 * kLineBytes);
      }
    }
    next += step;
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
template <Kind kKind, int kVectors = kMostVectors, int kRows = MostRows(kKind, kVectors)>
HWY_INLINE void RunWith(int vectors, int rows, const Tile& tile, const Pass& pass) {
  if constexpr (kVectors > 1 && kRows == MostRows(kKind, kVectors)) {
    if (vectors < kVectors) return RunWith<kKind, kVectors - 1>(vectors, rows, tile, pass);
  }
  if constexpr (kRows > 1) {
    if (rows < kRows) return RunWith<kKind, kVectors, kRows - 1>(vectors, rows, tile, pass);
  }
  Run<kKind, kVectors, kRows>(tile, pass);
}

template <Kind kKind>
void Passes(const Tile& tile) {
  const int vectors = DivideUp(tile.columns, kLanes);
  const int widest = kLanes == 16 || tile.rows <= MostRows(kKind, kMostVectors) ? kMostVectors : 2;
  const int strip = std::min(vectors, widest);
  const int blocks = DivideUp(tile.rows, MostRows(kKind, strip));
  const int passes = blocks * DivideUp(vectors, strip);
  const int rows = tile.rows / blocks, larger = tile.rows % blocks;
  const int step = tile.streams ? DivideUp(kPanelWidth * sizeof(Word), passes) : 0;
  const int part_words = tile.streams && tile.rows <= kWaitingRows ? kPartWords : tile.words;
  // Each part goes on from the last, so the sums are the same for any number of rows.
  alignas(kLineBytes) float begun[kWaitingRows * kPanelWidth];
  for (int done = 0; done < tile.words; done += part_words) {
    Tile part = tile;
    part.left.first.data = tile.left.first.bytes() + done * sizeof(Word);
    part.panel += done * tile.panel_stride;
    part.words = std::min(part_words, tile.words - done);
    if (done + part.words < tile.words) {
      part.sums = begun;
      part.sums_stride = kPanelWidth;
      part.adds = false;
    }
    const Word* const next = part.panel + (tile.streams ? part_words * kPanelWidth : 0);
    Pass pass = {0, 0, done > 0 ? begun : nullptr, reinterpret_cast<const char*>(next), step};
    for (int vector = 0; vector < vectors; vector += strip) {
      pass.row = 0;
      pass.column = vector * kLanes;
      for (int block = 0; block < blocks; ++block) {
        RunWith<kKind>(std::min(strip, vectors - vector), rows + (block < larger), part, pass);
        pass.next += step * part.words;
        pass.row += rows + (block < larger);
      }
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
      is_bfloat16 ? has.amx || (has.bfloat16 && !tile.streams) : !tile.streams && has.avx2;
  if (suits && tile.words % kTileStep == 0 && tile.rows >= step) {
    Tile whole = tile;
    whole.rows -= tile.rows % step;
    whole.columns = RoundUp(tile.columns, kColumnStep);
    MultiplyWithOneDnn(whole);
    tile.left = tile.left.From(whole.rows);
    tile.sums += int64_t{whole.rows} * tile.sums_stride;
    tile.rows -= whole.rows;
    tile.streams = false;
  }
  if (tile.rows > 0) HWY_DYNAMIC_DISPATCH(MultiplyInRegisters)(tile);
}

void EndTiles() {
  if (GetInstructions().amx) ReleaseOneDnn();
}

}  // namespace cohort::kernels::cpu
#endif
