#pragma once

#include <c10/core/Device.h>

#include <string>
#include <vector>

#include "kernels/choices.h"

namespace cohort::kernels {

class Ops;

// The sizes and the options that select a model's kernels. The defaults are small and odd.
struct KernelShapes {
  bool bfloat16 = true;
  int hidden = 1096;
  int inner = 1096;
  int vocabulary = 5000;
  int heads = 2;
  int kv_heads = 1;
  int head_dim = 128;
  int group_size = 3;
  int tower_head_dim = 0;  // 0 without a vision tower.
  bool tower_rotates = true;
  bool tower_learns = true;
  // Of a DeltaNet head's keys and values. 0 without one.
  int delta_key_dim = 0;
  int delta_value_dim = 0;
  int expert_inner = 0;  // 0 without experts.
  bool gelu = false;
  bool qk_norm = true;
  float norm_offset = 0;
  float attention_softcap = 0;
  float logit_softcap = 0;
  bool windowed = false;
  bool dropout = true;
  bool quantized = true;
  bool several_adapters = true;
  bool fp8_cache = true;
  int rank = 16;  // Of LoRA.
  bool learns = true;
  bool generates = true;
};

struct KernelCheck {
  std::string name;
  Provider provider = Provider::kOwn;
  double difference = 0;  // The largest, relative to the twin's largest value. It may be NaN.
  double tolerance = 0;
  std::string error;  // Why the kernel did not run, or empty.

  bool passed() const { return error.empty() && difference <= tolerance; }
};

// Runs each of a provider's kernels that these shapes use on a few tokens, and compares it with its
// twin on the CPU. Those of LibTorch and cuBLAS that have no other count as Cohort's own. It does
// not throw. `ops` takes the place of the device's kernels.
std::vector<KernelCheck> CheckKernels(c10::Device device, const KernelShapes& shapes,
                                      Provider provider = Provider::kOwn, const Ops* ops = nullptr);

// The same for all providers, and for shapes that together reach every kernel.
std::vector<KernelCheck> CheckKernels(c10::Device device, const Ops* ops = nullptr);

}  // namespace cohort::kernels
