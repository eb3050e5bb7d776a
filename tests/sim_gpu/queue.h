#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <set>
#include <thread>

#include "tests/sim_gpu/counts.h"
#include "tests/sim_gpu/machine.h"

// A stream is a queue of closures, and a graph a list of them. Unless a function says that it
// waits, its caller holds the lock.
namespace sim_gpu {

using Clock = std::chrono::steady_clock;

struct Stream;

// A place in a stream. Without a stream, it has been reached.
struct Mark {
  Stream* stream = nullptr;
  uint64_t position = 0;
};

struct Work {
  const Kernel* kernel = nullptr;  // Null for what the simulation adds.
  std::function<bool()> attempt;   // Returns false while it must wait.
  // For a communicator, whose calls run in their order on any stream: where its last one is.
  Mark* last_exchange = nullptr;
  bool is_held = false;  // By an OpScope.
};

struct Graph {
  uint64_t id = 0;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread;
  std::vector<std::shared_ptr<Work>> work;
  Tally tally;
  std::vector<std::pair<std::string, std::function<Effort()>>> efforts;
};

struct Stream {
  Mark End() { return {this, queued}; }

  int device = 0;
  Graph* capture = nullptr;
  std::deque<std::shared_ptr<Work>> pending;
  uint64_t queued = 0, done = 0;
  int64_t slow_launches = 0;
  // The position of its last exchange, and since when peers have waited for one.
  uint64_t awaited = 0;
  Clock::time_point awaited_since;
};

Stream& NewStream();
Stream& StreamOf(cudaStream_t handle);
std::set<Graph*>& OpenCaptures();
// Fails if a capture forbids this thread calls such as cudaMalloc.
cudaError_t CheckNoCapture(const char* call);

// Where a launch on this stream counts: in its graph, while it is being captured.
Tally& TallyOf(Stream& stream);
// Counts a launch, and queues what it computes. That may be empty.
cudaError_t Launch(cudaStream_t stream, const Kernel& kernel, std::function<void()> compute);
// Queues work that is no launch, such as a copy.
void Enqueue(cudaStream_t stream, const Kernel& kernel, std::function<void()> compute);
// Queues a communicator's call. It runs soon even if this process never waits for it.
void EnqueueExchange(cudaStream_t stream, Mark& last_exchange, std::function<bool()> attempt);
// Fills memory with NaN in stream order. An idle stream spoils freed memory at once, even if late.
void EnqueuePoison(cudaStream_t stream, void* memory, size_t bytes, bool is_freed);
void Append(Stream& stream, const std::shared_ptr<Work>& work);
void AppendWait(Stream& stream, Mark mark);

// Runs a stream's work up to the mark, and returns whether it got there.
bool Advance(Mark mark);
// These two wait, without the lock.
void WaitFor(Mark mark);
void WaitForDevice();

// Spans the host code of one ATen op. The work that it queues is held back until it is known
// whether the op launched one of LibTorch's kernels, which have no source here. If so, a twin takes
// the place of all that work.
class OpScope {
 public:
  OpScope();
  ~OpScope();
  OpScope(const OpScope&) = delete;
  OpScope& operator=(const OpScope&) = delete;

  static void NoteKernelWithoutSource(const Kernel& kernel);
  // Calls `action` once this thread's outermost op has ended, which may be now.
  static void AfterOp(std::function<void()> action);
  // The host is about to wait inside an op.
  static void ReleaseWork();

  bool needs_twin() const { return needs_twin_; }
  void DropWork();

 private:
  OpScope* const outer_;
  const size_t first_;
  bool needs_twin_ = false;
};

}  // namespace sim_gpu
