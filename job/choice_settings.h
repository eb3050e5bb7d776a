#pragma once

#include <algorithm>
#include <string>

#include "absl/strings/string_view.h"
#include "cohort/v1/job.pb.h"
#include "runtime/base/status.h"

// The settings that are one of a few words. A job stores the word, and code reads the enum.
namespace cohort {

enum class Dtype { kAuto, kBFloat16, kFloat32 };
enum class RewardScale { kGroup, kBatch, kNone };
enum class RatioBaseline { kSampler, kLearner };
enum class RatioLevel { kToken, kSequence };
enum class RateSchedule { kConstant, kLinear, kCosine };

// Each is in its enum's order.
inline constexpr absl::string_view kDtypes[] = {"auto", "bfloat16", "float32"};
inline constexpr absl::string_view kRewardScales[] = {"group", "batch", "none"};
inline constexpr absl::string_view kRatioBaselines[] = {"sampler", "learner"};
inline constexpr absl::string_view kRatioLevels[] = {"token", "sequence"};
inline constexpr absl::string_view kRateSchedules[] = {"constant", "linear", "cosine"};

// The last two are vLLM's names for one type.
inline constexpr absl::string_view kCacheDtypes[] = {"auto", "fp8", "fp8_e4m3"};

// The first is the default. A job that was checked has no other words.
template <typename Enum, size_t N>
Enum Chosen(const absl::string_view (&words)[N], absl::string_view word) {
  const size_t index = word.empty() ? 0 : std::ranges::find(words, word) - words;
  COHORT_CHECK(index < N);
  return static_cast<Enum>(index);
}

// Never kAuto. `has_bfloat16` says whether the device has instructions for it, as every GPU does.
inline Dtype DtypeOf(const v1::JobSpec& job, bool has_bfloat16) {
  const auto dtype = Chosen<Dtype>(kDtypes, job.dtype());
  if (dtype != Dtype::kAuto) return dtype;
  return has_bfloat16 ? Dtype::kBFloat16 : Dtype::kFloat32;
}

inline int BytesOf(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

inline bool HasFp8Cache(const v1::JobSpec& job) {
  return Chosen<int>(kCacheDtypes, job.kv_cache_dtype()) > 0;
}

inline void ResolveDtype(v1::JobSpec& job, bool has_bfloat16) {
  job.set_dtype(std::string(kDtypes[static_cast<int>(DtypeOf(job, has_bfloat16))]));
}

inline RewardScale RewardScaleOf(const v1::JobSpec& job) {
  return Chosen<RewardScale>(kRewardScales, job.scale_rewards());
}

inline RateSchedule RateScheduleOf(const v1::JobSpec& job) {
  return Chosen<RateSchedule>(kRateSchedules, job.lr_scheduler_type());
}

}  // namespace cohort
