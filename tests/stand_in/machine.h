#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

// A stand-in for CUDA and its libraries that computes nothing. docs/kernels.md says what it shows.

// Defines a call that succeeds and has nothing to do, whatever its arguments.
#define STAND_IN_IGNORES(name)                    \
  extern "C" int Ignored_##name() __asm__(#name); \
  int Ignored_##name() { return 0; }

// Every call holds this lock, so the rest of the stand-in is single-threaded.
#define STAND_IN_LOCK const std::lock_guard lock(::stand_in::TheMachine().mutex)

namespace stand_in {

struct Card {
  int number = 0;      // On the machine, whatever CUDA_VISIBLE_DEVICES says.
  int capability = 0;  // As in 86.
  int64_t bytes = 0;
};

// What was asked of a stream, or is recorded in a graph.
struct Work {
  void Add(const Work& other);
  int64_t Launches() const;

  std::map<const void*, int64_t> kernels;
  int64_t products = 0;
  double product_flops = 0;
  int64_t cudnn_calls = 0;
  int64_t nccl_calls = 0;
};

struct Graph {
  uint64_t id = 0;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread;
  Work work;
};

struct Stream {
  int device = 0;
  Graph* capture = nullptr;
};

struct Block {
  size_t bytes = 0;
  int device = 0;
};

// Blocks by their first address.
class AddressMap {
 public:
  void Add(const void* first, Block block) { blocks_[first] = block; }
  void Remove(const void* first) { blocks_.erase(first); }
  // Null unless a block holds the address.
  const Block* Find(const void* address) const;

 private:
  std::map<const void*, Block> blocks_;
};

struct Machine {
  std::recursive_mutex mutex;
  std::map<const void*, const char*> kernel_names;
  AddressMap device_memory, pinned_memory;
  std::map<int, Stream> default_streams;
  std::set<Graph*> captures;
  Work done;
  int64_t launches_in_graphs = 0, graph_launches = 0, graphs = 0, host_waits = 0;
  int64_t pinned_bytes = 0;  // All that were ever taken.
  // Once set, every call fails with it, as after a real fault inside a kernel.
  cudaError_t sticky_error = cudaSuccess;
};

Machine& TheMachine();
const std::vector<Card>& VisibleCards();
int& CurrentDevice();
cudaError_t& LastError();

// Records a misuse of CUDA, which fails the test, and returns `error`.
cudaError_t Misuse(cudaError_t error, const std::string& what);

std::string KernelName(const void* kernel);
Stream& StreamOf(cudaStream_t stream);
// Where work for this stream is counted: in its graph, while it is being captured.
Work& WorkOf(cudaStream_t stream);
// Fails if a graph capture forbids this thread calls such as cudaMalloc.
cudaError_t CheckNoCapture(const char* call);
// Whether NCCL's work on this stream is still running. Each query brings it nearer to its end.
bool NcclIsBusy(cudaStream_t stream);

// The cards' memory is shared by all processes that report to one folder.
int64_t FreeBytes(int device);
bool TakeBytes(int device, int64_t bytes);
void ReturnBytes(int device, int64_t bytes);
// Address space that cannot be touched, so that host code which does crashes as on a real card.
void* ReserveAddresses(size_t bytes);

}  // namespace stand_in
