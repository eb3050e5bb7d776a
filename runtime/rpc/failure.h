#pragma once

#include "absl/status/status.h"
#include "cohort/v1/rollout.pb.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

// Errors that travel inside a stream.
namespace cohort {

inline v1::Failure ToFailure(const absl::Status& status) {
  v1::Failure failure;
  failure.set_code(status.raw_code());
  failure.set_message(ToValidUtf8(status.message()));
  failure.set_device_fault(IsDeviceFault(status));
  failure.set_no_room(IsNoRoom(status));
  return failure;
}

inline absl::Status FromFailure(const v1::Failure& failure) {
  if (failure.device_fault()) return DeviceFault(failure.message());
  if (failure.no_room()) return NoRoom(failure.message());
  const auto code = static_cast<absl::StatusCode>(failure.code());
  return {code == absl::StatusCode::kOk ? absl::StatusCode::kUnknown : code, failure.message()};
}

}  // namespace cohort
