// Streams, events and graphs, with the rules of a capture.

#include <utility>

#include "tests/sim_gpu/queue.h"

namespace sim_gpu {
namespace {

struct Event {
  Mark mark;
  Graph* capture = nullptr;
  int64_t slow_launches = 0;
};

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

Event& EventOf(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }
Graph& GraphOf(void* handle) { return *static_cast<Graph*>(handle); }

cudaError_t BreaksCapture(const std::string& what) {
  return Misuse(cudaErrorStreamCaptureUnsupported, what + " during a graph capture");
}

cudaError_t CheckMayWaitFor(const Event& event) {
  if (OpenCaptures().contains(event.capture)) return BreaksCapture("a wait for a captured event");
  return CheckNoCapture("a wait for an event");
}

cudaError_t HostWaitsFor(Mark mark, std::unique_lock<std::recursive_mutex> lock) {
  ++TheCounts().host_waits;
  lock.unlock();
  WaitFor(mark);
  return StickyError();
}

}  // namespace

std::set<Graph*>& OpenCaptures() { return Lasting<std::set<Graph*>>(); }

cudaError_t CheckNoCapture(const char* call) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return StickyError();
  for (const Graph* graph : OpenCaptures()) {
    const bool forbids = graph->thread == std::this_thread::get_id()
                             ? graph->mode != cudaStreamCaptureModeRelaxed
                             : graph->mode == cudaStreamCaptureModeGlobal &&
                                   thread_mode == cudaStreamCaptureModeGlobal;
    if (forbids) return BreaksCapture(call);
  }
  return StickyError();
}

SIM_GPU_IGNORES(cudaStreamDestroy)

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  if (flags != cudaStreamNonBlocking) Fault("not simulated: a stream that waits for the default");
  const auto lock = Lock();
  *stream = reinterpret_cast<cudaStream_t>(&NewStream());
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  const auto lock = Lock();
  Stream& stream = StreamOf(handle);
  if (stream.capture != nullptr) return BreaksCapture("a wait for the stream");
  return Advance(stream.End()) ? StickyError() : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  auto lock = Lock();
  Stream& stream = StreamOf(handle);
  if (stream.capture != nullptr) return BreaksCapture("a wait for the stream");
  return HostWaitsFor(stream.End(), std::move(lock));
}

cudaError_t cudaDeviceSynchronize() {
  {
    const auto lock = Lock();
    if (!OpenCaptures().empty()) return BreaksCapture("cudaDeviceSynchronize");
    ++TheCounts().host_waits;
  }
  WaitForDevice();
  return StickyError();
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = reinterpret_cast<cudaEvent_t>(new Event);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &EventOf(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  const auto lock = Lock();
  Stream& stream = StreamOf(handle);
  EventOf(event) = {stream.End(), stream.capture, stream.slow_launches};
  return StickyError();
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

// Asking brings a late stream no further.
cudaError_t cudaEventQuery(cudaEvent_t handle) {
  const auto lock = Lock();
  const Event& event = EventOf(handle);
  if (const cudaError_t error = CheckMayWaitFor(event)) return error;
  const auto [stream, position] = event.mark;
  return stream == nullptr || stream->done >= position ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  auto lock = Lock();
  if (const cudaError_t error = CheckMayWaitFor(EventOf(event))) return error;
  return HostWaitsFor(EventOf(event).mark, std::move(lock));
}

// All work takes the same time, but for the kernels that SIM_GPU_SLOW names.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t begin, cudaEvent_t end) {
  if (const cudaError_t error = cudaEventQuery(end)) return error;
  *milliseconds = static_cast<float>(1 + EventOf(end).slow_launches - EventOf(begin).slow_launches);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t awaited, unsigned) {
  const auto lock = Lock();
  Stream& stream = StreamOf(handle);
  const Event& event = EventOf(awaited);
  if (OpenCaptures().contains(event.capture))
    return BreaksCapture("not simulated: a second stream");
  if (stream.capture != nullptr && event.mark.stream != nullptr)
    return BreaksCapture("a wait for an event from outside");
  AppendWait(stream, event.mark);
  return StickyError();
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  const auto lock = Lock();
  Stream& stream = StreamOf(handle);
  if (&stream == &StreamOf(nullptr) || stream.capture != nullptr)
    return Misuse(cudaErrorStreamCaptureUnsupported, "a stream that cannot be captured");
  stream.capture =
      new Graph{static_cast<uint64_t>(++TheCounts().graphs), mode, std::this_thread::get_id()};
  OpenCaptures().insert(stream.capture);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const auto lock = Lock();
  Graph* const ended = std::exchange(StreamOf(stream).capture, nullptr);
  OpenCaptures().erase(ended);
  *graph = reinterpret_cast<cudaGraph_t>(ended);
  return StickyError();
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const auto lock = Lock();
  *status = StreamOf(stream).capture != nullptr ? cudaStreamCaptureStatusActive
                                                : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  const auto lock = Lock();
  Graph* const capture = StreamOf(stream).capture;
  if (id != nullptr && capture != nullptr) *id = capture->id;
  if (graph != nullptr) *graph = reinterpret_cast<cudaGraph_t>(capture);
  if (dependencies != nullptr) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = GraphOf(graph).work.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long) {
  *ready = reinterpret_cast<cudaGraphExec_t>(new Graph(GraphOf(graph)));
  return cudaSuccess;
}

// The closures hold the addresses and the arguments of the capture, so a stale one shows.
cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t handle) {
  const auto lock = Lock();
  const Graph& graph = GraphOf(ready);
  Stream& stream = StreamOf(handle);
  TallyOf(stream).Add(graph.tally);
  for (const auto& [kind, effort] : graph.efforts) TheCounts().Add(kind, effort());
  ++TheCounts().graph_launches;
  TheCounts().launches_in_graphs += graph.tally.Launches();
  for (const auto& work : graph.work) Append(stream, work);
  return StickyError();
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  const auto lock = Lock();
  delete &GraphOf(graph);
  return StickyError();
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
  return cudaGraphDestroy(reinterpret_cast<cudaGraph_t>(ready));
}

}  // extern "C"
}  // namespace sim_gpu
