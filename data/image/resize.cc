#include "data/image/resize.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>
#include <vector>

#ifdef __x86_64__
#include <emmintrin.h>
#define COHORT_WIDE_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define COHORT_WIDE_VECTORS
#endif

namespace cohort {
namespace {

constexpr int kMaxFractionBits = 22;
// The bytes of a line that are filtered together, with their sums in registers.
constexpr int kBlock = 32;

// Keys' cubic kernel with a = -1/2.
double Cubic(double x) {
  x = std::abs(x);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  if (x < 2) return (((x - 5) * x + 8) * x - 4) * -0.5;
  return 0;
}

// Output line i is a weighted sum of the taps[i].count input lines from taps[i].first.
struct Filter {
  struct Taps {
    int first;
    int count;
    size_t weights_at;
  };
  std::vector<Taps> taps;
  std::vector<int16_t> weights;          // Each line's are padded with 0 to an even number.
  int fraction_bits = kMaxFractionBits;  // As many as the largest weight leaves room for.
};

Filter MakeFilter(int from, int to) {
  const double scale = static_cast<double>(from) / to;
  const double stretch = std::max(scale, 1.0);
  const double inverse = 1 / stretch;
  Filter filter;
  std::vector<double> exact;
  for (int i = 0; i < to; ++i) {
    const double center = (i + 0.5) * scale;
    const int first = std::max<int>(std::floor(center - 2 * stretch + 0.5), 0);
    const int end = std::min<int>(std::floor(center + 2 * stretch + 0.5), from);
    filter.taps.push_back({first, end - first, exact.size()});
    double total = 0;
    for (int at = first; at < end; ++at) {
      total += exact.emplace_back(Cubic((at - center + 0.5) * inverse));
    }
    for (double& weight : std::span(exact).last(end - first)) weight /= total;
    if (exact.size() % 2 != 0) exact.push_back(0);
  }
  const auto fixed = [&](double weight) {
    return std::lround(weight * (1 << filter.fraction_bits));
  };
  const double largest = std::ranges::max(exact);
  while (fixed(largest) > std::numeric_limits<int16_t>::max()) --filter.fraction_bits;
  for (const double weight : exact) filter.weights.push_back(fixed(weight));
  return filter;
}

template <int kBytes>
[[gnu::always_inline]] inline void FilterBytes(const uint8_t* __restrict in, size_t stride,
                                               const int16_t* weights, int count, int bits,
                                               uint8_t* __restrict out) {
  int32_t sums[kBytes];
  std::fill_n(sums, kBytes, 1 << (bits - 1));
  for (int tap = 0; tap < count; ++tap, in += stride) {
    for (int i = 0; i < kBytes; ++i) sums[i] += in[i] * weights[tap];
  }
  for (int i = 0; i < kBytes; ++i) out[i] = std::min(std::max(sums[i] >> bits, 0), 255);
}

// Resamples across lines of `bytes` bytes each.
COHORT_WIDE_VECTORS void FilterLines(const Filter& filter, const uint8_t* in, size_t bytes,
                                     uint8_t* out) {
  const int bits = filter.fraction_bits;
  for (const Filter::Taps taps : filter.taps) {
    const uint8_t* const lines = in + taps.first * bytes;
    const int16_t* const weights = &filter.weights[taps.weights_at];
    size_t at = 0;
    for (; at + kBlock <= bytes; at += kBlock) {
      FilterBytes<kBlock>(lines + at, bytes, weights, taps.count, bits, out + at);
    }
    for (; at < bytes; ++at) FilterBytes<1>(lines + at, bytes, weights, taps.count, bits, out + at);
    out += bytes;
  }
}

RgbImage Blank(int width, int height) {
  return {width, height, std::vector<uint8_t>(size_t{3} * width * height)};
}

RgbImage ResizeHeight(const RgbImage& in, int height) {
  RgbImage out = Blank(in.width, height);
  FilterLines(MakeFilter(in.height, height), in.rgb.data(), size_t{3} * in.width, out.rgb.data());
  return out;
}

// Filters along a row. It may read two pixels past the taps, and write one byte past its pixel.
void FilterPixel(const uint8_t* in, const int16_t* weights, int count, int bits, uint8_t* out) {
#ifdef __x86_64__
  const __m128i zero = _mm_setzero_si128();
  __m128i sums = _mm_set1_epi32(1 << (bits - 1));
  for (int tap = 0; tap < count; tap += 2, in += 6) {
    // Two pixels' channels side by side, so that one instruction weighs and adds each pair.
    const __m128i pairs = _mm_unpacklo_epi8(_mm_loadu_si32(in), _mm_loadu_si32(in + 3));
    const __m128i factors = _mm_shuffle_epi32(_mm_loadu_si32(weights + tap), 0);
    sums = _mm_add_epi32(sums, _mm_madd_epi16(_mm_unpacklo_epi8(pairs, zero), factors));
  }
  _mm_storeu_si32(out, _mm_packus_epi16(_mm_packs_epi32(_mm_srai_epi32(sums, bits), zero), zero));
#else
  FilterBytes<3>(in, 3, weights, count, bits, out);
#endif
}

RgbImage ResizeWidth(const RgbImage& in, int width) {
  const Filter filter = MakeFilter(in.width, width);
  const int16_t* const weights = filter.weights.data();
  const int bits = filter.fraction_bits;
  const size_t in_stride = size_t{3} * in.width;
  const size_t out_stride = size_t{3} * width;
  RgbImage out = Blank(width, in.height);
  std::vector<uint8_t> before(in_stride + 6);
  std::vector<uint8_t> after(out_stride + 1);
  for (size_t y = 0; y < in.height; ++y) {
    std::memcpy(before.data(), &in.rgb[y * in_stride], in_stride);
    uint8_t* pixel = after.data();
    for (const Filter::Taps taps : filter.taps) {
      FilterPixel(&before[size_t{3} * taps.first], weights + taps.weights_at, taps.count, bits,
                  pixel);
      pixel += 3;
    }
    std::memcpy(&out.rgb[y * out_stride], after.data(), out_stride);
  }
  return out;
}

}  // namespace

RgbImage ResizeBicubic(RgbImage image, ImageSize size) {
  if (image.width != size.width) image = ResizeWidth(image, size.width);
  if (image.height != size.height) image = ResizeHeight(image, size.height);
  return image;
}

}  // namespace cohort
