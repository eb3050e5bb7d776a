#include "runtime/base/cpu_board.h"

#include <sys/shm.h>

#include <algorithm>
#include <new>

namespace cohort {
namespace {

// A process that dies within an op holds its share no longer than this.
constexpr absl::Duration kLongestOp = absl::Seconds(10);

std::atomic<CpuBoard*> joined_board = nullptr;

void* Attach(int number) {
  void* const memory = ::shmat(number, nullptr, 0);
  return reinterpret_cast<intptr_t>(memory) == -1 ? nullptr : memory;
}

}  // namespace

int CpuBoard::Begin(int place, absl::Time now) {
  busy_until_[place] = absl::ToUnixNanos(now + kLongestOp);
  const int64_t nanos = absl::ToUnixNanos(now);
  int before = 0, busy = 0;
  for (int other = 0; other < std::min(places_.load(), kPlaces); ++other) {
    if (other != place && busy_until_[other] <= nanos) continue;
    before += other < place;
    ++busy;
  }
  return std::max(cpus_ / busy + (before < cpus_ % busy), 1);
}

void CpuBoard::End(int place, absl::Time now) {
  busy_until_[place] = absl::ToUnixNanos(now + kPause);
}

std::optional<int> CpuBoard::Create(int cpus) {
  const int number = ::shmget(IPC_PRIVATE, sizeof(CpuBoard), 0600);
  if (number < 0) return std::nullopt;
  void* const memory = Attach(number);
  ::shmctl(number, IPC_RMID, nullptr);  // Linux lets others attach until the last has gone.
  if (memory == nullptr) return std::nullopt;
  new (memory) CpuBoard(cpus);
  return number;
}

absl::Status CpuBoard::Join(int number) {
  void* const memory = Attach(number);
  if (memory == nullptr) return absl::ErrnoToStatus(errno, "cannot share the leader's memory");
  joined_board = static_cast<CpuBoard*>(memory);
  return absl::OkStatus();
}

CpuBoard* CpuBoard::Joined() { return joined_board; }

}  // namespace cohort
