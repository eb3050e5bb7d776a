#include "runtime/base/subprocess.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "runtime/base/files.h"

namespace cohort {
namespace {

thread_local int threads_stderr_fd = -1;

std::vector<std::string> MergedEnvironment(const std::map<std::string, std::string>& added) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    std::string text = *entry;
    if (!added.contains(text.substr(0, text.find('=')))) entries.push_back(std::move(text));
  }
  for (const auto& [name, value] : added) entries.push_back(absl::StrCat(name, "=", value));
  return entries;
}

std::vector<char*> NullTerminated(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

Subprocess::ErrorsTo::ErrorsTo(int fd) : before_(std::exchange(threads_stderr_fd, fd)) {}
Subprocess::ErrorsTo::~ErrorsTo() { threads_stderr_fd = before_; }

absl::StatusOr<std::unique_ptr<Subprocess>> Subprocess::Start(const Options& options) {
  const std::vector<std::string> environment = MergedEnvironment(options.environment);
  const std::vector<char*> argv = NullTerminated(options.arguments);
  const std::vector<char*> envp = NullTerminated(environment);
  const int stderr_fd = options.stderr_fd >= 0 ? options.stderr_fd : threads_stderr_fd;
  int report[2];  // Closed by a successful exec; otherwise it carries errno.
  if (::pipe2(report, O_CLOEXEC) != 0) return FileError("start", argv[0], errno);
  const pid_t parent = ::getpid();
  const pid_t pid = ::fork();
  int error = pid < 0 ? errno : 0;
  if (pid == 0) {
    ::setpgid(0, 0);
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != parent) ::_exit(1);
    sigset_t none;
    sigemptyset(&none);
    ::sigprocmask(SIG_SETMASK, &none, nullptr);
    ::signal(SIGTTOU, SIG_IGN);  // A background group may still write to the terminal.
    ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    if (options.stdout_fd >= 0) ::dup2(options.stdout_fd, STDOUT_FILENO);
    if (stderr_fd >= 0) ::dup2(stderr_fd, STDERR_FILENO);
    ::execvpe(argv[0], argv.data(), envp.data());
    error = errno;
    ::_exit(::write(report[1], &error, sizeof(error)) < 0 ? 126 : 127);
  }
  ::close(report[1]);
  while (pid > 0 && ::read(report[0], &error, sizeof(error)) < 0 && errno == EINTR) {
  }
  ::close(report[0]);
  std::unique_ptr<Subprocess> child(pid > 0 ? new Subprocess(pid) : nullptr);
  if (error != 0) return FileError("start", argv[0], error);
  return child;
}

Subprocess::~Subprocess() { Stop(absl::ZeroDuration()); }

std::optional<int> Subprocess::Wait(absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  while (!exit_code_) {
    int status = 0;
    const pid_t ended = ::waitpid(pid_, &status, WNOHANG);
    if (ended == pid_) {
      exit_code_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    } else if (ended < 0 && errno == ECHILD) {
      exit_code_ = 1;  // SIGCHLD is ignored, so the code is lost.
    } else if (absl::Now() >= deadline) {
      break;
    } else {
      absl::SleepFor(absl::Milliseconds(5));
    }
  }
  return exit_code_;
}

void Subprocess::Stop(absl::Duration grace) {
  if (exit_code_) return;
  ::kill(pid_, SIGTERM);
  if (Wait(grace)) return;
  ::kill(-pid_, SIGKILL);
  Wait(absl::Seconds(30));
}

}  // namespace cohort
