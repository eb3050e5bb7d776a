#include "kernels/cpu/onednn.h"

#include <ATen/native/CPUBlas.h>

#include <vector>

namespace cohort::kernels::cpu {

void MultiplyWithOneDnn(const Tile& tile) {
  const auto multiply = [&]<typename T>(const T* left) {
    constexpr int kPerWord = sizeof(Word) / sizeof(T);
    at::native::cpublas::brgemm(tile.rows, tile.columns, tile.words * kPerWord, tile.left.stride,
                                tile.panel_stride, tile.sums_stride, tile.adds, left,
                                reinterpret_cast<const T*>(tile.panel), tile.sums,
                                /*is_vnni=*/kPerWord == 2);
  };
  tile.left.first.is_bfloat16 ? multiply(static_cast<const at::BFloat16*>(tile.left.first.data))
                              : multiply(static_cast<const float*>(tile.left.first.data));
}

void ReleaseOneDnn() { at::native::cpublas::brgemm_release(); }

bool OneDnnMultipliesPairs() {
  // LibTorch does not tell which instructions oneDNN may use, so only a trial does.
  constexpr int kRows = 16, kWords = 16;
  std::vector<at::BFloat16> left(kRows * 2 * kWords, 0), panel(2 * kWords * kPanelWidth, 0);
  std::vector<float> sums(kRows * kPanelWidth);
  left[1] = panel[1] = 1;
  try {
    MultiplyWithOneDnn({.left = {{left.data(), /*is_bfloat16=*/true}, 2 * kWords},
                        .panel = reinterpret_cast<const Word*>(panel.data()),
                        .rows = kRows,
                        .columns = kPanelWidth,
                        .words = kWords,
                        .sums = sums.data(),
                        .sums_stride = kPanelWidth});
  } catch (const std::exception&) {
    return false;
  }
  ReleaseOneDnn();
  return sums[0] == 1;
}

bool OneDnnHasAmx() { return at::native::cpublas::could_pack(at::kBFloat16); }

}  // namespace cohort::kernels::cpu
