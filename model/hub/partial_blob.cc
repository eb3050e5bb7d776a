#include "model/hub/partial_blob.h"

#include <fcntl.h>
#include <openssl/evp.h>

#include <algorithm>
#include <array>

#include "absl/strings/escaping.h"
#include "runtime/base/status.h"

namespace cohort::hub {

PartialBlob::PartialBlob(File file, fs::path blob, int64_t full_size)
    : file_(std::move(file)),
      blob_(std::move(blob)),
      full_size_(full_size),
      hash_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  StartHash();
}

absl::StatusOr<PartialBlob> PartialBlob::Open(const fs::path& blob, int64_t full_size) {
  ASSIGN_OR_RETURN(File file,
                   File::Open(blob.string() + ".incomplete", O_RDWR | O_CREAT | O_APPEND));
  ASSIGN_OR_RETURN(const int64_t kept, file.Size());
  PartialBlob partial(std::move(file), blob, full_size);
  if (kept > full_size) {
    RETURN_IF_ERROR(partial.Restart());
    return partial;
  }
  for (std::string buffer; partial.size_ < kept; partial.size_ += std::ssize(buffer)) {
    buffer.resize(std::min<int64_t>(kept - partial.size_, 1 << 20));
    RETURN_IF_ERROR(partial.file_.ReadAt(partial.size_, buffer));
    EVP_DigestUpdate(partial.hash_.get(), buffer.data(), buffer.size());
  }
  return partial;
}

void PartialBlob::StartHash() {
  const bool git = blob_.filename().string().size() == 40;
  EVP_DigestInit_ex(hash_.get(), git ? EVP_sha1() : EVP_sha256(), nullptr);
  const std::string header = absl::StrCat("blob ", full_size_);
  if (git) EVP_DigestUpdate(hash_.get(), header.c_str(), header.size() + 1);
}

absl::Status PartialBlob::Append(absl::string_view bytes) {
  if (std::ssize(bytes) > full_size_ - size_) {
    RETURN_IF_ERROR(Restart());
    return absl::DataLossError("the hub sent more bytes than it announced");
  }
  if (const absl::Status status = file_.Write(bytes); !status.ok()) {
    return absl::ResourceExhaustedError(status.message());
  }
  EVP_DigestUpdate(hash_.get(), bytes.data(), bytes.size());
  size_ += std::ssize(bytes);
  return absl::OkStatus();
}

absl::Status PartialBlob::Restart() {
  size_ = 0;
  StartHash();
  return file_.Truncate(0);
}

absl::Status PartialBlob::Finish() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest;
  unsigned int length = 0;
  EVP_DigestFinal_ex(hash_.get(), digest.data(), &length);
  const std::string hash = absl::BytesToHexString({reinterpret_cast<char*>(digest.data()), length});
  ASSIGN_OR_RETURN(const int64_t stored, file_.Size());
  if (hash != blob_.filename() || stored != full_size_) {
    RETURN_IF_ERROR(Restart());
    return absl::DataLossError("the bytes received do not have the hash that the hub announced");
  }
  RETURN_IF_ERROR(file_.Sync());
  return RenameDurably(file_.path(), blob_);
}

}  // namespace cohort::hub
