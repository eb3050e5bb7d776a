#include "rewards/remote/python_server.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "runtime/base/files.h"
#include "runtime/base/hash.h"
#include "runtime/base/host.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// A reward may load a model as it is imported. The server's own limit on that is a little shorter.
constexpr absl::Duration kStartTimeout = absl::Minutes(11);

// Raise it, here and in reward_server.py, when either side comes to need more of the other.
constexpr int kPythonProtocol = 1;

// It takes the working folder off the module path, where a stray grpc.py would shadow the real one.
constexpr char kBootstrap[] = R"(import sys
sys.path[:] = [folder for folder in sys.path if folder]
try:
    from cohort.reward_server import main
except ImportError as error:
    print("cohort-reward-missing", error, flush=True)
    sys.exit(2)
sys.exit(main())
)";

// The python/ folder of the source tree, bundle or installation that this program runs from.
std::string PackageFolder() {
  std::error_code ignored;
  fs::path folder = fs::read_symlink("/proc/self/exe", ignored);
  for (int level = 0; level < 3; ++level) {
    folder = folder.parent_path();
    for (const char* const package : {"python", "share/cohort/python"}) {
      if (IsFile(folder / package / "pyproject.toml")) return folder / package;
    }
  }
  return "COHORT_SOURCE_FOLDER/python";
}

absl::Status OtherPackage(const std::string& python) {
  return InputError(python, " has the Cohort package of another release. Install this one's with: ",
                    InstallCommand(python));
}

PythonServer::Function ToFunction(const Json& said, int port) {
  PythonServer::Function function = {port, said.at("needs"), said.at("takes_images"),
                                     said.at("needs_images"),
                                     Checksum(said.at("code").get<std::string>())};
  const Json rewards = said.value("rewards", Json::object());
  for (const auto& [name, reward] : rewards.items())
    function.rewards[name] = ToFunction(reward, port);
  return function;
}

}  // namespace

std::string ChoosePython(const std::string& given) {
  return given.empty() ? EnvironmentVariable({"COHORT_PYTHON"}, "python3") : given;
}

std::string InstallCommand(const std::string& python) {
  return python + " -m pip install " + PackageFolder();
}

absl::StatusOr<std::unique_ptr<PythonServer>> PythonServer::Start(const Code& code,
                                                                  const Options& options) {
  int pipe[2];
  if (::pipe2(pipe, O_CLOEXEC) != 0) return FileError("start", options.python, errno);
  std::unique_ptr<PythonServer> server(new PythonServer());
  server->python_ = options.python;
  server->output_fd_ = pipe[0];
  std::vector<std::string> arguments = {options.python,
                                        "-c",
                                        kBootstrap,
                                        "--announce",
                                        absl::StrCat("--listen=", options.listen_host, ":0"),
                                        absl::StrCat("--processes=", code.processes),
                                        absl::StrCat("--timeout-seconds=", code.timeout_seconds)};
  if (code.episodes) arguments.emplace_back("--episodes");
  arguments.insert(arguments.end(), {"--", code.target});
  auto process = Subprocess::Start({
      .arguments = std::move(arguments),
      .environment = {{"COHORT_REWARD_TOKEN", options.token},
                      {"COHORT_REWARD_TLS", options.tls.certificate + options.tls.key}},
      .stdout_fd = pipe[1],
  });
  ::close(pipe[1]);
  if (!process.ok()) {
    return absl::Status(process.status().code(),
                        absl::StrCat(process.status().message(),
                                     ". Name your Python with --python or COHORT_PYTHON."));
  }
  server->process_ = *std::move(process);
  return server;
}

PythonServer::~PythonServer() {
  if (process_ != nullptr) process_->Stop(absl::Seconds(5));
  ::close(output_fd_);
}

absl::StatusOr<PythonServer::Function> PythonServer::Await(const std::function<bool()>& cancelled) {
  const absl::Time deadline = absl::Now() + kStartTimeout;
  std::string output;
  while (absl::Now() < deadline) {
    if (cancelled()) return absl::CancelledError("stopped");
    pollfd waiter = {.fd = output_fd_, .events = POLLIN};
    if (::poll(&waiter, 1, /*timeout=*/50) <= 0) continue;
    char bytes[4096];
    const ssize_t size = ::read(output_fd_, bytes, sizeof(bytes));
    if (size <= 0) return ExplainExit();
    output.append(bytes, size);
    // Other lines may come from a script that wraps the interpreter.
    for (size_t end; (end = output.find('\n')) != std::string::npos; output.erase(0, end + 1)) {
      absl::string_view line(output.data(), end);
      if (absl::ConsumePrefix(&line, "cohort-reward-ready ")) {
        ASSIGN_OR_RETURN(const Json said, ParseJson(line));
        if (said.value("protocol", 0) != kPythonProtocol) return OtherPackage(python_);
        return ToFunction(said, said.at("port"));
      }
      if (absl::StartsWith(line, "cohort-reward-port ")) return OtherPackage(python_);
      if (absl::ConsumePrefix(&line, "cohort-reward-error ")) return InputError(line);
      if (absl::ConsumePrefix(&line, "cohort-reward-missing ")) {
        return InputError(python_, " cannot import Cohort's Python package (", line,
                          "). Install it with: ", InstallCommand(python_));
      }
    }
  }
  return Fault("its server did not start within ", absl::FormatDuration(kStartTimeout));
}

absl::Status PythonServer::ExplainExit() {
  const std::optional<int> code = process_->Wait(absl::Seconds(5));
  const std::string message = absl::StrCat(python_, " ended with code ", code.value_or(-1),
                                           " before its server started. It must be Python 3.10 or "
                                           "newer, with this release of Cohort's package.");
  return code.value_or(0) > 128 ? Fault(message) : InputError(message);
}

}  // namespace cohort
