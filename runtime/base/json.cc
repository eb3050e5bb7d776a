#include "runtime/base/json.h"

#include "runtime/base/files.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

bool NestsTooDeeply(absl::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (in_string) {
      if (c == '\\') ++at;
      if (c == '"') in_string = false;
    } else if (c == '"') {
      in_string = true;
    } else if (c == '[' || c == '{') {
      if (++depth > kMaxJsonDepth) return true;
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
  return false;
}

}  // namespace

absl::StatusOr<Json> ParseJson(absl::string_view text) {
  if (NestsTooDeeply(text))
    return InputError("the JSON nests over ", kMaxJsonDepth, " levels deep");
  try {
    return Json::parse(text.begin(), text.end());
  } catch (const Json::exception& error) {
    // Drops the library's error id, and its quote of the input, which may be private.
    absl::string_view message = error.what();
    message.remove_prefix(message.find("] ") + 2);
    return InputError("invalid JSON: ", message.substr(0, message.find("; last read")));
  }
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
