#pragma once

#include <string>

#include "absl/strings/str_cat.h"

namespace cohort {

enum class LogLevel { kInfo, kWarning, kError };

// Names this process in its log lines, as in "worker 1". With `json`, each line is one object.
void ConfigureLog(std::string source, bool json);

// Writes one line to standard error. Thread-safe. Never pass secrets or the contents of rows.
void Log(LogLevel level, absl::string_view message);

template <typename... Parts>
void LogInfo(const Parts&... parts) {
  Log(LogLevel::kInfo, absl::StrCat(parts...));
}

template <typename... Parts>
void LogWarning(const Parts&... parts) {
  Log(LogLevel::kWarning, absl::StrCat(parts...));
}

template <typename... Parts>
void LogError(const Parts&... parts) {
  Log(LogLevel::kError, absl::StrCat(parts...));
}

}  // namespace cohort
