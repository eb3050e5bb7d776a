#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace cohort {

namespace fs = std::filesystem;

// The error for the errno of a failed call, as in "cannot open a.txt: Permission denied". A path
// that is missing, forbidden or of the wrong kind counts as wrong input; the rest as faults.
absl::Status FileError(absl::string_view verb, const fs::path& path, int error_number);

// An open file descriptor.
class File {
 public:
  // `flags` are those of open(2). The descriptor is closed on exec.
  static absl::StatusOr<File> Open(const fs::path& path, int flags, int mode = 0666);

  File(File&& other) noexcept : fd_(std::exchange(other.fd_, -1)), path_(std::move(other.path_)) {}
  File& operator=(File&& other) noexcept;
  ~File();

  absl::StatusOr<int64_t> Size() const;
  // Fills all of `buffer` or fails. Thread-safe.
  absl::Status ReadAt(int64_t offset, std::span<char> buffer) const;
  absl::Status Write(absl::string_view bytes);
  absl::Status Truncate(int64_t size);
  absl::Status Sync();

  int fd() const { return fd_; }
  const fs::path& path() const { return path_; }

 private:
  File(int fd, fs::path path) : fd_(fd), path_(std::move(path)) {}

  int fd_;
  fs::path path_;
};

// Refuses a file over `max_bytes` before it allocates.
absl::StatusOr<std::string> ReadFile(const fs::path& path, int64_t max_bytes = int64_t{1} << 30);

// After a crash the path holds the old bytes or the new ones, never a part, and the next write
// clears up what is left. So a path may have only one writer at a time.
absl::Status WriteFileAtomically(const fs::path& path, absl::string_view bytes);
absl::Status FillFileAtomically(const fs::path& path,
                                const std::function<absl::Status(File&)>& fill, int mode = 0666);

// As WriteFileAtomically, for a path that other processes may write at the same time.
absl::Status WriteSharedFile(const fs::path& path, absl::string_view bytes);

// As WriteFileAtomically, but a file that is there with other bytes is an error, and is kept.
absl::Status WriteNewFile(const fs::path& path, absl::string_view bytes);

// Renames, and syncs the folder that holds `to`.
absl::Status RenameDurably(const fs::path& from, const fs::path& to);

absl::Status CreateFolders(const fs::path& path);

// These are false where the path cannot be examined.
bool IsFile(const fs::path& path);
bool IsFolder(const fs::path& path);
// Whether anything has this name, be it a broken link.
bool IsTaken(const fs::path& path);
// Changes when a file in the folder is added, removed or rewritten.
uint64_t FilesStamp(const fs::path& folder);

// A new folder that is removed with this object.
class TemporaryFolder {
 public:
  static absl::StatusOr<TemporaryFolder> Create(const fs::path& parent = fs::temp_directory_path());

  TemporaryFolder(TemporaryFolder&& other) noexcept : path_(std::exchange(other.path_, {})) {}
  ~TemporaryFolder();

  const fs::path& path() const { return path_; }

 private:
  explicit TemporaryFolder(fs::path path) : path_(std::move(path)) {}

  fs::path path_;
};

}  // namespace cohort
