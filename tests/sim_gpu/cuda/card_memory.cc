#include "tests/sim_gpu/cuda/card_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>

#include "tests/sim_gpu/machine.h"

namespace sim_gpu {
namespace {

constexpr int kMostCards = 8;
constexpr int kMostProcesses = 256;
constexpr int64_t kContextBytes = int64_t{1} << 29;

struct SharedMemory {
  std::atomic<int64_t> peak[kMostCards];
  struct Process {
    std::atomic<pid_t> id;
    std::atomic<int64_t> used[kMostCards];
  } processes[kMostProcesses];
};

SharedMemory& Shared() {
  static SharedMemory* const shared = [] {
    const int file = ::open(SharedPath("memory").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || ::ftruncate(file, sizeof(SharedMemory)) != 0) std::abort();
    return static_cast<SharedMemory*>(
        ::mmap(nullptr, sizeof(SharedMemory), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  }();
  return *shared;
}

SharedMemory::Process& OwnEntry() {
  static SharedMemory::Process* const own = [] {
    for (SharedMemory::Process& process : Shared().processes) {
      if (pid_t none = 0; process.id.compare_exchange_strong(none, ::getpid())) return &process;
    }
    std::abort();
  }();
  return *own;
}

// By all living processes. This one then has a context on the card.
int64_t UsedBytes(int card) {
  if (OwnEntry().used[card] == 0) OwnEntry().used[card] = kContextBytes;
  int64_t used = 0;
  for (const SharedMemory::Process& process : Shared().processes) {
    if (process.id != 0 && ::kill(process.id, 0) == 0) used += process.used[card];
  }
  return used;
}

}  // namespace

int64_t FreeBytes(int device) {
  const Card& card = VisibleCards()[device];
  return card.bytes - UsedBytes(card.number);
}

bool TakeBytes(int device, int64_t bytes) {
  if (bytes > FreeBytes(device)) return false;
  const int card = VisibleCards()[device].number;
  OwnEntry().used[card] += bytes;
  Shared().peak[card] = std::max<int64_t>(Shared().peak[card], UsedBytes(card));
  return true;
}

void ReturnBytes(int device, int64_t bytes) {
  OwnEntry().used[VisibleCards()[device].number] -= bytes;
}

}  // namespace sim_gpu
