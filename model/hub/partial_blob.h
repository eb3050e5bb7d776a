#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/base/files.h"

struct evp_md_ctx_st;

namespace cohort::hub {

// A blob that is being downloaded, hashed as it grows. An unfinished one stays on disk to resume.
class PartialBlob {
 public:
  // The blob's name is its hash: SHA-256, or for a small file Git's SHA-1. Needs the blob's lock.
  static absl::StatusOr<PartialBlob> Open(const fs::path& blob, int64_t full_size);

  int64_t size() const { return size_; }
  absl::Status Append(absl::string_view bytes);
  absl::Status Restart();
  // Gives the blob its name. If the hash is wrong, starts again and returns kDataLoss.
  absl::Status Finish();

 private:
  PartialBlob(File file, fs::path blob, int64_t full_size);
  void StartHash();

  File file_;
  fs::path blob_;
  int64_t full_size_;
  int64_t size_ = 0;
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> hash_;
};

}  // namespace cohort::hub
