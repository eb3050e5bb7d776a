#include "kernels/cpu/panels.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/panels.cc"
#include <hwy/foreach_target.h>  // Before all other headers that use Highway.

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cohort::kernels::cpu::HWY_NAMESPACE {
namespace {

// Four words from every fourth of `rows`, side by side.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> LoadFours(Tag tag, const char* const* rows, int64_t offset) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return hn::LoadU(tag, reinterpret_cast<const Word*>(*rows + offset));
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, LoadFours(half, rows + hn::MaxLanes(half), offset),
                       LoadFours(half, rows, offset));
  }
}

HWY_INLINE void TransposeFour(const char* const* rows, int64_t offset, Word* to, int64_t stride) {
  constexpr hn::ScalableTag<uint64_t> kPairs;
  const Words a = LoadFours(kWords, rows, offset), b = LoadFours(kWords, rows + 1, offset);
  const Words c = LoadFours(kWords, rows + 2, offset), d = LoadFours(kWords, rows + 3, offset);
  const auto low_ab = hn::BitCast(kPairs, hn::InterleaveLower(kWords, a, b));
  const auto low_cd = hn::BitCast(kPairs, hn::InterleaveLower(kWords, c, d));
  const auto high_ab = hn::BitCast(kPairs, hn::InterleaveUpper(kWords, a, b));
  const auto high_cd = hn::BitCast(kPairs, hn::InterleaveUpper(kWords, c, d));
  hn::StoreU(hn::BitCast(kWords, hn::InterleaveLower(kPairs, low_ab, low_cd)), kWords, to);
  hn::StoreU(hn::BitCast(kWords, hn::InterleaveUpper(kPairs, low_ab, low_cd)), kWords, to + stride);
  hn::StoreU(hn::BitCast(kWords, hn::InterleaveLower(kPairs, high_ab, high_cd)), kWords,
             to + 2 * stride);
  hn::StoreU(hn::BitCast(kWords, hn::InterleaveUpper(kPairs, high_ab, high_cd)), kWords,
             to + 3 * stride);
}

// The value of the code in each word's low bits.
template <PanelCodes::Format kFormat>
HWY_INLINE Floats Decode(Words codes, const float* table) {
  constexpr hn::ScalableTag<int32_t> kIndexes;
  if constexpr (kFormat == PanelCodes::kE4m3) {
    // The exponent 0 has no leading one, and the last code is NaN.
    const Words magnitude = codes & hn::Set(kWords, 0x7F);
    const Floats normal = AsFloats(hn::ShiftLeft<20>(magnitude) + hn::Set(kWords, 120 << 23));
    const Floats value = hn::Min(normal, hn::MulSub(normal, All(2), All(0x1p-6f)));
    return hn::CopySignToAbs(hn::IfThenElse(value > All(448), hn::NaN(kFloats), value),
                             AsFloats(hn::ShiftLeft<24>(codes)));
  } else if constexpr (kFormat == PanelCodes::kBytes || kLanes < 8) {
    const Words mask = hn::Set(kWords, kFormat == PanelCodes::kBytes ? 255 : 15);
    return hn::GatherIndex(kFloats, table, hn::BitCast(kIndexes, codes & mask));
  } else {
    const auto lanes = hn::IndicesFromVec(kFloats, codes & hn::Set(kWords, kLanes - 1));
    const Floats low = hn::TableLookupLanes(hn::LoadU(kFloats, table), lanes);
    if (kLanes == 16) return low;
    return hn::IfNegativeThenElse(AsFloats(hn::ShiftLeft<28>(codes)),
                                  hn::TableLookupLanes(hn::LoadU(kFloats, table + 8), lanes), low);
  }
}

HWY_INLINE Words Paired(Floats first, Floats second) {
#if HWY_TARGET == HWY_AVX3
  if (kHasBfloat16) {
    alignas(64) static constexpr uint16_t kInTurn[] = {0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                                                       21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                                                       11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    __m512i both;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first.raw), "v"(second.raw));
    return {_mm512_permutexvar_epi16(_mm512_load_si512(kInTurn), both)};
  }
#endif
  return Rounded(first) | hn::ShiftLeft<16>(Rounded(second));
}

