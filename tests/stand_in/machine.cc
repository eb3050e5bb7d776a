// The cards, their memory and the report.
//
// STAND_IN_CARDS lists each card's compute capability and GiB, as in "61:2,86:23.6".
// STAND_IN_FOLDER gets "misuses", "memory" and a JSON file for each process that exits.

#include "tests/stand_in/machine.h"

#include <cxxabi.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <sstream>

namespace stand_in {
namespace {

constexpr int kMostCards = 8;
constexpr int kMostProcesses = 32;
constexpr int64_t kContextBytes = int64_t{1} << 29;

// The file "memory", which every process maps.
struct SharedMemory {
  std::atomic<int64_t> peak[kMostCards];
  struct Process {
    std::atomic<pid_t> id;
    std::atomic<int64_t> used[kMostCards];
  } processes[kMostProcesses];
};

std::string Setting(const char* name) {
  const char* const text = std::getenv(name);
  return text == nullptr ? "" : text;
}

std::string PathOf(const std::string& name) { return Setting("STAND_IN_FOLDER") + "/" + name; }

SharedMemory& Shared() {
  static SharedMemory* const shared = [] {
    const int file = ::open(PathOf("memory").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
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

std::vector<Card> ReadCards() {
  std::vector<Card> cards;
  std::istringstream list(Setting("STAND_IN_CARDS"));
  for (std::string entry; std::getline(list, entry, ',');) {
    const double gib = std::stod(entry.substr(entry.find(':') + 1));
    cards.push_back(
        {static_cast<int>(cards.size()), std::stoi(entry), static_cast<int64_t>(gib * (1 << 30))});
  }
  if (std::getenv("CUDA_VISIBLE_DEVICES") == nullptr) return cards;
  std::vector<Card> visible;
  std::istringstream numbers(Setting("CUDA_VISIBLE_DEVICES"));
  for (size_t number = 0; numbers >> number && number < cards.size(); numbers.ignore()) {
    visible.push_back(cards[number]);
  }
  return visible;
}

const pid_t first_process = ::getpid();  // A forked child has nothing of its own to report.

__attribute__((destructor)) void Report() {
  if (::getpid() != first_process) return;
  STAND_IN_LOCK;
  const Machine& machine = TheMachine();
  if (machine.done.Launches() == 0) return;
  std::ofstream file(PathOf(std::to_string(::getpid()) + ".json"));
  file << "{\"launches\": " << machine.done.Launches()
       << ", \"launches_in_graphs\": " << machine.launches_in_graphs
       << ", \"graph_launches\": " << machine.graph_launches << ", \"graphs\": " << machine.graphs
       << ", \"host_waits\": " << machine.host_waits << ", \"products\": " << machine.done.products
       << ", \"product_flops\": " << std::fixed << machine.done.product_flops
       << ", \"cudnn_calls\": " << machine.done.cudnn_calls
       << ", \"pinned_bytes\": " << machine.pinned_bytes
       << ", \"nccl_calls\": " << machine.done.nccl_calls << ", \"kernels\": [";
  const char* separator = "";
  for (const auto& [kernel, calls] : machine.done.kernels) {
    file << separator << "[\"" << KernelName(kernel) << "\", " << calls << "]";
    separator = ", ";
  }
  file << "]}\n";
}

}  // namespace

void Work::Add(const Work& other) {
  for (const auto& [kernel, calls] : other.kernels) kernels[kernel] += calls;
  products += other.products;
  product_flops += other.product_flops;
  cudnn_calls += other.cudnn_calls;
  nccl_calls += other.nccl_calls;
}

int64_t Work::Launches() const {
  int64_t launches = products + cudnn_calls;
  for (const auto& [kernel, calls] : kernels) launches += calls;
  return launches;
}

const Block* AddressMap::Find(const void* address) const {
  auto block = blocks_.upper_bound(address);
  if (block == blocks_.begin()) return nullptr;
  --block;
  const char* const end = static_cast<const char*>(block->first) + block->second.bytes;
  return address < end ? &block->second : nullptr;
}

Machine& TheMachine() {
  static auto* const machine = new Machine;
  return *machine;
}

const std::vector<Card>& VisibleCards() {
  static const auto* const cards = new std::vector(ReadCards());
  return *cards;
}

int& CurrentDevice() {
  thread_local int device = 0;
  return device;
}

cudaError_t& LastError() {
  thread_local cudaError_t error = cudaSuccess;
  return error;
}

cudaError_t Misuse(cudaError_t error, const std::string& what) {
  std::ofstream(PathOf("misuses"), std::ios::app) << what + "\n";
  return LastError() = error;
}

std::string KernelName(const void* kernel) {
  const char* const mangled = TheMachine().kernel_names[kernel];
  if (mangled == nullptr) return "an unregistered kernel";
  const std::unique_ptr<char, void (*)(void*)> plain(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), std::free);
  return plain == nullptr ? mangled : plain.get();
}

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

void* ReserveAddresses(size_t bytes) {
  void* const first =
      ::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (first == MAP_FAILED) std::abort();
  TheMachine().device_memory.Add(first, {bytes, CurrentDevice()});
  return first;
}

}  // namespace stand_in

// Cohort leaves without running destructors.
extern "C" void _Exit(int code) noexcept {
  stand_in::Report();
  while (true) ::syscall(SYS_exit_group, code);
}
