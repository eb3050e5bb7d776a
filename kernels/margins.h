#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/pointers.h"

namespace cohort::kernels {

// Spare columns beside each row of an op's result. LoRA's low-rank product is written there, so
// that one matrix product reads both. The result itself is a view without them.
struct Margins {
  int before = 0;
  int after = 0;

  int total() const { return before + after; }
};

// A new [rows, width] matrix with the type and the device of `like`.
inline at::Tensor EmptyRows(const at::Tensor& like, int64_t rows, int64_t width, Margins margins) {
  at::Tensor whole = Empty(like, {rows, width + margins.total()});
  return margins.total() == 0 ? whole : whole.narrow(1, margins.before, width);
}

// A view with other sizes for each row. ATen's own would lose the margins of a single row.
inline at::Tensor ViewRows(const at::Tensor& x, at::IntArrayRef sizes) {
  at::Tensor view = x.view(sizes);
  if (view.stride(0) == x.stride(0)) return view;
  at::DimVector strides(view.strides());
  strides[0] = x.stride(0);
  return view.as_strided(view.sizes(), strides);
}

// EmptyRows with the sizes of like: [rows, heads, head_dim].
inline at::Tensor EmptyHeads(const at::Tensor& like, Margins margins) {
  return ViewRows(EmptyRows(like, like.size(0), like.size(1) * like.size(2), margins),
                  like.sizes());
}

// `x` itself if no margins are wanted, or else a copy that has them. A row is all of x[i].
inline at::Tensor CopyWithMargins(const at::Tensor& x, Margins margins) {
  if (margins.total() == 0) return x;
  const at::Tensor rows = x.flatten(1);
  return ViewRows(EmptyRows(x, rows.size(0), rows.size(1), margins).copy_(rows), x.sizes());
}

// The first columns of the margin of x that LoRA uses: the one before it, if it has one.
inline at::Tensor InMargins(const at::Tensor& x, Margins margins, int64_t columns) {
  return x.as_strided({x.size(0), columns}, x.strides(),
                      x.storage_offset() + (margins.before > 0 ? -margins.before : x.size(1)));
}

// The matrix together with its margins, or undefined if it was not made with them.
inline at::Tensor IncludingMargins(const at::Tensor& x, Margins margins) {
  const int64_t width = x.size(1) + margins.total();
  if (margins.total() == 0 || x.stride(0) != width || x.storage_offset() != margins.before) {
    return {};
  }
  return x.as_strided({x.size(0), width}, {width, 1}, 0);
}

}  // namespace cohort::kernels
