#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/base/json_fwd.h"

namespace cohort {

// Deeper input is refused, because copying and printing JSON recurse.
inline constexpr int kMaxJsonDepth = 100;

absl::StatusOr<Json> ParseJson(absl::string_view text);

inline constexpr int kMaxObjectKeys = 10'000;
inline constexpr int kMaxRowValues = 10'000'000;

// For a row, as Python writes JSON, and within those two limits. NaN is read as null. Infinities,
// and integers that do not fit in 64 bits, become strings, so that no digit is lost.
absl::StatusOr<Json> ParsePythonJson(absl::string_view text);
// The same for scores. NaN becomes a string too, since null is no score, and wide integers are
// rounded.
absl::StatusOr<Json> ParsePythonScores(absl::string_view text);

// Errors name the file.
absl::StatusOr<Json> ReadJsonFile(const std::filesystem::path& path);

// Never throws: invalid UTF-8 becomes U+FFFD. A negative indent gives one line.
std::string DumpJson(const Json& value, int indent = -1);

}  // namespace cohort
