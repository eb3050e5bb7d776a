// Usage: hub_probe MODEL [REVISION [config]]. Prints the folder and the commit. SIGINT cancels.

#include <atomic>
#include <csignal>
#include <cstdio>

#include "model/hub/hub.h"
#include "runtime/base/status.h"

int main(int argc, char** argv) {
  static std::atomic<bool> interrupted = false;
  std::signal(SIGINT, [](int) { interrupted = true; });
  const auto found = cohort::FindModel(argv[1], {.revision = argc > 2 ? argv[2] : "",
                                                 .weights = argc <= 3,
                                                 .cancelled = [] { return interrupted.load(); }});
  if (found.ok()) {
    std::printf("%s\n%s\n", found->path.c_str(), found->commit.c_str());
  } else {
    std::fprintf(stderr, "%s\n", found.status().ToString().c_str());
  }
  return cohort::ExitCode(found.status());
}
