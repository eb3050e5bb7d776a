#include "runtime/base/status.h"

#include <cstdio>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/cord.h"
#include "absl/strings/match.h"
#include "runtime/base/log.h"

namespace cohort {

void CheckFailed(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "cohort: internal error at %s:%d: %s is false\n", file, line, condition);
  std::abort();
}

constexpr absl::string_view kDeviceFaultPayload = "cohort/device-fault";

absl::Status DeviceFault(absl::string_view message) {
  absl::Status status = Fault(message);
  status.SetPayload(kDeviceFaultPayload, {});
  return status;
}

bool IsDeviceFault(const absl::Status& status) {
  return status.GetPayload(kDeviceFaultPayload).has_value();
}

constexpr absl::string_view kNoRoomPayload = "cohort/no-room";

absl::Status NoRoom(absl::string_view message) {
  absl::Status status = absl::CancelledError(message);
  status.SetPayload(kNoRoomPayload, {});
  return status;
}

bool IsNoRoom(const absl::Status& status) { return status.GetPayload(kNoRoomPayload).has_value(); }

absl::Status WithContext(const absl::Status& status, absl::string_view context) {
  if (status.ok()) return status;
  const std::string message = absl::StrCat(context, ": ", status.message());
  if (IsNoRoom(status)) return NoRoom(message);
  return IsDeviceFault(status) ? DeviceFault(message) : absl::Status(status.code(), message);
}

int ExitCode(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kOk:
      return 0;
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kNotFound:
    case absl::StatusCode::kAlreadyExists:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kPermissionDenied:
    case absl::StatusCode::kUnauthenticated:
      return 2;
    default:
      return 1;
  }
}

void ExitAtOnce(const absl::Status& status) {
  if (!status.message().empty()) LogError(status.message());
  std::fflush(nullptr);
  std::_Exit(ExitCode(status));
}

absl::Status ExceptionToStatus(const std::exception& error) {
  // LibTorch appends a C++ backtrace, which hides the cause.
  const absl::string_view what = error.what();
  const absl::string_view message = what.substr(0, what.find("\nException raised from"));
  // It throws one type for the errors of cuBLAS, cuDNN and its own checks, so only the text tells.
  const std::string lower = absl::AsciiStrToLower(message);
  for (const char* words : {"cuda error", "cuda driver error", "cudnn_status_execution_failed"}) {
    if (absl::StrContains(lower, words)) return DeviceFault(message);
  }
  return absl::InternalError(message);
}

void ExitOnUncaughtExceptions() {
  std::set_terminate([] {
    if (std::current_exception() == nullptr) std::abort();
    try {
      std::rethrow_exception(std::current_exception());
    } catch (const std::exception& error) {
      LogError(ExceptionToStatus(error).message());
    } catch (...) {
      LogError("an exception of an unknown type");
    }
    std::fflush(nullptr);
    std::_Exit(1);
  });
}

}  // namespace cohort
