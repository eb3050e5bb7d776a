#include "runtime/base/tuning.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "runtime/base/host.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr int kMostDecodeSteps = 64;

Tuning process_tuning;

}  // namespace

absl::StatusOr<Tuning> Tuning::Parse(absl::string_view text) {
  Tuning tuning;
  for (const absl::string_view entry : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    absl::string_view rest = absl::StripAsciiWhitespace(entry);
    if (rest == "lora=separate") {
      tuning.fold_lora = false;
    } else if (rest == "lora=appended") {
      tuning.widen_lora_backward = false;
    } else if (rest == "experts=separate") {
      tuning.group_experts = false;
    } else if (rest == "quantized=never") {
      tuning.quantized_rows = 0;
    } else if (rest == "quantized=wide") {
      tuning.quantized_rows = 256;
    } else if (rest == "keep_prompts=never") {
      tuning.keep_prompts = Tuning::Prompts::kNever;
    } else if (rest == "keep_prompts=always") {
      tuning.keep_prompts = Tuning::Prompts::kAlways;
    } else if (rest == "attention=flash") {
      tuning.attention = Attention::kFlash;
    } else if (rest == "attention=own") {
      tuning.attention = Attention::kOwn;
    } else if (!absl::ConsumePrefix(&rest, "decode_steps=") ||
               !absl::SimpleAtoi(rest, &tuning.decode_steps) || tuning.decode_steps < 1 ||
               tuning.decode_steps > kMostDecodeSteps) {
      return InputError(
          "COHORT_TUNING has '", entry,
          "'. It takes lora=separate, lora=appended, attention=flash, "
          "attention=own, experts=separate, quantized=never, quantized=wide, keep_prompts=never, "
          "keep_prompts=always and decode_steps=1 to ",
          kMostDecodeSteps, ".");
    }
  }
  return tuning;
}

absl::Status LoadTuning() {
  ASSIGN_OR_RETURN(process_tuning, Tuning::Parse(EnvironmentVariable({"COHORT_TUNING"})));
  return absl::OkStatus();
}

const Tuning& GetTuning() { return process_tuning; }

}  // namespace cohort
