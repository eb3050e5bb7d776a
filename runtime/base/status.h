#pragma once

#include <exception>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define RETURN_IF_ERROR(...)                                                   \
  do {                                                                         \
    if (::absl::Status _status = (__VA_ARGS__); !_status.ok()) return _status; \
  } while (false)

#define COHORT_JOIN_INNER(a, b) a##b
#define COHORT_JOIN(a, b) COHORT_JOIN_INNER(a, b)
#define COHORT_ASSIGN_OR_RETURN(result, target, ...) \
  auto result = (__VA_ARGS__);                       \
  if (!result.ok()) return result.status();          \
  target = *std::move(result)
#define ASSIGN_OR_RETURN(target, ...) \
  COHORT_ASSIGN_OR_RETURN(COHORT_JOIN(_result, __LINE__), target, __VA_ARGS__)

// For broken invariants only. Bad input gets a status.
#define COHORT_CHECK(...) \
  ((__VA_ARGS__) ? void() : ::cohort::CheckFailed(#__VA_ARGS__, __FILE__, __LINE__))

namespace cohort {

[[noreturn]] void CheckFailed(const char* condition, const char* file, int line);

// The user's input is wrong, so that trying again cannot help.
template <typename... Parts>
absl::Status InputError(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// A fault that is worth retrying.
template <typename... Parts>
absl::Status Fault(const Parts&... parts) {
  return absl::UnavailableError(absl::StrCat(parts...));
}

// A fault that outlives the job in the GPU's context, so that only a new process clears it.
absl::Status DeviceFault(absl::string_view message);
bool IsDeviceFault(const absl::Status& status);

// The job cannot run beside those that are running. It counts as stopped, and may run later.
absl::Status NoRoom(absl::string_view message);
bool IsNoRoom(const absl::Status& status);

// Puts "context: " before an error's message and keeps its kind.
absl::Status WithContext(const absl::Status& status, absl::string_view context);

// 0 for success, 2 for wrong input and 1 for a fault worth retrying.
int ExitCode(const absl::Status& status);

// Logs the error and ends the process without running destructors, which would wait for a thread
// that is stuck in a collective.
[[noreturn]] void ExitAtOnce(const absl::Status& status);

absl::Status ExceptionToStatus(const std::exception& error);

// After a fault on a GPU, LibTorch throws from destructors and from threads of its own, where
// nothing can catch. This makes the process log the cause and exit with 1, where it would abort.
void ExitOnUncaughtExceptions();

// Runs a function that returns a Status or a StatusOr, and turns an exception into an error.
template <typename Function>
auto Catching(Function&& function) -> decltype(function()) {
  try {
    return std::forward<Function>(function)();
  } catch (const std::exception& error) {
    return ExceptionToStatus(error);
  }
}

}  // namespace cohort