template <PanelCodes::Format kFormat>
void Expand(PanelCodes from, bool is_bfloat16, Word* HWY_RESTRICT panel) {
  constexpr int kPerWord = kFormat == PanelCodes::kNibbles ? 8 : 4;
  constexpr int kWordsAhead = 16, kGroupsAhead = 2;
  for (int done = 0, place = from.first; done < from.depth; done += kPerWord, place += kPerWord) {
    if (place == from.group) {
      place = 0;
      from.scales += kPanelWidth;
    }
    for (int column = 0; column < kPanelWidth; column += kLanes) {
      FetchLine(from.codes + kWordsAhead * kPanelWidth + column);
      FetchLine(from.scales + kGroupsAhead * kPanelWidth + column);
      const Words codes = hn::LoadU(kWords, from.codes + column);
      const Floats scale = hn::LoadU(kFloats, from.scales + column);
      Floats values[kPerWord];
#pragma GCC unroll 8
      for (int i = 0; i < kPerWord; ++i) {
        const int shift = kPerWord == 8 ? 4 * (i ^ 1) : 8 * i;  // A byte's high nibble is first.
        values[i] = Decode<kFormat>(hn::ShiftRightSame(codes, shift), from.table) * scale;
      }
      Word* const to = panel + column;
      if (is_bfloat16) {
#pragma GCC unroll 4
        for (int i = 0; i < kPerWord / 2; ++i)
          hn::StoreU(Paired(values[2 * i], values[2 * i + 1]), kWords, to + i * kPanelWidth);
      } else {
#pragma GCC unroll 8
        for (int i = 0; i < kPerWord; ++i)
          hn::StoreU(AsWords(values[i]), kWords, to + i * kPanelWidth);
      }
    }
    from.codes += kPanelWidth;
    panel += WordsOf(kPerWord, is_bfloat16) * kPanelWidth;
  }
}

}  // namespace

void TransposeWords(const void* from, int64_t stride, int count, int64_t bytes, Word* to,
                    int to_stride) {
  constexpr int kFourWords = 4 * sizeof(Word);
  const int64_t whole = bytes - bytes % kFourWords;
  for (int first = 0; first < count; first += kLanes, to += kLanes) {
    const char* const strip = static_cast<const char*>(from) + first * stride;
    const char* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) rows[i] = strip + std::min(i, count - 1 - first) * stride;
    for (int64_t offset = 0; offset < whole; offset += kFourWords) {
      // In the course of a line, each of the rows further down gets one of its own fetched.
      const int row = kColumnStep + offset % kLineBytes / kFourWords * (kLanes / 4);
      for (int i = 0; i < kLanes / 4; ++i) FetchLine(strip + (row + i) * stride + offset);
      TransposeFour(rows, offset, to + offset / sizeof(Word) * to_stride, to_stride);
    }
    for (int64_t offset = whole; offset < bytes; offset += sizeof(Word)) {
      Word* const words = to + offset / sizeof(Word) * to_stride;
      for (int i = 0; i < kLanes; ++i) {
        words[i] = 0;
        bytes - offset == 2 ? std::memcpy(words + i, rows[i] + offset, 2)
                            : std::memcpy(words + i, rows[i] + offset, sizeof(Word));
      }
    }
  }
}

void PanelFromRows(Rows from, int depth, int columns, Word* panel, int stride) {
  constexpr int kRowsAhead = 16;
  const int step = from.first.is_bfloat16 ? 2 : 1;
  for (int row = 0; row < depth; row += step, panel += stride) {
    FetchRows(from.From(row + kRowsAhead), step, columns);
    const Row first = from[row], second = from[row + 1];
    if (step == 2 && row + 1 < depth && columns == kPanelWidth) {
#pragma GCC unroll 4
      for (int i = 0; i < kPanelWidth; i += kLanes) {
        const Words low = LoadHalves(first.bytes() + 2 * i),
                    high = LoadHalves(second.bytes() + 2 * i);
        hn::StoreU(low | hn::ShiftLeft<16>(high), kWords, panel + i);
      }
      continue;
    }
    for (Place at(columns); at; ++at) {
      Words words = AsWords(at(first));
      if (step == 2) words = hn::ShiftRight<16>(words);
      if (step == 2 && row + 1 < depth) words = words | AsWords(at(second));
      hn::StoreU(words, kWords, panel + at.index());
    }
  }
}

void PanelFromCodes(const PanelCodes& from, bool is_bfloat16, Word* panel) {
  if (from.format == PanelCodes::kNibbles)
    return Expand<PanelCodes::kNibbles>(from, is_bfloat16, panel);
  if (from.format == PanelCodes::kE4m3) return Expand<PanelCodes::kE4m3>(from, is_bfloat16, panel);
  Expand<PanelCodes::kBytes>(from, is_bfloat16, panel);
}

}  // namespace cohort::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cohort::kernels::cpu {

HWY_EXPORT(TransposeWords);
HWY_EXPORT(PanelFromRows);
HWY_EXPORT(PanelFromCodes);

void TransposeWords(const void* from, int64_t stride_bytes, int rows, int64_t row_bytes, Word* to,
                    int to_stride) {
  HWY_DYNAMIC_DISPATCH(TransposeWords)(from, stride_bytes, rows, row_bytes, to, to_stride);
}

void PanelFromRows(Rows from, int depth, int columns, Word* panel, int stride) {
  HWY_DYNAMIC_DISPATCH(PanelFromRows)(from, depth, columns, panel, stride);
}

void PanelFromCodes(const PanelCodes& from, bool is_bfloat16, Word* panel) {
  HWY_DYNAMIC_DISPATCH(PanelFromCodes)(from, is_bfloat16, panel);
}

}  // namespace cohort::kernels::cpu
#endif
