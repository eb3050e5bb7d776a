#pragma once

#include <optional>
#include <string>

#include "absl/strings/string_view.h"
#include "runtime/base/json_fwd.h"

// The values that models write in calls. An integer beyond 64 bits is held as a binary value of its
// digits, which only ExactJson can print.
namespace cohort {

// What Gemma 4 puts around a text, in which nothing is escaped.
inline constexpr absl::string_view kGemmaQuote = "<|\"|>";

// Takes a value from the front of `text`, as JSON, Python or Gemma 4 writes it. Where there is
// none, `text` stays as it was.
std::optional<Json> TakeLiteral(absl::string_view& text);
// The same for JSON alone.
std::optional<Json> TakeJsonLiteral(absl::string_view& text);

std::string ExactJson(const Json& value);

}  // namespace cohort
