#include "kernels/choices.h"

namespace cohort::kernels {
namespace {

Choices& ProcessChoices() {
  static auto* const choices = new Choices;
  return *choices;
}

}  // namespace

std::string NameOf(Provider provider) {
  constexpr const char* kNames[] = {"Cohort's kernel", "cuDNN", "flash attention",
                                    "the tower's flash attention", "the grouped product"};
  return kNames[static_cast<int>(provider)];
}

Choices Choices::Only(Provider provider) {
  return {.training = {provider},
          .prefill = {provider},
          .tower_flash = provider == Provider::kTowerFlash,
          .grouped_product = provider == Provider::kGroupedProduct};
}

void Choices::LeaveOut(Provider library) {
  std::erase(training, library);
  std::erase(prefill, library);
  tower_flash &= library != Provider::kTowerFlash;
  grouped_product &= library != Provider::kGroupedProduct;
}

void SetChoices(Choices choices) { ProcessChoices() = std::move(choices); }
const Choices& GetChoices() { return ProcessChoices(); }

}  // namespace cohort::kernels
