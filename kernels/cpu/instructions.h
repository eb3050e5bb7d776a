#pragma once

// What this processor offers. ATEN_CPU_CAPABILITY and ONEDNN_MAX_CPU_ISA lower it, as for LibTorch.
namespace cohort::kernels::cpu {

struct Instructions {
  bool avx2 = false;
  bool bfloat16 = false;  // AVX-512's products of bfloat16 pairs.
  bool amx = false;
};

// The first call also limits Highway's targets.
const Instructions& GetInstructions();

}  // namespace cohort::kernels::cpu
