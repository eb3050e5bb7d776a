// Streams, events and graphs, with the rules of a capture. With STAND_IN_LAGS set, the card is so
// far behind that it reaches an event only once the host has waited.

#include <cstdlib>
#include <utility>

#include "tests/stand_in/machine.h"

namespace stand_in {
namespace {

struct Event {
  Graph* capture = nullptr;
  int64_t host_waits = -1;  // When it was recorded.
};

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

bool IsDefault(cudaStream_t stream) { return reinterpret_cast<uintptr_t>(stream) <= 2; }

cudaError_t BreaksCapture(const std::string& what) {
  return Misuse(cudaErrorStreamCaptureUnsupported, what + " during a graph capture");
}

}  // namespace

Stream& StreamOf(cudaStream_t stream) {
  if (!IsDefault(stream)) return *reinterpret_cast<Stream*>(stream);
  return TheMachine().default_streams.try_emplace(CurrentDevice(), CurrentDevice()).first->second;
}

Work& WorkOf(cudaStream_t stream) {
  Graph* const capture = StreamOf(stream).capture;
  if (capture == nullptr) return TheMachine().done;
  if (capture->thread != std::this_thread::get_id()) BreaksCapture("another thread's work");
  return capture->work;
}

cudaError_t CheckNoCapture(const char* call) {
  STAND_IN_LOCK;
  if (thread_mode == cudaStreamCaptureModeRelaxed) return TheMachine().sticky_error;
  for (const Graph* graph : TheMachine().captures) {
    const bool forbids = graph->thread == std::this_thread::get_id()
                             ? graph->mode != cudaStreamCaptureModeRelaxed
                             : graph->mode == cudaStreamCaptureModeGlobal &&
                                   thread_mode == cudaStreamCaptureModeGlobal;
    if (forbids) return BreaksCapture(call);
  }
  return TheMachine().sticky_error;
}

STAND_IN_IGNORES(cudaStreamDestroy)
STAND_IN_IGNORES(cudaEventDestroy)

extern "C" {

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = reinterpret_cast<cudaStream_t>(new Stream{CurrentDevice()});
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  STAND_IN_LOCK;
  if (StreamOf(stream).capture != nullptr) return BreaksCapture("a wait for the stream");
  return NcclIsBusy(stream) ? cudaErrorNotReady : TheMachine().sticky_error;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  STAND_IN_LOCK;
  ++TheMachine().host_waits;
  return cudaStreamQuery(stream);
}

cudaError_t cudaDeviceSynchronize() {
  STAND_IN_LOCK;
  if (!TheMachine().captures.empty()) return BreaksCapture("cudaDeviceSynchronize");
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = reinterpret_cast<cudaEvent_t>(new Event);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  STAND_IN_LOCK;
  *reinterpret_cast<Event*>(event) = {StreamOf(stream).capture, TheMachine().host_waits};
  return TheMachine().sticky_error;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  STAND_IN_LOCK;
  if (TheMachine().captures.contains(reinterpret_cast<Event*>(event)->capture)) {
    return BreaksCapture("a wait for a captured event");
  }
  static const bool lags = std::getenv("STAND_IN_LAGS") != nullptr;
  if (lags && reinterpret_cast<Event*>(event)->host_waits == TheMachine().host_waits)
    return cudaErrorNotReady;
  return CheckNoCapture("cudaEventQuery");
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  STAND_IN_LOCK;
  ++TheMachine().host_waits;
  return cudaEventQuery(event);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t event, unsigned) {
  STAND_IN_LOCK;
  if (TheMachine().captures.contains(reinterpret_cast<Event*>(event)->capture)) {
    return BreaksCapture("a second stream, which the stand-in does not follow,");
  }
  return TheMachine().sticky_error;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  STAND_IN_LOCK;
  Machine& machine = TheMachine();
  if (IsDefault(stream) || StreamOf(stream).capture != nullptr) {
    return Misuse(cudaErrorStreamCaptureUnsupported, "a stream that cannot be captured");
  }
  auto* const graph =
      new Graph{static_cast<uint64_t>(++machine.graphs), mode, std::this_thread::get_id()};
  StreamOf(stream).capture = graph;
  machine.captures.insert(graph);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  STAND_IN_LOCK;
  Graph* const ended = std::exchange(StreamOf(stream).capture, nullptr);
  TheMachine().captures.erase(ended);
  *graph = reinterpret_cast<cudaGraph_t>(ended);
  return TheMachine().sticky_error;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  STAND_IN_LOCK;
  *status = StreamOf(stream).capture != nullptr ? cudaStreamCaptureStatusActive
                                                : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  STAND_IN_LOCK;
  Graph* const capture = StreamOf(stream).capture;
  if (id != nullptr && capture != nullptr) *id = capture->id;
  if (graph != nullptr) *graph = reinterpret_cast<cudaGraph_t>(capture);
  if (dependencies != nullptr) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = reinterpret_cast<Graph*>(graph)->work.Launches();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) {
  *ready = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(ready, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  STAND_IN_LOCK;
  const Work& work = reinterpret_cast<Graph*>(graph)->work;
  WorkOf(stream).Add(work);
  ++TheMachine().graph_launches;
  TheMachine().launches_in_graphs += work.Launches();
  return TheMachine().sticky_error;
}

cudaError_t cudaGraphDestroy(cudaGraph_t) {
  STAND_IN_LOCK;
  return TheMachine().sticky_error;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaGraphDestroy(nullptr); }

}  // extern "C"
}  // namespace stand_in
