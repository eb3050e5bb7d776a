#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/base/files.h"

namespace cohort {

// A dataset file as it was when it was indexed. It holds no descriptor, since a dataset may have
// more files than a process may open.
class SourceFile {
 public:
  static absl::StatusOr<SourceFile> Examine(const fs::path& path);

  // Stands for this file, with `size` bytes of `scratch` as its content. It can be Read, not
  // Opened.
  SourceFile Unpacked(std::shared_ptr<const File> scratch, int64_t offset, int64_t size) const;

  // Fails with kFailedPrecondition if the file has changed, which would make its index wrong.
  absl::StatusOr<File> Open() const;
  // Gives fewer bytes at the end of the file.
  absl::StatusOr<std::string> Read(int64_t offset, int64_t size) const;

  // Of the size, and of about `most_bytes` in blocks spread evenly from the first to the last.
  absl::StatusOr<uint64_t> SampledChecksum(int64_t most_bytes,
                                           int64_t block_bytes = 256 << 10) const;

  const fs::path& path() const { return path_; }
  int64_t size() const { return size_; }

 private:
  fs::path path_;
  int64_t size_ = 0;
  int64_t modified_ns_ = 0;
  std::shared_ptr<const File> scratch_;
  int64_t scratch_offset_ = 0;
};

}  // namespace cohort
