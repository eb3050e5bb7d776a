#include "kernels/cpu/instructions.h"

#include <ATen/Version.h>
#include <hwy/targets.h>

#include "kernels/cpu/onednn.h"

namespace cohort::kernels::cpu {
namespace {

Instructions FindInstructions() {
#ifdef __x86_64__
  const std::string widest = at::get_cpu_capability();
  if (widest != "AVX512") {
    hwy::DisableTargets(HWY_AVX3 | (widest == "AVX2" ? 0 : HWY_AVX2));
  } else if (__builtin_cpu_supports("avx512bf16") && OneDnnMultipliesPairs()) {
    return {.bfloat16 = true, .amx = OneDnnHasAmx()};
  }
#endif
  return {};
}

}  // namespace

const Instructions& GetInstructions() {
  static const Instructions instructions = FindInstructions();
  return instructions;
}

}  // namespace cohort::kernels::cpu
