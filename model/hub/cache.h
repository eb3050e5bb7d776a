#pragma once

#include <functional>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "runtime/base/files.h"

namespace cohort::hub {

// Whether `text` is that many lower-case hexadecimal digits. A commit has 40.
bool IsHash(absl::string_view text, size_t digits = 40);

// One model's part of the Hugging Face cache, laid out and locked as huggingface_hub does it.
class Cache {
 public:
  Cache(const fs::path& root, const std::string& id);

  fs::path Snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  fs::path Blob(const std::string& etag) const { return folder_ / "blobs" / etag; }

  // The commit that a branch or tag had when it was last fetched.
  std::optional<std::string> ReadRef(const std::string& revision) const;
  absl::Status WriteRef(const std::string& revision, const std::string& commit) const;

  // The cache also remembers which files a commit does not have.
  bool IsKnownAbsent(const std::string& commit, const std::string& file) const;
  absl::Status MarkAbsent(const std::string& commit, const std::string& file) const;

  // The lock lasts as long as the result. Waits for another process only while its download moves
  // at least once in `patience`.
  absl::StatusOr<File> LockBlob(const std::string& etag, absl::Duration patience,
                                const std::function<bool()>& cancelled) const;
  absl::Status Link(const std::string& commit, const std::string& file,
                    const std::string& etag) const;

 private:
  fs::file_time_type LastWrite(const std::string& etag) const;

  fs::path folder_;
  fs::path locks_;
};

}  // namespace cohort::hub
