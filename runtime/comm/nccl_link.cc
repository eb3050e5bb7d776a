#include "runtime/comm/nccl_link.h"

#include <c10/cuda/CUDAGuard.h>
#include <nccl.h>

#include <atomic>
#include <cstring>

#include "absl/time/clock.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

absl::Status NcclStatus(ncclResult_t result, ncclComm_t comm) {
  if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
  const std::string message =
      absl::StrCat("NCCL: ", ncclGetErrorString(result), ". ", ncclGetLastError(comm));
  return result == ncclUnhandledCudaError ? DeviceFault(message) : Fault(message);
}

class NcclLink : public AdapterLink {
 public:
  NcclLink(const ncclUniqueId& id, bool sender) : id_(id), sender_(sender) {}

  ~NcclLink() override {
    // Unlike ncclCommDestroy, this does not wait for the peer, and it ends a kernel that is stuck.
    if (comm_ != nullptr) ncclCommAbort(comm_);
    if (stream_ != nullptr) cudaStreamDestroy(stream_);
  }

  absl::Status Transfer(const at::Tensor& flat, absl::Duration timeout) override {
    if (cancelled_) return absl::CancelledError("the link is closed");
    const c10::cuda::CUDAGuard guard(flat.device());
    const absl::Status status = Broadcast(flat, absl::Now() + timeout);
    // A stuck kernel must be gone before the caller frees `flat` or starts the all-reduce.
    if (!status.ok() && comm_ != nullptr) ncclCommAbort(std::exchange(comm_, nullptr));
    return status;
  }

  void Cancel() override { cancelled_ = true; }
  bool UsesNccl() const override { return true; }

 private:
  absl::Status Broadcast(const at::Tensor& flat, absl::Time deadline) {
    if (stream_ == nullptr) {
      C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      config.maxCTAs = 4;  // Saves buffers on the learner, and multiprocessors on the worker.
      const ncclResult_t started = ncclCommInitRankConfig(&comm_, 2, id_, sender_ ? 0 : 1, &config);
      RETURN_IF_ERROR(NcclStatus(started, comm_));
      RETURN_IF_ERROR(Await(deadline));
    }
    RETURN_IF_ERROR(NcclStatus(
        ncclBroadcast(flat.data_ptr(), flat.data_ptr(), flat.numel(), ncclFloat, 0, comm_, stream_),
        comm_));
    return Await(deadline);
  }

  // A call is on the stream only once the communicator has left ncclInProgress. A frozen peer
  // raises no error, which leaves the deadline.
  absl::Status Await(absl::Time deadline) {
    while (true) {
      ncclResult_t state = ncclSuccess;
      RETURN_IF_ERROR(NcclStatus(ncclCommGetAsyncError(comm_, &state), comm_));
      RETURN_IF_ERROR(NcclStatus(state, comm_));
      if (state == ncclSuccess) {
        const cudaError_t progress = cudaStreamQuery(stream_);
        if (progress == cudaSuccess) return absl::OkStatus();
        cudaGetLastError();
        if (progress != cudaErrorNotReady)
          return DeviceFault(absl::StrCat("CUDA error: ", cudaGetErrorString(progress)));
      }
      if (cancelled_ || absl::Now() > deadline) {
        return absl::DeadlineExceededError("the NCCL peer did not answer");
      }
      absl::SleepFor(absl::Microseconds(100));
    }
  }

  const ncclUniqueId id_;
  const bool sender_;
  std::atomic<bool> cancelled_ = false;
  ncclComm_t comm_ = nullptr;
  cudaStream_t stream_ = nullptr;
};

}  // namespace

absl::StatusOr<std::string> NewNcclId() {
  ncclUniqueId id;
  RETURN_IF_ERROR(NcclStatus(ncclGetUniqueId(&id), nullptr));
  return std::string(id.internal, sizeof(id.internal));
}

absl::StatusOr<std::unique_ptr<AdapterLink>> MakeNcclLink(const std::string& id, bool sender) {
  ncclUniqueId parsed;
  if (id.size() != sizeof(parsed.internal)) return Fault("the NCCL id has the wrong size");
  std::memcpy(parsed.internal, id.data(), id.size());
  return std::make_unique<NcclLink>(parsed, sender);
}

}  // namespace cohort
