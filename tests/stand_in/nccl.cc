// NCCL, without a network: no call waits for a peer.
//
// Communicators that run at once on one device can deadlock. So a call on a non-blocking one runs
// for a while, until its stream is queried or it is aborted, and any other call meanwhile is a
// misuse.

#include <nccl.h>

#include <chrono>
#include <cstdlib>
#include <random>

#include "tests/stand_in/machine.h"

namespace stand_in {
namespace {

using Clock = std::chrono::steady_clock;

struct Communicator {
  int ranks = 0, rank = 0;
  bool blocking = true;
};

struct RunningCall {
  ncclComm_t communicator = nullptr;
  cudaStream_t stream = nullptr;
  Clock::time_point end;
};

RunningCall running_call;

void CheckAlone(ncclComm_t communicator) {
  if (running_call.communicator == nullptr || running_call.communicator == communicator) return;
  Misuse(cudaErrorUnknown, "an NCCL call while another communicator runs on the device");
}

ncclResult_t Enqueue(const void* buffer, size_t count, ncclComm_t communicator,
                     cudaStream_t stream) {
  STAND_IN_LOCK;
  if (TheMachine().sticky_error != cudaSuccess) return ncclUnhandledCudaError;
  if (count > 0 && TheMachine().device_memory.Find(buffer) == nullptr) {
    Misuse(cudaErrorIllegalAddress, "an NCCL call on host memory");
    return ncclInvalidArgument;
  }
  const char* const registers = std::getenv("NCCL_GRAPH_REGISTER");
  if (StreamOf(stream).capture != nullptr && (registers == nullptr || *registers != '0'))
    Misuse(cudaErrorIllegalAddress, "NCCL's registration of a graph's expandable segments");
  CheckAlone(communicator);
  ++WorkOf(stream).nccl_calls;
  if (const auto* const own = reinterpret_cast<Communicator*>(communicator); !own->blocking) {
    // A receiver may be done, and say so, well before its sender is.
    const std::chrono::milliseconds duration(own->rank == 0 ? 50 : 5);
    running_call = {communicator, stream, Clock::now() + duration};
  }
  return ncclSuccess;
}

}  // namespace

bool NcclIsBusy(cudaStream_t stream) {
  if (running_call.communicator == nullptr || running_call.stream != stream) return false;
  if (Clock::now() < running_call.end) return true;
  running_call = {};
  return false;
}

STAND_IN_IGNORES(ncclCommDestroy)
STAND_IN_IGNORES(ncclCommFinalize)
STAND_IN_IGNORES(ncclCommRegister)
STAND_IN_IGNORES(ncclCommDeregister)
STAND_IN_IGNORES(ncclGroupStart)
STAND_IN_IGNORES(ncclGroupEnd)

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  for (char& byte : id->internal) byte = static_cast<char>(random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int ranks, ncclUniqueId, int rank,
                                    ncclConfig_t* config) {
  STAND_IN_LOCK;
  const bool blocking = config == nullptr || config->blocking != 0;
  *communicator = reinterpret_cast<ncclComm_t>(new Communicator{ranks, rank, blocking});
  CheckAlone(*communicator);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int ranks, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(communicator, ranks, id, rank, nullptr);
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  STAND_IN_LOCK;
  CheckAlone(communicator);
  if (running_call.communicator == communicator) running_call = {};
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t communicator, int* ranks) {
  *ranks = reinterpret_cast<Communicator*>(communicator)->ranks;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t communicator, int* rank) {
  *rank = reinterpret_cast<Communicator*>(communicator)->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclBroadcast(const void*, void* to, size_t count, ncclDataType_t, int,
                           ncclComm_t communicator, cudaStream_t stream) {
  return Enqueue(to, count, communicator, stream);
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t, int, ncclComm_t communicator,
                       cudaStream_t stream) {
  return Enqueue(buffer, count, communicator, stream);
}

ncclResult_t ncclAllReduce(const void*, void* to, size_t count, ncclDataType_t, ncclRedOp_t,
                           ncclComm_t communicator, cudaStream_t stream) {
  return Enqueue(to, count, communicator, stream);
}

}  // extern "C"
}  // namespace stand_in
