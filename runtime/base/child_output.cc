#include "runtime/base/child_output.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "runtime/base/files.h"
#include "runtime/base/strings.h"

namespace cohort {

absl::StatusOr<std::unique_ptr<ChildOutput>> ChildOutput::Open() {
  int ends[2];
  if (::pipe2(ends, O_CLOEXEC) != 0) return FileError("open", "a pipe", errno);
  ::fcntl(ends[0], F_SETFL, O_NONBLOCK);
  return std::unique_ptr<ChildOutput>(new ChildOutput(ends[0], ends[1]));
}

ChildOutput::ChildOutput(int read_fd, int write_fd)
    : read_fd_(read_fd), write_fd_(write_fd), reader_([this](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          pollfd waiter = {.fd = read_fd_, .events = POLLIN};
          if (::poll(&waiter, 1, /*timeout=*/200) <= 0) continue;
          const absl::MutexLock lock(&mutex_);
          Drain();
        }
      }) {}

ChildOutput::~ChildOutput() {
  reader_.request_stop();
  ::close(write_fd_);  // Which wakes the reader, unless a child is left.
  reader_.join();
  ::close(read_fd_);
}

void ChildOutput::Drain() {
  constexpr size_t kMostKept = 16 << 10;
  char bytes[1 << 16];  // As much as a pipe holds.
  const ssize_t size = ::read(read_fd_, bytes, sizeof(bytes));
  if (size > 0) text_.append(bytes, size);
  if (text_.size() > kMostKept) text_ = KeepEnds(text_, kMostKept);
}

std::string ChildOutput::Take() {
  const absl::MutexLock lock(&mutex_);
  Drain();
  return ToValidUtf8(std::exchange(text_, {}));
}

}  // namespace cohort
