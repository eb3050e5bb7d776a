#include "cli/stop_signal.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <ctime>

namespace cohort {
namespace {

// `timeout` and some launchers signal both the process and its group, which is one request.
constexpr int64_t kSameRequestMs = 100;

std::atomic<int64_t> first_signal_ms = -1;

void OnStopSignal(int signal) {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  const int64_t now_ms = time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
  int64_t first_ms = -1;
  if (first_signal_ms.compare_exchange_strong(first_ms, now_ms)) return;
  if (now_ms - first_ms > kSameRequestMs) _exit(128 + signal);
}

void Handle(int signal, void (*handler)(int)) {
  struct sigaction action = {};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  sigaction(signal, &action, nullptr);
}

}  // namespace

std::function<bool()> StopOnSignal() {
  Handle(SIGINT, OnStopSignal);
  Handle(SIGTERM, OnStopSignal);
  struct sigaction hangup = {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) Handle(SIGHUP, OnStopSignal);  // nohup ignores it.
  // Unlike SIG_IGN, a handler is not inherited by child programs.
  Handle(SIGPIPE, [](int) {});
  return [] { return first_signal_ms.load() >= 0; };
}

}  // namespace cohort
