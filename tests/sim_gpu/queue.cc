#include "tests/sim_gpu/queue.h"

#include <csignal>
#include <cstring>
#include <map>
#include <utility>

#include "tests/sim_gpu/libraries/cupti.h"

namespace sim_gpu {
namespace {

using namespace std::chrono_literals;

// How long a late stream keeps its peers waiting.
constexpr auto kPeerDelay = 20ms;

thread_local OpScope* innermost_scope = nullptr;
thread_local std::vector<std::shared_ptr<Work>> held_work;
thread_local std::vector<std::function<void()>> after_op;
thread_local const Kernel* running_kernel = nullptr;

std::vector<Stream*>& AllStreams() { return Lasting<std::vector<Stream*>>(); }

bool Attempt(const Work& work) {
  if (!work.attempt || StickyError() != cudaSuccess) return true;
  if (work.kernel != nullptr && work.kernel->is_wrong) return true;
  const Kernel* const outer = std::exchange(running_kernel, work.kernel);
  const Trace trace(work.kernel);
  bool is_done = true;
  try {
    is_done = work.attempt();
  } catch (const std::exception& error) {
    Fault(work.kernel->name + ": " + error.what());
  }
  running_kernel = outer;
  if (is_done) trace.End();
  return is_done;
}

void AdvanceUnawaited() {
  for (Stream* stream : AllStreams()) {
    if (!IsLate()) {
      Advance(stream->End());
    } else if (Clock::now() > stream->awaited_since + kPeerDelay) {
      Advance({stream, stream->awaited});
    }
  }
}

void OnCrash(int number) {
  if (running_kernel != nullptr) Fault(running_kernel->name + ": " + strsignal(number));
  std::signal(number, SIG_DFL);
}

void StartServingPeers() {
  // The program's own threads take its signals.
  sigset_t all, before;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);
  sigdelset(&all, SIGILL);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread([] {
    for (;; std::this_thread::sleep_for(5ms)) {
      const auto lock = Lock();
      AdvanceUnawaited();
    }
  }).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace

Stream& NewStream() {
  if (AllStreams().empty()) {
    std::signal(SIGSEGV, OnCrash);
    std::signal(SIGILL, OnCrash);  // How the kernels' checks of alignment and bounds trap.
  }
  return *AllStreams().emplace_back(new Stream{CurrentDevice()});
}

Stream& StreamOf(cudaStream_t handle) {
  if (reinterpret_cast<uintptr_t>(handle) > 2) return *reinterpret_cast<Stream*>(handle);
  Stream*& stream = Lasting<std::map<int, Stream*>>()[CurrentDevice()];
  if (stream == nullptr) stream = &NewStream();
  return *stream;
}

Tally& TallyOf(Stream& stream) {
  if (stream.capture == nullptr) return TheCounts().launched;
  if (stream.capture->thread != std::this_thread::get_id())
    Misuse(cudaErrorStreamCaptureUnsupported, "another thread's work during a graph capture");
  return stream.capture->tally;
}

cudaError_t Launch(cudaStream_t handle, const Kernel& kernel, std::function<void()> compute) {
  Stream& stream = StreamOf(handle);
  if (stream.device != CurrentDevice())
    return Misuse(cudaErrorInvalidResourceHandle, "a stream of another device: " + kernel.name);
  if (kernel.faults) SpoilContext();
  stream.slow_launches += kernel.is_slow;
  ++TallyOf(stream).kernels[&kernel];
  Enqueue(handle, kernel, std::move(compute));
  return StickyError();
}

void Enqueue(cudaStream_t handle, const Kernel& kernel, std::function<void()> compute) {
  const auto work = std::make_shared<Work>(&kernel);
  if (!HasValues()) {
    work->attempt = [] { return true; };
  } else if (compute) {
    work->attempt = [compute = std::move(compute)] { return compute(), true; };
  }
  if (innermost_scope != nullptr) held_work.emplace_back(work)->is_held = true;
  Append(StreamOf(handle), work);
}

void EnqueueExchange(cudaStream_t handle, Mark& last_exchange, std::function<bool()> attempt) {
  static std::once_flag once;
  std::call_once(once, StartServingPeers);
  static const Kernel& kernel = Kernel::Named("NCCL");
  Stream& stream = StreamOf(handle);
  ++TallyOf(stream).nccl_calls;
  Append(stream, std::make_shared<Work>(&kernel, std::move(attempt), &last_exchange));
}

void EnqueuePoison(cudaStream_t handle, void* memory, size_t bytes, bool is_freed) {
  Stream& stream = StreamOf(handle);
  const auto fill = [=] { return std::memset(memory, 0xFF, bytes), true; };
  Append(stream, std::make_shared<Work>(nullptr, fill));
  if (is_freed && stream.pending.size() == 1) Advance(stream.End());
}

void Append(Stream& stream, const std::shared_ptr<Work>& work) {
  if (stream.capture != nullptr) return stream.capture->work.push_back(work);
  if (work->last_exchange != nullptr) {
    AppendWait(stream, *work->last_exchange);
    if (stream.done >= stream.awaited) stream.awaited_since = Clock::now();
    stream.awaited = stream.queued + 1;
    *work->last_exchange = {&stream, stream.awaited};
  }
  stream.pending.push_back(work);
  ++stream.queued;
  if (!IsLate()) Advance(stream.End());
}

void AppendWait(Stream& stream, Mark mark) {
  if (mark.stream == nullptr || mark.stream == &stream || mark.stream->done >= mark.position)
    return;
  Append(stream, std::make_shared<Work>(nullptr, [mark] { return Advance(mark); }));
}

bool Advance(Mark mark) {
  for (Stream* const stream = mark.stream; stream != nullptr && stream->done < mark.position;) {
    const Work& work = *stream->pending.front();
    if (work.is_held || !Attempt(work)) return false;
    stream->pending.pop_front();
    ++stream->done;
  }
  return true;
}

void WaitFor(Mark mark) {
  OpScope::ReleaseWork();
  for (const auto start = Clock::now();; std::this_thread::sleep_for(100us)) {
    const auto lock = Lock();
    if (Advance(mark)) return;
    // Another thread's op may hold work back while it waits for a lock of this thread's.
    if (Clock::now() > start + 10s) mark.stream->pending.front()->is_held = false;
  }
}

void WaitForDevice() {
  std::vector<Mark> marks;
  {
    const auto lock = Lock();
    for (Stream* stream : AllStreams()) {
      if (stream->device == CurrentDevice()) marks.push_back(stream->End());
    }
  }
  for (const Mark& mark : marks) WaitFor(mark);
}

OpScope::OpScope() : outer_(std::exchange(innermost_scope, this)), first_(held_work.size()) {}

OpScope::~OpScope() {
  innermost_scope = outer_;
  if (outer_ != nullptr) return;
  if (!held_work.empty()) {
    const auto lock = Lock();
    ReleaseWork();
    held_work.clear();
    if (!IsLate()) AdvanceUnawaited();
  }
  for (const auto& action : std::exchange(after_op, {})) action();
}

void OpScope::NoteKernelWithoutSource(const Kernel& kernel) {
  if (innermost_scope != nullptr) {
    innermost_scope->needs_twin_ = true;
  } else if (HasValues()) {
    Fault("not simulated: outside any op, " + kernel.name);
  }
}

void OpScope::AfterOp(std::function<void()> action) {
  innermost_scope == nullptr ? action() : after_op.push_back(std::move(action));
}

void OpScope::ReleaseWork() {
  const auto lock = Lock();
  for (const auto& work : held_work) work->is_held = false;
  for (const OpScope* scope = innermost_scope; scope != nullptr; scope = scope->outer_) {
    if (scope->needs_twin_ && HasValues())
      Fault("not simulated: an op that reads its own kernel's result");
  }
}

void OpScope::DropWork() {
  const auto lock = Lock();
  for (size_t i = first_; i < held_work.size(); ++i) {
    if (held_work[i]->is_held) held_work[i]->attempt = nullptr;
  }
  needs_twin_ = false;
}

}  // namespace sim_gpu
