#include "model/hub/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "runtime/base/hash.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"

namespace cohort::hub {
namespace {

// Some versions of Python's filelock delete the file as they release it.
bool IsStillLinked(const File& file) {
  struct stat info{};
  return ::fstat(file.fd(), &info) != 0 || info.st_nlink > 0;
}

}  // namespace

bool IsHash(absl::string_view text, size_t digits) {
  return text.size() == digits &&
         text.find_first_not_of("0123456789abcdef") == absl::string_view::npos;
}

bool IsPlainName(const std::string& name, size_t most) {
  const std::vector<absl::string_view> words = absl::StrSplit(name, '/');
  return words.size() <= most && std::ranges::all_of(words, [](absl::string_view word) {
           return !word.empty() && word.size() <= 128 && word.front() != '.' &&
                  std::ranges::all_of(word, [](char c) {
                    return absl::ascii_isalnum(c) || absl::StrContains("-_.+", c);
                  });
         });
}

Cache::Cache(const fs::path& root, const Repository& repository)
    : folder_(fs::absolute(root) /
              (repository.kind + "s--" + absl::StrReplaceAll(repository.id, {{"/", "--"}}))),
      locks_(folder_.parent_path() / ".locks" / folder_.filename()) {}

std::optional<std::string> Cache::ReadRef(const std::string& revision) const {
  if (IsHash(revision)) return revision;
  const std::string commit = ReadFile(folder_ / "refs" / revision, 64).value_or("").substr(0, 40);
  return IsHash(commit) ? std::optional(commit) : std::nullopt;
}

absl::Status Cache::WriteRef(const std::string& revision, const std::string& commit) const {
  if (ReadRef(revision) == commit) return absl::OkStatus();
  const fs::path path = folder_ / "refs" / revision;
  RETURN_IF_ERROR(CreateFolders(path.parent_path()));
  return WriteSharedFile(path, commit);
}

bool Cache::IsKnownAbsent(const std::string& commit, const std::string& file) const {
  return IsFile(folder_ / ".no_exist" / commit / file);
}

absl::Status Cache::MarkAbsent(const std::string& commit, const std::string& file) const {
  const fs::path path = folder_ / ".no_exist" / commit / file;
  RETURN_IF_ERROR(CreateFolders(path.parent_path()));
  return File::Open(path, O_RDONLY | O_CREAT).status();
}

fs::file_time_type Cache::LastWrite(const std::string& etag) const {
  auto latest = fs::file_time_type::min();
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_ / "blobs", ignored)) {
    if (entry.path().filename().string().starts_with(etag)) {
      latest = std::max(latest, entry.last_write_time(ignored));
    }
  }
  return latest;
}

absl::StatusOr<File> Cache::LockBlob(const std::string& etag, absl::Duration patience,
                                     const std::function<bool()>& cancelled) const {
  RETURN_IF_ERROR(CreateFolders(locks_));
  RETURN_IF_ERROR(CreateFolders(folder_ / "blobs"));
  const fs::path path = locks_ / (etag + ".lock");
  fs::file_time_type last_write = LastWrite(etag);
  absl::Time deadline = absl::Now() + patience;
  for (int attempt = 0; !cancelled(); ++attempt) {
    ASSIGN_OR_RETURN(File lock, File::Open(path, O_RDWR | O_CREAT));
    // Some cluster file systems have no locks. A download's size and hash are checked anyway.
    const bool busy = ::flock(lock.fd(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (!busy && IsStillLinked(lock)) return lock;
    if (attempt == 10) LogInfo("waiting for another download, which holds ", path.string());
    if (const auto write = LastWrite(etag); std::exchange(last_write, write) != write) {
      deadline = absl::Now() + patience;
    }
    if (absl::Now() > deadline) {
      return Fault("another process holds ", path.string(), " and has downloaded nothing for ",
                   absl::FormatDuration(patience));
    }
    absl::SleepFor(absl::Milliseconds(100));
  }
  return absl::CancelledError("the download was cancelled");
}

absl::Status Cache::Link(const std::string& commit, const std::string& file,
                         const std::string& etag) const {
  const fs::path link = Snapshot(commit) / file;
  if (IsFile(link)) return absl::OkStatus();
  RETURN_IF_ERROR(CreateFolders(link.parent_path()));
  std::error_code error;
  // The link may dangle, or another process may have made it just now and be about to follow it.
  const fs::path draft = absl::StrCat(link.string(), ".", RandomHex(8));
  fs::create_symlink(Blob(etag).lexically_relative(link.parent_path()), draft, error);
  return error ? FileError("create the link", link, error.value()) : RenameDurably(draft, link);
}

}  // namespace cohort::hub
