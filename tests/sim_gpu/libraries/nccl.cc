// NCCL through files: for each call every rank writes its part, and waits for the others'. Without
// values no call waits for a peer.
//
// Communicators that run at once on one device can deadlock. So a call on a non-blocking one lasts
// a while, and a call on any other meanwhile is a misuse.

#include <nccl.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <random>
#include <sstream>
#include <stdexcept>

#include "tests/sim_gpu/cuda/memory.h"
#include "tests/sim_gpu/libraries/numbers.h"
#include "tests/sim_gpu/queue.h"

namespace sim_gpu {
namespace {

struct Communicator {
  static Communicator& Of(ncclComm_t handle) { return *reinterpret_cast<Communicator*>(handle); }

  std::string File(uint64_t call, int of_rank) const {
    return prefix + "-" + std::to_string(call) + "-" + std::to_string(of_rank);
  }

  // Offers this rank's part of the current call once, and says whether all parts are there.
  bool Meet(const std::string& title, const void* part, size_t bytes) {
    if (!std::exchange(has_offered, true)) {
      const std::string file = File(calls, rank);
      (std::ofstream(file + ".new") << title << "\n").write(static_cast<const char*>(part), bytes);
      std::rename((file + ".new").c_str(), file.c_str());
    }
    for (int other = 0; other < ranks; ++other) {
      if (::access(File(calls, other).c_str(), F_OK) != 0) return false;
    }
    return true;
  }

  std::string PartOf(int other, const std::string& title) const {
    std::ifstream file(File(calls, other));
    std::string theirs;
    std::getline(file, theirs);
    if (theirs != title) throw std::runtime_error(title + " met another rank's " + theirs);
    return (std::ostringstream() << file.rdbuf()).str();
  }

  // Every rank has reached this call, so none reads the one before any more.
  void EndCall() {
    if (calls > 0) ::unlink(File(calls - 1, rank).c_str());
    ++calls;
    has_offered = false;
  }

  bool HasJoined() {
    const auto lock = Lock();
    if (HasValues() && calls == 0 && Meet("joining", nullptr, 0)) EndCall();
    return !HasValues() || calls > 0;
  }

  std::string prefix;
  int ranks = 0, rank = 0;
  bool is_blocking = true, has_offered = false, is_aborted = false;
  uint64_t calls = 0;
  Mark last_call;
};

const Communicator* running_communicator = nullptr;

void CheckAlone(const Communicator& group) {
  if (running_communicator == nullptr || running_communicator == &group) return;
  Misuse(cudaErrorUnknown, "an NCCL call while another communicator runs on the device");
}

size_t BytesOf(ncclDataType_t type) {
  if (type == ncclInt8 || type == ncclUint8) return 1;
  if (type == ncclFloat16 || type == ncclBfloat16) return 2;
  return type == ncclInt64 || type == ncclUint64 || type == ncclFloat64 ? 8 : 4;
}

template <typename T, typename Widen = std::identity, typename Narrow = std::identity>
void SumAs(const std::vector<std::string>& parts, void* out, Widen widen = {}, Narrow narrow = {}) {
  for (size_t i = 0; i < parts[0].size() / sizeof(T); ++i) {
    auto sum = widen(T{});
    for (const std::string& part : parts) sum += widen(reinterpret_cast<const T*>(part.data())[i]);
    static_cast<T*>(out)[i] = narrow(sum);
  }
}

void Sum(const std::vector<std::string>& parts, ncclDataType_t type, void* out) {
  if (type == ncclBfloat16) return SumAs<uint16_t>(parts, out, FromBf16, ToBf16);
  if (type == ncclFloat32) return SumAs<float>(parts, out);
  if (type == ncclFloat64) return SumAs<double>(parts, out);
  if (type == ncclInt32) return SumAs<int32_t>(parts, out);
  if (type == ncclInt64) return SumAs<int64_t>(parts, out);
  if (type == ncclUint8) return SumAs<uint8_t>(parts, out);
  throw std::runtime_error("not simulated: a sum of this type");
}

struct Collective {
  // False while a peer is missing.
  bool Exchange() const {
    const std::string title = (root < 0 ? "a sum" : "a broadcast from " + std::to_string(root)) +
                              " of " + std::to_string(count) + " values of type " +
                              std::to_string(type);
    const bool gives = root < 0 || root == group.rank;
    if (!group.Meet(title, from, gives ? count * BytesOf(type) : 0)) return false;
    std::vector<std::string> parts;
    for (int rank = 0; rank < group.ranks; ++rank) parts.push_back(group.PartOf(rank, title));
    if (root < 0) {
      Sum(parts, type, to);
    } else if (root != group.rank || from != to) {
      parts[root].copy(static_cast<char*>(to), parts[root].size());
    }
    group.EndCall();
    return true;
  }

