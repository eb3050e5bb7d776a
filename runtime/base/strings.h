#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace cohort {

// Debian builds Abseil with a string_view of its own, which std::string_view does not convert to.
// Cohort's interfaces take absl::string_view; these two cross the border.
inline absl::string_view AbslView(std::string_view text) { return {text.data(), text.size()}; }
inline std::string_view StdView(absl::string_view text) { return {text.data(), text.size()}; }

// 1234567 gives "1,234,567".
std::string WithCommas(int64_t value);

// 1610612736 gives "1.5 GiB".
std::string HumanBytes(int64_t bytes);

// Replaces each maximal invalid sequence with U+FFFD, as Python and Rust do.
std::string ToValidUtf8(absl::string_view bytes);

}  // namespace cohort
