#include "model/hub/progress.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "runtime/base/log.h"
#include "runtime/base/strings.h"

namespace cohort::hub {

Progress::Progress(std::string title, int64_t total_bytes, bool visible)
    : title_(std::move(title)),
      total_(total_bytes),
      visible_(visible && total_bytes > 0),
      terminal_(::isatty(STDERR_FILENO) != 0),
      start_(absl::Now()),
      shown_(start_) {
  if (visible_) LogInfo("downloading ", title_, " (", HumanBytes(total_), ")");
}

Progress::~Progress() {
  absl::MutexLock lock(&mutex_);
  if (!visible_ || !terminal_) return;
  Show(absl::Now());
  std::fputc('\n', stderr);
}

void Progress::Skip(int64_t bytes) {
  absl::MutexLock lock(&mutex_);
  skipped_ += bytes;
}

void Progress::Receive(int64_t bytes) {
  absl::MutexLock lock(&mutex_);
  received_ += bytes;
  const absl::Time now = absl::Now();
  if (visible_ && now - shown_ >= absl::Milliseconds(terminal_ ? 100 : 10'000)) Show(now);
}

void Progress::Show(absl::Time now) {
  constexpr int kWidth = 24;
  shown_ = now;
  const int64_t done = std::clamp<int64_t>(skipped_ + received_, 0, total_);
  const auto rate =
      static_cast<int64_t>(received_ / std::max(absl::ToDoubleSeconds(now - start_), 1e-3));
  const std::string figures = absl::StrFormat(
      "%3d%% of %s, %s/s, %s left", done * 100 / total_, HumanBytes(total_), HumanBytes(rate),
      absl::FormatDuration(absl::Seconds((total_ - done) / std::max<int64_t>(rate, 1))));
  if (terminal_) {
    absl::FPrintF(stderr, "\r[%-*s] %s\x1b[K", kWidth, std::string(done * kWidth / total_, '#'),
                  figures);
  } else {
    LogInfo(title_, ": ", figures);
  }
}

}  // namespace cohort::hub
