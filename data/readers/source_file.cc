#include "data/readers/source_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "runtime/base/hash.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
constexpr int kOpenFlags = O_RDONLY | O_NONBLOCK;

int64_t ModifiedNs(const File& file) {
  struct stat info{};
  ::fstat(file.fd(), &info);
  return info.st_mtim.tv_sec * 1'000'000'000 + info.st_mtim.tv_nsec;
}

}  // namespace

absl::StatusOr<SourceFile> SourceFile::Examine(const fs::path& path) {
  ASSIGN_OR_RETURN(const File file, File::Open(path, kOpenFlags));
  SourceFile source;
  source.path_ = path;
  ASSIGN_OR_RETURN(source.size_, file.Size());
  source.modified_ns_ = ModifiedNs(file);
  return source;
}

SourceFile SourceFile::Unpacked(std::shared_ptr<const File> scratch, int64_t offset,
                                int64_t size) const {
  SourceFile unpacked = *this;
  unpacked.size_ = size;
  unpacked.scratch_ = std::move(scratch);
  unpacked.scratch_offset_ = offset;
  return unpacked;
}

absl::StatusOr<File> SourceFile::Open() const {
  absl::StatusOr<File> file = File::Open(path_, kOpenFlags);
  if (!file.ok() && ExitCode(file.status()) != 2) return file;
  if (file.ok() && file->Size().value_or(-1) == size_ && ModifiedNs(*file) == modified_ns_) {
    return file;
  }
  return absl::FailedPreconditionError(absl::StrCat(
      path_.string(),
      " was changed or removed while it was in use. Put it back, and run the job again."));
}

absl::StatusOr<std::string> SourceFile::Read(int64_t offset, int64_t size) const {
  std::string bytes(std::clamp<int64_t>(size_ - offset, 0, size), '\0');
  if (scratch_ != nullptr) {
    RETURN_IF_ERROR(scratch_->ReadAt(scratch_offset_ + offset, bytes));
    return bytes;
  }
  ASSIGN_OR_RETURN(const File file, Open());
  RETURN_IF_ERROR(file.ReadAt(offset, bytes));
  return bytes;
}

absl::StatusOr<uint64_t> SourceFile::SampledChecksum(int64_t most_bytes,
                                                     int64_t block_bytes) const {
  ASSIGN_OR_RETURN(const File file, Open());
  const int64_t last = (size_ - 1) / block_bytes;
  const int64_t stride = 1 + size_ / std::max(most_bytes, block_bytes);
  uint64_t sum = size_;
  std::string block;
  for (int64_t index = 0; index < last + stride; index += stride) {
    const int64_t offset = std::min(index, last) * block_bytes;
    block.resize(std::min(block_bytes, size_ - offset));
    RETURN_IF_ERROR(file.ReadAt(offset, block));
    sum = Checksum(block.data(), block.size(), sum);
  }
  return sum;
}

}  // namespace cohort
