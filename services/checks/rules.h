#pragma once

#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "cohort/v1/machine.pb.h"
#include "runtime/machine/gpus.h"

// The doctor's judgements. They are pure functions of the readings.
namespace cohort {

// From least to most pressing. A check of several GPUs gets the last verdict that any of them gets.
enum class Verdict { kOk, kSkipped, kWarn, kFail };

// "ok", "skipped", "warn" or "fail".
absl::string_view VerdictName(Verdict verdict);

struct Finding {
  Verdict verdict = Verdict::kSkipped;
  std::string detail;
  std::string remedy;  // Given with every warning and failure.
};

struct Check : Finding {
  std::string name;
};

// Always the same checks, in the same order.
std::vector<Check> Judge(const v1::MachineReadings& machine);

Finding JudgeLink(const v1::GpuReading& gpu);
Finding JudgeThrottling(const v1::GpuReading& gpu);

// The bytes that a rank's link carries in a second, which is comparable across numbers of ranks.
double BusBandwidth(const v1::CollectiveReading& reading);

}  // namespace cohort
