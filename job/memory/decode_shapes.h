#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernels/scratch.h"

// The shapes for which decode steps are captured as CUDA graphs.
namespace cohort {

// With this many, the engine starts afresh.
inline constexpr int kMostDecodeGraphs = 96;

constexpr int PagesFor(int64_t tokens) {
  return static_cast<int>((tokens + kernels::kPageTokens - 1) / kernels::kPageTokens);
}

// Few enough sizes to capture, and at most an eighth of padding where rows are many.
constexpr int PaddedRows(int rows) {
  if (rows <= 32) return std::max<int>(8, std::bit_ceil<unsigned>(rows));
  const int step = std::max<int>(32, std::bit_floor<unsigned>(rows) / 8);
  return (rows + step - 1) / step * step;
}

// The width of the prompts' page table.
constexpr int PaddedPages(int pages) { return std::max<int>(8, std::bit_ceil<unsigned>(pages)); }

}  // namespace cohort
