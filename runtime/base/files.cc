#include "runtime/base/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "runtime/base/hash.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {

absl::Status FileError(absl::string_view verb, const fs::path& path, int error_number) {
  const std::string message = absl::StrCat("cannot ", verb, " ", path.string(), ": ",
                                           std::generic_category().message(error_number));
  switch (error_number) {
    case ENOENT:
      return absl::NotFoundError(message);
    case EACCES:
    case EPERM:
    case EROFS:
      return absl::PermissionDeniedError(message);
    case EEXIST:
    case EISDIR:
    case ELOOP:
    case ENAMETOOLONG:
    case ENOTDIR:
      return InputError(message);
    default:
      return Fault(message);
  }
}

absl::StatusOr<File> File::Open(const fs::path& path, int flags, int mode) {
  const int fd = ::open(path.c_str(), flags | O_CLOEXEC, mode);
  if (fd < 0) return FileError("open", path, errno);
  return File(fd, path);
}

File& File::operator=(File&& other) noexcept {
  std::swap(fd_, other.fd_);
  std::swap(path_, other.path_);
  return *this;
}

File::~File() {
  if (fd_ >= 0) ::close(fd_);
}

absl::StatusOr<int64_t> File::Size() const {
  struct stat info{};
  if (::fstat(fd_, &info) != 0) return FileError("examine", path_, errno);
  if (S_ISDIR(info.st_mode)) return FileError("read", path_, EISDIR);
  if (!S_ISREG(info.st_mode)) return InputError(path_.string(), " is not a regular file");
  return info.st_size;
}

absl::Status File::ReadAt(int64_t offset, std::span<char> buffer) const {
  while (!buffer.empty()) {
    const ssize_t count = ::pread(fd_, buffer.data(), buffer.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return FileError("read", path_, errno);
    if (count == 0) return InputError(path_.string(), " ends early, at byte ", WithCommas(offset));
    buffer = buffer.subspan(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::Status File::Write(absl::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(fd_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return FileError("write", path_, errno);
    bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

absl::Status File::Truncate(int64_t size) {
  return ::ftruncate(fd_, size) == 0 ? absl::OkStatus() : FileError("truncate", path_, errno);
}

absl::Status File::Sync() {
  return ::fsync(fd_) == 0 ? absl::OkStatus() : FileError("write", path_, errno);
}

absl::StatusOr<std::string> ReadFile(const fs::path& path, int64_t max_bytes) {
  // O_NONBLOCK keeps a named pipe from blocking the open; Size then refuses it.
  ASSIGN_OR_RETURN(const File file, File::Open(path, O_RDONLY | O_NONBLOCK));
  ASSIGN_OR_RETURN(const int64_t size, file.Size());
  if (size > max_bytes) {
    return InputError(path.string(), " has ", HumanBytes(size), ", over the limit of ",
                      HumanBytes(max_bytes));
  }
  std::string bytes(size, '\0');
  RETURN_IF_ERROR(file.ReadAt(0, bytes));
  return bytes;
}

absl::Status WriteFileAtomically(const fs::path& path, absl::string_view bytes) {
  return FillFileAtomically(path, [&](File& file) { return file.Write(bytes); });
}

absl::Status FillFileAtomically(const fs::path& path,
                                const std::function<absl::Status(File&)>& fill, int mode) {
  const fs::path partial = absl::StrCat(path.string(), ".partial");
  ::unlink(partial.c_str());
  ASSIGN_OR_RETURN(File file, File::Open(partial, O_WRONLY | O_CREAT | O_EXCL, mode));
  absl::Status status = Catching([&] { return fill(file); });
  if (status.ok()) status = file.Sync();
  if (status.ok()) status = RenameDurably(partial, path);
  if (!status.ok()) ::unlink(partial.c_str());
  return status;
}

absl::Status WriteSharedFile(const fs::path& path, absl::string_view bytes) {
  const fs::path draft = absl::StrCat(path.string(), ".", RandomHex(8));
  RETURN_IF_ERROR(WriteFileAtomically(draft, bytes));
  return RenameDurably(draft, path);
}

absl::Status WriteNewFile(const fs::path& path, absl::string_view bytes) {
  if (!IsTaken(path)) return WriteFileAtomically(path, bytes);
  const absl::StatusOr<std::string> present = ReadFile(path, std::ssize(bytes));
  if (present.ok() && *present == bytes) return absl::OkStatus();
  return InputError(path.string(), " exists. Move it away, or choose another place.");
}

absl::Status RenameDurably(const fs::path& from, const fs::path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) return FileError("write", to, errno);
  ASSIGN_OR_RETURN(File folder, File::Open(fs::absolute(to).parent_path(), O_RDONLY | O_DIRECTORY));
  return folder.Sync();
}

absl::Status CreateFolders(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  return error ? FileError("create", path, error.value()) : absl::OkStatus();
}

bool IsFile(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

uint64_t FilesStamp(const fs::path& folder) {
  uint64_t stamp = 0;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (!entry.is_regular_file(ignored)) continue;
    stamp += Checksum(absl::StrCat(entry.path().string(), " ", entry.file_size(ignored), " ",
                                   entry.last_write_time(ignored).time_since_epoch().count()));
  }
  return stamp;
}

bool IsFolder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

bool IsTaken(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

absl::StatusOr<TemporaryFolder> TemporaryFolder::Create(const fs::path& parent) {
  std::string name = parent / "cohort-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) return FileError("create a folder in", parent, errno);
  return TemporaryFolder(name);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  if (!path_.empty()) fs::remove_all(path_, ignored);
}

}  // namespace cohort
