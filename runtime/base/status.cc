#include "runtime/base/status.h"

#include <cstdio>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "runtime/base/log.h"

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
  // LibTorch throws one type for all of these, so only the text tells. NCCL's is in lower case.
  const std::string message = absl::AsciiStrToLower(status.message());
  const auto says = [&](const char* words) { return absl::StrContains(message, words); };
  return ExitCode(status) == 1 &&
         (says("cuda error") || says("cuda driver error") || says("cudnn_status_execution_failed"));
}

absl::Status ExceptionToStatus(const std::exception& error) {
  // LibTorch appends a C++ backtrace, which hides the cause.
  const absl::string_view message = error.what();
  return absl::InternalError(message.substr(0, message.find("\nException raised from")));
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
