// CUPTI's activity records. Every piece of work is reported as a kernel.

#include "tests/sim_gpu/libraries/cupti.h"

#include <cupti.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <span>
#include <utility>

#include "tests/sim_gpu/machine.h"

namespace sim_gpu {
namespace {

using Record = CUpti_ActivityKernel10;

bool is_recording = false;
CUpti_BuffersCallbackRequestFunc request_buffer = nullptr;
CUpti_BuffersCallbackCompleteFunc complete_buffer = nullptr;

uint64_t Now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

Trace::Trace(const Kernel* kernel)
    : kernel_(is_recording ? kernel : nullptr), begin_(kernel_ == nullptr ? 0 : Now()) {}

void Trace::End() const {
  if (kernel_ == nullptr) return;
  Record& record = Lasting<std::vector<Record>>().emplace_back();
  record.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
  record.name = kernel_->name.c_str();
  record.start = begin_;
  record.end = Now();
}

extern "C" {

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  request_buffer = request;
  complete_buffer = complete;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  const auto lock = Lock();
  is_recording |= kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  const auto lock = Lock();
  is_recording &= kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t) {
  const std::vector<Record> records = (Lock(), std::exchange(Lasting<std::vector<Record>>(), {}));
  for (std::span<const Record> left = records; !left.empty();) {
    uint8_t* buffer = nullptr;
    size_t size = 0, most = 0;
    request_buffer(&buffer, &size, &most);
    const auto part = left.first(std::min(left.size(), size / sizeof(Record)));
    std::memcpy(buffer, part.data(), part.size_bytes());
    complete_buffer(nullptr, 0, buffer, size, part.size_bytes());
    left = left.subspan(part.size());
  }
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t bytes, CUpti_Activity** record) {
  uint8_t* const next =
      *record == nullptr ? buffer : reinterpret_cast<uint8_t*>(*record) + sizeof(Record);
  if (next >= buffer + bytes) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  *record = reinterpret_cast<CUpti_Activity*>(next);
  return CUPTI_SUCCESS;
}

}  // extern "C"
}  // namespace sim_gpu
