// What the vectorised files share. Highway includes them, and so this, once for each target.
#if defined(COHORT_KERNELS_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COHORT_KERNELS_CPU_VECTORS_INL_H
#undef COHORT_KERNELS_CPU_VECTORS_INL_H
#else
#define COHORT_KERNELS_CPU_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/cpu/instructions.h"
#include "kernels/cpu/values.h"

HWY_BEFORE_NAMESPACE();
namespace cohort::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kFloats;
inline constexpr hn::ScalableTag<uint32_t> kWords;
inline constexpr hn::Rebind<uint16_t, hn::ScalableTag<float>> kHalves;
inline constexpr int kLanes = hn::MaxLanes(kFloats);
using Floats = hn::Vec<hn::ScalableTag<float>>;
using Words = hn::Vec<hn::ScalableTag<uint32_t>>;

// Debian's Highway is older than its support for AVX-512's bfloat16 instructions, so the three that
// are used are spelled out.
#if HWY_TARGET == HWY_AVX3
inline const bool kHasBfloat16 = GetInstructions().bfloat16;
#endif

HWY_INLINE Floats All(float x) { return hn::Set(kFloats, x); }
HWY_INLINE Floats AsFloats(Words x) { return hn::BitCast(kFloats, x); }
HWY_INLINE Words AsWords(Floats x) { return hn::BitCast(kWords, x); }
HWY_INLINE float Total(Floats x) { return hn::GetLane(hn::SumOfLanes(kFloats, x)); }
HWY_INLINE float Largest(Floats x) { return hn::GetLane(hn::MaxOfLanes(kFloats, x)); }

// The nearest bfloat16, with ties to even, in each word's low half.
HWY_INLINE Words Rounded(Floats x) {
  const Words bits = AsWords(x);
  const Words odd = hn::ShiftRight<16>(bits) & hn::Set(kWords, 1);
  const Floats nearest = AsFloats(bits + odd + hn::Set(kWords, 0x7FFF));
  return hn::ShiftRight<16>(AsWords(hn::IfThenElse(hn::IsNaN(x), hn::NaN(kFloats), nearest)));
}

HWY_INLINE Words LoadHalves(const void* from) {
  return hn::PromoteTo(kWords, hn::LoadU(kHalves, static_cast<const uint16_t*>(from)));
}

HWY_INLINE Floats Load(Row row, int64_t i) {
  if (!row.is_bfloat16) return hn::LoadU(kFloats, static_cast<const float*>(row.data) + i);
  return AsFloats(hn::ShiftLeft<16>(LoadHalves(static_cast<const uint16_t*>(row.data) + i)));
}

HWY_INLINE void Store(Floats x, Row row, int64_t i) {
  if (!row.is_bfloat16) return hn::StoreU(x, kFloats, static_cast<float*>(row.data) + i);
  uint16_t* const to = static_cast<uint16_t*>(row.data) + i;
#if HWY_TARGET == HWY_AVX3
  if (kHasBfloat16) {
    hn::Vec<decltype(kHalves)> halves;
    asm("vcvtneps2bf16 %1, %0" : "=v"(halves.raw) : "v"(x.raw));
    return hn::StoreU(halves, kHalves, to);
  }
#endif
  hn::StoreU(hn::TruncateTo(kHalves, Rounded(x)), kHalves, to);
}

// One vector's place in rows of n values: for (Place at(n); at; ++at). Nothing past n is touched.
class Place {
 public:
  HWY_INLINE explicit Place(int n) : n_(n) {}
  HWY_INLINE explicit operator bool() const { return i_ < n_; }
  HWY_INLINE void operator++() { i_ += kLanes; }
  HWY_INLINE int index() const { return i_; }

  // Lanes past the end get `rest`.
  HWY_INLINE Floats operator()(Row row, float rest = 0) const {
    // A tensor's next rows lie behind this one, and the processor looks ahead only within a page.
    constexpr int kBytesAhead = 8192;
    __builtin_prefetch((row + i_).bytes() + kBytesAhead);
    return HWY_LIKELY(i_ + kLanes <= n_) ? Load(row, i_) : LoadEnd(row + i_, n_ - i_, rest);
  }

  HWY_INLINE void Put(Floats x, Row row) const {
    HWY_LIKELY(i_ + kLanes <= n_) ? Store(x, row, i_) : StoreEnd(x, row + i_, n_ - i_);
  }

 private:
  static HWY_NOINLINE Floats LoadEnd(Row row, int n, float rest) {
    float copy[kLanes] = {};
    const Row padded(copy, row.is_bfloat16);
    Copy(row, n, padded);
    return hn::IfThenElse(hn::FirstN(kFloats, n), Load(padded, 0), All(rest));
  }

  static HWY_NOINLINE void StoreEnd(Floats x, Row row, int n) {
    float copy[kLanes];
    const Row padded(copy, row.is_bfloat16);
    Store(x, padded, 0);
    Copy(padded, n, row);
  }

  int i_ = 0;
  const int n_;
};

// Below this, Exp gives 0. Denormal weights would slow the matrix products that read them.
inline constexpr float kLowestExponent = -80;

// exp(x) to about one unit in the last place. It keeps NaN.
HWY_INLINE Floats Exp(Floats x) {
  const Floats bounded = hn::Min(All(88), hn::Max(All(kLowestExponent), x));
  const Floats rounder = All(0x1.8p23f);  // Adding it leaves the nearest integer in the low bits.
  const Floats shifted = hn::MulAdd(bounded, All(1.44269504f), rounder);
  const Floats power = shifted - rounder;
  // ln 2, in two parts.
  const Floats r =
      hn::MulAdd(power, All(2.12194440e-4f), hn::NegMulAdd(power, All(0.693359375f), bounded));
  // Taylor's series, in pairs of terms that do not wait for each other.
  const Floats square = r * r;
  const Floats low = hn::MulAdd(All(1.f / 6), r, All(1.f / 2));
  const Floats middle = hn::MulAdd(All(1.f / 120), r, All(1.f / 24));
  const Floats high = hn::MulAdd(All(1.f / 5040), r, All(1.f / 720));
  const Floats rest = hn::MulAdd(hn::MulAdd(high, square, middle), square, low);
  const Floats two_to_power = AsFloats(hn::ShiftLeft<23>(AsWords(shifted) + hn::Set(kWords, 127)));
  return hn::IfThenZeroElse(x < All(kLowestExponent),
                            hn::MulAdd(hn::MulAdd(rest, square, r), two_to_power, two_to_power));
}

}  // namespace cohort::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
