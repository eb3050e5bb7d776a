#include "runtime/base/log.h"

#include <array>
#include <cstdio>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "runtime/base/json.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

struct Settings {
  absl::Mutex mutex;
  std::string source ABSL_GUARDED_BY(mutex);
  bool json ABSL_GUARDED_BY(mutex) = false;
};

Settings& LogSettings() {
  static auto* const settings = new Settings;
  return *settings;
}

}  // namespace

void ConfigureLog(std::string source, bool json) {
  Settings& settings = LogSettings();
  absl::MutexLock lock(&settings.mutex);
  settings.source = std::move(source);
  settings.json = json;
}

void Log(LogLevel level, absl::string_view message) {
  constexpr std::array kLevels = {"info", "warning", "error"};
  const char* const level_name = kLevels[static_cast<int>(level)];
  Settings& settings = LogSettings();
  absl::MutexLock lock(&settings.mutex);
  std::string line;
  if (settings.json) {
    line = DumpJson({{"time", absl::FormatTime(absl::Now(), absl::UTCTimeZone())},
                     {"level", level_name},
                     {"source", settings.source},
                     {"message", std::string(message)}});
  } else {
    if (!settings.source.empty()) absl::StrAppend(&line, "[", settings.source, "] ");
    if (level != LogLevel::kInfo) absl::StrAppend(&line, level_name, ": ");
    absl::StrAppend(&line, Hanging(message));
  }
  line = Printable(line) + '\n';
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace cohort
