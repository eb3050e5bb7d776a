#include "columnar/unpacker.h"

#include <arrow/io/compressed.h>
#include <arrow/io/file.h>
#include <arrow/memory_pool.h>
#include <arrow/util/compression.h>

#include "columnar/arrow_rows.h"
#include "data/readers/scratch_file.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

// Text shrinks about tenfold. These keep a small file from filling the disk.
constexpr int64_t kMostUnpackedRatio = 200;
constexpr int64_t kUnpackedBytesAlwaysAllowed = int64_t{1} << 28;

absl::Status NoRoomToUnpack(const absl::Status& cause) {
  return Fault("a compressed file takes as much scratch space as its text: ", cause.message());
}

}  // namespace

absl::StatusOr<SourceFile> Unpacker::Unpack(SourceFile file) {
  ASSIGN_OR_RETURN(const std::string head, file.Read(0, 4));
  const bool is_gzip = head.starts_with("\x1F\x8B");
  if (scratch_ == nullptr) {
    absl::StatusOr<File> scratch = OpenScratchFile(scratch_folder_);
    if (!scratch.ok()) return NoRoomToUnpack(scratch.status());
    scratch_ = std::make_shared<File>(*std::move(scratch));
  }
  ASSIGN_OR_RETURN(const int64_t offset, scratch_->Size());
  arrow::MemoryPool* const pool = arrow::system_memory_pool();
  const auto codec = OrThrow(
      arrow::util::Codec::Create(is_gzip ? arrow::Compression::GZIP : arrow::Compression::ZSTD));
  const auto stream = OrThrow(arrow::io::CompressedInputStream::Make(
      codec.get(), OrThrow(arrow::io::ReadableFile::Open(file.path(), pool)), pool));
  const int64_t most = std::max(kUnpackedBytesAlwaysAllowed, kMostUnpackedRatio * file.size());
  std::string chunk(1 << 20, '\0');
  for (int64_t size = 0; size <= most;) {
    const arrow::Result<int64_t> read = stream->Read(std::ssize(chunk), chunk.data());
    if (!read.ok()) return InputError("it is damaged or cut short (", read.status().message(), ")");
    if (*read == 0) return file.Unpacked(scratch_, offset, size);
    const absl::Status written = scratch_->Write(absl::string_view(chunk.data(), *read));
    if (!written.ok()) return NoRoomToUnpack(written);
    size += *read;
  }
  return InputError("it unpacks to over ", HumanBytes(most), ", which is ", kMostUnpackedRatio,
                    " times its size or more. If that is right, decompress it.");
}

}  // namespace cohort
