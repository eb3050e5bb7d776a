#include "runtime/base/json.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

enum class Dialect { kJson, kPythonRow, kPythonScores };

// The index just past the string whose opening quote is at `at`.
size_t SkipString(absl::string_view text, size_t at) {
  while ((at = text.find('"', at + 1)) != absl::string_view::npos) {
    size_t backslashes = 0;
    while (text[at - 1 - backslashes] == '\\') ++backslashes;
    if (backslashes % 2 == 0) return at + 1;
  }
  return text.size();
}

bool IsWordCharacter(char c) { return absl::ascii_isalnum(c) || c == '-' || c == '+' || c == '.'; }

// What to put in place of a bare word that the parser would refuse or round. Empty for any other.
std::string Replacement(absl::string_view word, Dialect dialect) {
  const bool row = dialect == Dialect::kPythonRow;
  if (word == "NaN") return row ? "null" : R"("NaN")";
  const absl::string_view magnitude = absl::StripPrefix(word, "-");
  int64_t as_signed = 0;
  uint64_t as_unsigned = 0;
  const bool too_wide =
      row && magnitude.size() >= 19 && std::ranges::all_of(magnitude, absl::ascii_isdigit) &&
      !absl::SimpleAtoi(word, &as_signed) && !absl::SimpleAtoi(word, &as_unsigned);
  return too_wide || magnitude == "Infinity" ? absl::StrCat("\"", word, "\"") : "";
}

// Applies the limits, which the parser cannot. Returns Python's text with its replacements, or
// nothing if it needs none.
absl::StatusOr<std::string> Prepare(absl::string_view text, Dialect dialect) {
  std::string rewritten;
  size_t copied = 0;
  std::vector<int> keys = {0};  // So far, in each open object or array.
  int values = 0;
  for (size_t at = 0; at < text.size();) {
    const char c = text[at];
    if (c == '"') {
      at = SkipString(text, at);
    } else if (dialect != Dialect::kJson && IsWordCharacter(c)) {
      const size_t begin = at;
      while (at < text.size() && IsWordCharacter(text[at])) ++at;
      const std::string replacement = Replacement(text.substr(begin, at - begin), dialect);
      if (replacement.empty()) continue;
      absl::StrAppend(&rewritten, text.substr(copied, begin - copied), replacement);
      copied = at;
    } else {
      ++at;
      if (c == '{' || c == '[') keys.push_back(0);
      if ((c == '}' || c == ']') && keys.size() > 1) keys.pop_back();
      if (keys.size() > kMaxJsonDepth + 1)
        return InputError("the JSON nests over ", kMaxJsonDepth, " levels deep");
      if (dialect == Dialect::kJson) continue;
      if (c == ':' && ++keys.back() > kMaxObjectKeys)
        return InputError("an object has over ", WithCommas(kMaxObjectKeys), " keys");
      if ((c == ',' || c == '[') && ++values > kMaxRowValues)
        return InputError("the row has over ", WithCommas(kMaxRowValues), " values");
    }
  }
  if (copied > 0) absl::StrAppend(&rewritten, text.substr(copied));
  return rewritten;
}

absl::StatusOr<Json> Parse(absl::string_view text, Dialect dialect) {
  ASSIGN_OR_RETURN(const std::string rewritten, Prepare(text, dialect));
  if (!rewritten.empty()) text = rewritten;
  try {
    return Json::parse(text.begin(), text.end());
  } catch (const Json::exception& error) {
    // Drops the library's error id, and its quote of the input, which may be private.
    absl::string_view message = error.what();
    message.remove_prefix(message.find("] ") + 2);
    return InputError("invalid JSON: ", message.substr(0, message.find("; last read")));
  }
}

}  // namespace

absl::StatusOr<Json> ParseJson(absl::string_view text) { return Parse(text, Dialect::kJson); }

absl::StatusOr<Json> ParsePythonJson(absl::string_view text) {
  return Parse(text, Dialect::kPythonRow);
}

absl::StatusOr<Json> ParsePythonScores(absl::string_view text) {
  return Parse(text, Dialect::kPythonScores);
}

absl::StatusOr<Json> ReadJsonFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  absl::StatusOr<Json> value = ParseJson(text);
  if (!value.ok()) return WithContext(value.status(), path.string());
  return value;
}

std::string DumpJson(const Json& value, int indent) {
  return value.dump(indent, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

}  // namespace cohort
