#include "rewards/columns.h"

#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

const Json* Child(const Json& parent, const std::string& key) {
  size_t index = 0;
  if (parent.is_array() && absl::SimpleAtoi(key, &index) && index < parent.size()) {
    return &parent[index];
  }
  if (!parent.is_object()) return nullptr;
  auto found = parent.find(key);
  for (auto it = parent.begin(); found == parent.end() && it != parent.end(); ++it) {
    if (absl::EqualsIgnoreCase(it.key(), key)) found = it;
  }
  return found == parent.end() ? nullptr : &*found;
}

std::string Keys(const Json& object) {
  std::vector<std::string> keys;
  if (object.is_object()) {
    for (const auto& item : object.items()) keys.push_back(item.key());
  }
  return keys.empty() ? "none" : absl::StrJoin(keys, ", ");
}

}  // namespace

absl::StatusOr<Json> FindColumn(const v1::Prompt& prompt, absl::string_view path) {
  const auto parse = [](const std::string& json) { return ParseJson(json.empty() ? "{}" : json); };
  ASSIGN_OR_RETURN(const Json columns, parse(prompt.columns_json()));
  const Json* value = Child(columns, std::string(path));  // A column's own name may hold a dot.
  if (value != nullptr) return *value;
  ASSIGN_OR_RETURN(const Json own, parse(prompt.prompt_column_json()));
  value = Child(own, std::string(path));
  if (value == nullptr) {
    value = &columns;
    for (absl::string_view key : absl::StrSplit(path, '.')) {
      const Json* const child = Child(*value, std::string(key));
      if (child == nullptr) {
        return InputError("the row has no column \"", path, "\" (beside \"", key, "\" it has ",
                          Keys(*value), "). Set the reward's column.");
      }
      value = child;
    }
  }
  return *value;
}

absl::StatusOr<Json> ReadColumn(const v1::Prompt& prompt, absl::string_view path) {
  ASSIGN_OR_RETURN(Json value, FindColumn(prompt, path));
  if (value.is_null()) return InputError("the row's column \"", path, "\" is null.");
  return value;
}

std::string AsText(const Json& value) {
  return value.is_string() ? value.get<std::string>() : DumpJson(value);
}

}  // namespace cohort
