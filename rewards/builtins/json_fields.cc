#include "rewards/builtins/json_fields.h"

#include <optional>

#include "absl/strings/ascii.h"
#include "rewards/columns.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// Parsing an object takes time quadratic in its keys.
constexpr size_t kMaxJsonAnswerBytes = 128 << 10;

// The last JSON object in a text that may also hold prose and code fences.
std::optional<Json> LastObject(absl::string_view text) {
  std::optional<Json> last;
  size_t start = 0;
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (in_string) {
      in_string = text[i] != '"';
      if (text[i] == '\\') ++i;
    } else if (text[i] == '"') {
      in_string = depth > 0;
    } else if (text[i] == '{') {
      if (depth++ == 0) start = i;
    } else if (text[i] == '}' && depth > 0 && --depth == 0 && i - start < kMaxJsonAnswerBytes) {
      if (auto object = ParseJson(text.substr(start, i + 1 - start));
          object.ok() && !(last && object->empty())) {
        last = *std::move(object);
      }
    }
  }
  return last;
}

// A number may be written as text on one side.
bool SameLeaf(const Json& a, const Json& b) {
  if (a.is_number() && b.is_string()) return ParseJson(AsText(b)).value_or(Json()) == a;
  if (a.is_string() && b.is_number()) return SameLeaf(b, a);
  return a == b || absl::StripAsciiWhitespace(AsText(a)) == absl::StripAsciiWhitespace(AsText(b));
}

struct FieldCount {
  int right = 0;
  int total = 0;
};

// Each leaf of `expected` is a field. `given` is null where the answer lacks that part.
void CountFields(const Json& expected, const Json* given, FieldCount& count) {
  if (expected.is_object() && !expected.empty()) {
    for (const auto& item : expected.items()) {
      const bool has = given != nullptr && given->contains(item.key());
      CountFields(item.value(), has ? &(*given)[item.key()] : nullptr, count);
    }
  } else if (expected.is_array() && !expected.empty()) {
    const size_t size = given != nullptr && given->is_array() ? given->size() : 0;
    for (size_t i = 0; i < expected.size(); ++i) {
      CountFields(expected[i], i < size ? &(*given)[i] : nullptr, count);
    }
    if (size > expected.size()) count.total += size - expected.size();
  } else if (expected.is_null()) {
    // It may be padding, so leaving it out earns nothing. Making a value up still costs.
    count.total += given != nullptr && !given->is_null();
  } else {
    ++count.total;
    count.right += given != nullptr && SameLeaf(*given, expected);
  }
}

}  // namespace

absl::StatusOr<Grader> JsonFieldsGrader(const Json& reference) {
  Json expected =
      reference.is_string() ? LastObject(AsText(reference)).value_or(Json()) : reference;
  if (!expected.is_object() || expected.empty()) return InputError("holds no JSON fields");
  return Grader([expected = std::move(expected)](absl::string_view answer) {
    const std::optional<Json> given = LastObject(answer);
    if (!given) return 0.0;
    FieldCount count;
    CountFields(expected, &*given, count);
    return count.total == 0 ? 1.0 : static_cast<double>(count.right) / count.total;
  });
}

}  // namespace cohort
