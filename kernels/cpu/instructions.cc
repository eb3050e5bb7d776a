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
    return {.avx2 = widest == "AVX2"};
  }
  const bool bfloat16 = __builtin_cpu_supports("avx512bf16") && OneDnnMultipliesPairs();
  return {.avx2 = true, .bfloat16 = bfloat16, .amx = bfloat16 && OneDnnHasAmx()};
#else
  return {};
#endif
}

}  // namespace

const Instructions& GetInstructions() {
  static const Instructions instructions = FindInstructions();
  return instructions;
}

}  // namespace cohort::kernels::cpu
