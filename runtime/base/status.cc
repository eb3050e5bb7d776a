#include "runtime/base/status.h"

#include <cstdio>
#include <cstdlib>

#include "absl/strings/match.h"

namespace cohort {

void CheckFailed(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "cohort: internal error at %s:%d: %s is false\n", file, line, condition);
  std::abort();
}

absl::Status WithContext(const absl::Status& status, absl::string_view context) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(context, ": ", status.message())};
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

bool SpoilsDevice(const absl::Status& status) {
  return ExitCode(status) == 1 && absl::StrContains(status.message(), "CUDA error");
}

absl::Status ExceptionToStatus(const std::exception& error) {
  // LibTorch appends a C++ backtrace, which hides the cause.
  const absl::string_view message = error.what();
  return absl::InternalError(message.substr(0, message.find("\nException raised from")));
}

}  // namespace cohort
