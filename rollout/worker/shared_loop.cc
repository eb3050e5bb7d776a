#include "rollout/worker/shared_loop.h"

namespace cohort {

std::shared_ptr<DecodeLoop> SharedLoop::Acquire(const JobDevice::Loaded& loaded,
                                                std::optional<ShardLine> line) {
  absl::MutexLock changing(&changing_);
  {
    absl::MutexLock lock(&mutex_);
    if (loop_ != nullptr && loop_->engine() == loaded.engine && !loop_->ended()) return loop_;
  }
  Forget();
  absl::MutexLock lock(&mutex_);
  return loop_ = std::make_shared<DecodeLoop>(device_, loaded, std::move(line));
}

void SharedLoop::Release(std::shared_ptr<DecodeLoop> loop) {
  absl::MutexLock changing(&changing_);
  loop.reset();
  mutex_.Lock();
  const bool unused = loop_.use_count() == 1;
  mutex_.Unlock();
  if (unused) Forget();
}

void SharedLoop::Forget() {
  std::shared_ptr<DecodeLoop> last;  // It ends outside the lock.
  absl::MutexLock lock(&mutex_);
  std::swap(last, loop_);
  if (last == nullptr) return;
  earlier_tokens_ += last->status().generated_tokens();
  earlier_preemptions_ += last->status().preemptions();
}

v1::WorkerStatus SharedLoop::status() const {
  absl::MutexLock lock(&mutex_);
  v1::WorkerStatus status;
  status.set_policy_version(-1);
  if (loop_ != nullptr) status = loop_->status();
  status.set_generated_tokens(status.generated_tokens() + earlier_tokens_);
  status.set_preemptions(status.preemptions() + earlier_preemptions_);
  return status;
}

}  // namespace cohort
