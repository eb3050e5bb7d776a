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

// 1200 and "row" give "1,200 rows".
std::string Counted(int64_t count, absl::string_view noun);

// 1610612736 gives "1.5 GiB".
std::string HumanBytes(int64_t bytes);

// Replaces each maximal invalid sequence with U+FFFD, as Python and Rust do.
std::string ToValidUtf8(absl::string_view bytes);

// Valid UTF-8 that a terminal shows and does not obey: control characters other than line ends and
// tabs become escapes such as \u001b. JSON stays JSON, with the same value.
std::string Printable(absl::string_view text);

// As Printable, for a cell of a table or a part of a line: line ends and tabs are escaped too, and
// so are the marks that turn the direction of what follows.
std::string OneLine(absl::string_view text);

// With each line but the first indented, so that none can pass for a line of its own.
std::string Hanging(absl::string_view text);

// Valid UTF-8. Of a text over `max_bytes`, only that much of its two ends is kept.
std::string KeepEnds(absl::string_view text, size_t max_bytes);

void AppendUtf8(char32_t code, std::string& text);

}  // namespace cohort
