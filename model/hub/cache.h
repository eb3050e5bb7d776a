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

// Whether `name` is at most `most` plain words with slashes between, and so safe in a path.
bool IsPlainName(const std::string& name, size_t most);

struct Repository {
  std::string id;
  std::string kind = "model";  // Or "dataset".

  // Where its page and its files are, after the endpoint.
  std::string Path() const { return kind == "model" ? "/" + id : "/" + kind + "s/" + id; }
  std::string ApiPath() const { return "/api/" + kind + "s/" + id; }
};

// One repository's part of the Hugging Face cache, laid out and locked as huggingface_hub does it.
class Cache {
 public:
  Cache(const fs::path& root, const Repository& repository);

  fs::path Snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  fs::path Blob(const std::string& etag) const { return folder_ / "blobs" / etag; }

  // Cohort's own note of what a commit holds.
  fs::path Contents(const std::string& commit) const { return folder_ / ".cohort" / commit; }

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
