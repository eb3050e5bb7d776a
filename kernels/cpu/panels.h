#pragma once

#include "kernels/cpu/values.h"

// A product reads its right side in *panels* of [words, kPanelWidth]. A *word* is one float32, or
// the two bfloat16 values that follow each other in a sum, with a zero after an odd number. Columns
// that a panel does not use hold leftovers.
namespace cohort::kernels::cpu {

using Word = uint32_t;

inline constexpr int kPanelWidth = 64;
inline constexpr int kColumnStep = 16;  // Loops may run on to a multiple of this.
inline constexpr int kLineBytes = 64;

inline int64_t WordsOf(int64_t values, bool is_bfloat16) {
  return is_bfloat16 ? (values + 1) / 2 : values;
}

// Any address will do.
inline void FetchLine(const void* address) { __builtin_prefetch(address); }

inline void FetchRows(Rows rows, int count, int width) {
  for (int row = 0; row < count; ++row) {
    for (int offset = 0; offset < width * rows.first.value_bytes(); offset += kLineBytes)
      FetchLine(rows[row].bytes() + offset);
  }
}

// Row i of `from` becomes column i of `to`, whose rows are `to_stride` words apart.
void TransposeWords(const void* from, int64_t stride_bytes, int rows, int64_t row_bytes, Word* to,
                    int to_stride = kPanelWidth);

// from: [columns, depth].
inline void PanelFromColumns(Rows from, int columns, int depth, Word* panel,
                             int stride = kPanelWidth) {
  TransposeWords(from.first.data, from.stride_bytes(), columns,
                 int64_t{depth} * from.first.value_bytes(), panel, stride);
}

// from: [depth, columns].
void PanelFromRows(Rows from, int depth, int columns, Word* panel, int stride = kPanelWidth);

// Part of a QuantizedMatrix, in the order of a panel. What lies behind the codes is wanted next.
struct PanelCodes {
  enum Format { kNibbles, kE4m3, kBytes };

  Format format;
  const float* table;
  const Word* codes;    // [words of codes, kPanelWidth]
  const float* scales;  // [groups, kPanelWidth]
  int group;            // In values, as are the next two. No word of codes spans two groups.
  int first;            // The place of the first code in its group.
  int depth;
};
void PanelFromCodes(const PanelCodes& from, bool is_bfloat16, Word* panel);

}  // namespace cohort::kernels::cpu
