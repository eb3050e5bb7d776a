#include "data/overlap.h"

#include "runtime/base/strings.h"

namespace cohort {

void Overlap::AddHeldOut(const v1::Prompt& prompt) {
  const absl::MutexLock lock(&mutex_);
  ++unmatched_[prompt.key()];
  ++held_out_;
}

void Overlap::AddTraining(const v1::Prompt& prompt) {
  const absl::MutexLock lock(&mutex_);
  if (const auto match = unmatched_.extract(prompt.key())) count_ += match.mapped();
}

int64_t Overlap::count() const {
  const absl::MutexLock lock(&mutex_);
  return count_;
}

std::string Overlap::Warning() const {
  const absl::MutexLock lock(&mutex_);
  if (count_ == 0) return "";
  return absl::StrCat(WithCommas(count_), " of ", Counted(held_out_, "held-out row"),
                      count_ == 1 ? " is also a training row" : " are also training rows",
                      ", so the held-out reward overstates how the model does on new prompts.");
}

}  // namespace cohort