  ncclResult_t Queue(cudaStream_t stream) const {
    const auto lock = Lock();
    if (!group.HasJoined() || group.is_aborted) return ncclInvalidUsage;
    if (count > 0) RequireOnDevice(to, "NCCL");
    if (StickyError() != cudaSuccess) return ncclUnhandledCudaError;
    const char* const registers = std::getenv("NCCL_GRAPH_REGISTER");
    if (StreamOf(stream).capture != nullptr && (registers == nullptr || *registers != '0'))
      Misuse(cudaErrorIllegalAddress, "NCCL's registration of a graph's expandable segments");
    CheckAlone(group);
    Clock::time_point end;
    if (!group.is_blocking) {
      running_communicator = &group;
      // A receiver may be done, and say so, well before its sender is.
      end = Clock::now() + std::chrono::milliseconds(group.rank == 0 ? 50 : 5);
    }
    EnqueueExchange(stream, group.last_call, [call = *this, end, has_met = false]() mutable {
      if (call.group.is_aborted) return true;
      has_met = has_met || !HasValues() || call.Exchange();
      if (!has_met || Clock::now() < end) return false;
      if (running_communicator == &call.group) running_communicator = nullptr;
      has_met = false;  // A graph runs it again.
      return true;
    });
    return ncclSuccess;
  }

  Communicator& group;
  const void* from;
  void* to;
  size_t count;
  ncclDataType_t type;
  int root;  // Negative for a sum.
};

}  // namespace

SIM_GPU_IGNORES(ncclCommDestroy)
SIM_GPU_IGNORES(ncclCommFinalize)
SIM_GPU_IGNORES(ncclCommRegister)
SIM_GPU_IGNORES(ncclCommDeregister)
SIM_GPU_IGNORES(ncclGroupStart)
SIM_GPU_IGNORES(ncclGroupEnd)

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  std::snprintf(id->internal, sizeof(id->internal), "%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const bool is_blocking = config == nullptr || config->blocking != 0;
  auto* const group = new Communicator{SharedPath("nccl-") + id.internal, ranks, rank, is_blocking};
  *handle = reinterpret_cast<ncclComm_t>(group);
  (Lock(), CheckAlone(*group));
  while (!group->HasJoined()) {
    if (!is_blocking) return ncclInProgress;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* handle, int ranks, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(handle, ranks, id, rank, nullptr);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  *state = Communicator::Of(handle).HasJoined() ? ncclSuccess : ncclInProgress;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  const auto lock = Lock();
  Communicator& group = Communicator::Of(handle);
  CheckAlone(group);
  group.is_aborted = true;
  if (running_communicator == &group) running_communicator = nullptr;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t handle, int* ranks) {
  *ranks = Communicator::Of(handle).ranks;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t handle, int* rank) {
  *rank = Communicator::Of(handle).rank;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t handle, cudaStream_t stream) {
  if (operation != ncclSum) Fault("not simulated: a reduction other than a sum");
  return Collective{Communicator::Of(handle), from, to, count, type, -1}.Queue(stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t handle, cudaStream_t stream) {
  return Collective{Communicator::Of(handle), from, to, count, type, root}.Queue(stream);
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t handle,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, handle, stream);
}

}  // extern "C"
}  // namespace sim_gpu
