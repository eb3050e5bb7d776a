#pragma once

#include "model/config/lora_config.h"

namespace cohort {

// What a GPU does in a model's layers besides their large products and attention, counted from the
// decoder's code. tests/gpu_host/test_effort.py holds it against what that code launches.
struct SmallOps {
  // The values that they move for each token. LoRA's products are among them.
  double decode = 0, forward = 0, backward = 0;
  // Those that the large products read and write for each token, in either direction.
  double products = 0;
  // Of all kernels, in a decode step, and in a micro-batch's forward and backward pass.
  double decode_launches = 0, forward_launches = 0, backward_launches = 0;
};

SmallOps CountSmallOps(const ModelConfig& model, const LoraConfig& lora);

}  // namespace cohort
