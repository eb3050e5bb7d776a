#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <string>

#include "runtime/base/files.h"
#include "runtime/base/status.h"

#define EXPECT_OK(...) EXPECT_EQ(::cohort::StatusOf(__VA_ARGS__), ::absl::OkStatus())
#define ASSERT_OK(...) ASSERT_EQ(::cohort::StatusOf(__VA_ARGS__), ::absl::OkStatus())

// Declares `name` as the path of an outside test file, and skips the test if it is not there.
#define SHARED_FILE_OR_SKIP(name, relative)                              \
  const ::cohort::fs::path name = ::cohort::SharedFolder() / (relative); \
  if (!::cohort::fs::exists(name)) GTEST_SKIP() << name << " is not here"

namespace cohort {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Matches a Status or StatusOr that gives exit code 2 and whose message contains `text`.
MATCHER_P(IsInputError, text, "") {
  const absl::Status status = StatusOf(arg);
  *result_listener << status;
  return ExitCode(status) == 2 && status.message().find(text) != absl::string_view::npos;
}

// Public datasets and published configs, which are no part of the repository.
inline fs::path SharedFolder() {
  const char* const folder = std::getenv("COHORT_SHARED");
  return folder != nullptr ? folder : "../shared";
}

// A temporary folder to write a test's files in.
class Scratch {
 public:
  const fs::path& path() const { return folder_.path(); }

  fs::path Write(const fs::path& name, absl::string_view bytes) const {
    fs::path file = path() / name;
    EXPECT_OK(CreateFolders(file.parent_path()));
    EXPECT_OK(WriteFileAtomically(file, bytes));
    return file;
  }

 private:
  TemporaryFolder folder_ = TemporaryFolder::Create().value();
};

}  // namespace cohort
