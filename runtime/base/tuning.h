#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace cohort {

// Choices between ways that give the same results, for timing one against another on a card.
struct Tuning {
  enum class Attention { kAuto, kFlash, kOwn };
  enum class Prompts { kAuto, kNever, kAlways };

  // Takes a list such as "lora=separate,attention=flash,decode_steps=1".
  static absl::StatusOr<Tuning> Parse(absl::string_view text);

  bool fold_lora = true;
  bool widen_lora_backward = true;
  Attention attention = Attention::kAuto;
  Prompts keep_prompts = Prompts::kAuto;  // Whether a learner reads the sampler's products of them.
  bool group_experts = true;  // On Hopper, one product serves all experts in prefill and training.
  int quantized_rows = 64;    // The most that are multiplied without dequantising the matrix first.
  int decode_steps = 8;       // The most that a GPU runs before the host reads their tokens.
};

// Reads COHORT_TUNING. Call it before any thread starts.
absl::Status LoadTuning();
const Tuning& GetTuning();

}  // namespace cohort
