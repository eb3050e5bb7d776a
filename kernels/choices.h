#pragma once

#include <string>
#include <vector>

#include "kernels/scratch.h"

// Which kernel does each op that a GPU has several for. Results differ only by rounding.
namespace cohort::kernels {

// Those that are not Cohort's have another to give way to.
enum class Provider { kOwn, kCudnn, kFlash, kTowerFlash, kGroupedProduct };

inline constexpr Provider kLibraries[] = {Provider::kCudnn, Provider::kFlash, Provider::kTowerFlash,
                                          Provider::kGroupedProduct};

// As logs and checkpoints have it.
std::string NameOf(Provider provider);

struct Choices {
  // For trying one provider: packed attention throws where that does not take the batch.
  static Choices Only(Provider provider);

  void LeaveOut(Provider library);
  const std::vector<Provider>& attention(bool in_training) const {
    return in_training ? training : prefill;
  }

  // A batch's packed attention takes the first that suits it. Cohort's kernel suits all.
  std::vector<Provider> training = {Provider::kCudnn, Provider::kFlash, Provider::kOwn};
  std::vector<Provider> prefill = {Provider::kFlash, Provider::kOwn};
  bool tower_flash = true;      // Otherwise LibTorch's memory-efficient attention.
  bool grouped_product = true;  // Of experts, on Hopper. Otherwise Cohort's kernel.
  int quantized_rows = kUsualQuantizedRows;
};

// For the whole process. No op may run while they are set.
void SetChoices(Choices choices);
const Choices& GetChoices();

}  // namespace cohort::kernels
