#pragma once

#include "absl/strings/string_view.h"

namespace cohort {

// One value of a job's loss_type. The formulas are in docs/algorithm.md.
struct LossType {
  // What keeps an update near the policy that sampled.
  enum Bound { kClippedRatio, kSoftGate, kCappedWeight };
  // What the sum over a step's tokens is divided by.
  enum Divisor { kStepTokens, kCompletionLength, kMaxCompletionLength };

  absl::string_view name;
  Bound bound;
  Divisor divisor;
};

inline constexpr LossType kLossTypes[] = {
    {"dapo", LossType::kClippedRatio, LossType::kStepTokens},
    {"grpo", LossType::kClippedRatio, LossType::kCompletionLength},
    {"dr_grpo", LossType::kClippedRatio, LossType::kMaxCompletionLength},
    {"cispo", LossType::kCappedWeight, LossType::kStepTokens},
    {"sapo", LossType::kSoftGate, LossType::kCompletionLength},
};

// Null for a name that is none, which a job that was checked does not have.
inline const LossType* FindLossType(absl::string_view name) {
  for (const LossType& type : kLossTypes) {
    if (type.name == name) return &type;
  }
  return nullptr;
}

}  // namespace cohort
