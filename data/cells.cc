#include "data/cells.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

std::string ColumnKey(absl::string_view name) {
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace(name));
}

// The object that holds the named cell, and the cell's place in it.
template <typename Object>
auto PlaceOf(Object& object, const std::string& name)
    -> std::optional<std::pair<Object*, decltype(object.begin())>> {
  if (!object.is_object()) return std::nullopt;
  auto found = object.find(name);
  for (auto it = object.begin(); found == object.end() && it != object.end(); ++it) {
    if (absl::EqualsIgnoreCase(absl::StripAsciiWhitespace(it.key()), name)) found = it;
  }
  if (found != object.end()) return std::pair(&object, found);
  const size_t dot = name.find('.');
  if (dot == std::string::npos || !object.contains(name.substr(0, dot))) return std::nullopt;
  return PlaceOf(object[name.substr(0, dot)], name.substr(dot + 1));
}

}  // namespace

bool IsAbsent(const Json& value) {
  if (value.is_string()) return absl::StripAsciiWhitespace(StringOf(value)).empty();
  if (value.is_binary()) return value.get_binary().empty();
  // An image struct with no bytes and no path is a null one.
  return value.is_object() ? std::ranges::all_of(value, IsAbsent) : value.empty();
}

std::string QuoteCell(const Json& value) {
  return value.is_string() ? DumpJson(StringOf(value).substr(0, 40)) : value.type_name();
}

Cells::Cells(Json row) : row_(std::move(row)) {
  for (auto it = row_.begin(); it != row_.end(); ++it) names_.push_back(it.key());
}

const Json* Cells::Find(const Json& object, const std::string& name) {
  const auto place = PlaceOf(object, name);
  return place ? &*place->second : nullptr;
}

Json Cells::Read(const std::string& name) {
  read_.insert({ColumnKey(name), ColumnKey(name.substr(0, name.find('.')))});
  return Peek(name);
}

Json Cells::Take(const std::string& name) {
  read_.insert(ColumnKey(name.substr(0, name.find('.'))));
  const auto place = PlaceOf(row_, name);
  if (!place) return nullptr;
  Json value = std::move(*place->second);
  place->first->erase(place->second);
  return value;
}

absl::StatusOr<Json> Cells::PeekList(const std::string& name) const {
  Json value = Peek(name);
  if (value.is_string()) {
    const absl::string_view text = absl::StripLeadingAsciiWhitespace(StringOf(value));
    if (absl::StartsWith(text, "[{'") || absl::StartsWith(text, "[['") ||
        absl::StartsWith(text, "[('")) {
      return InputError(
          "'", name,
          "' is written as Python prints it, which is not JSON. Store it with json.dumps.");
    }
    if (absl::StartsWith(text, "[")) {
      absl::StatusOr<Json> list = ParsePythonJson(text);
      if (!list.ok() && (absl::StartsWith(text, "[{") || absl::StartsWith(text, "[[")))
        return WithContext(list.status(), absl::StrCat("the list in '", name, "'"));
      value = std::move(list).value_or(Json());
    }
  }
  return value.is_array() && !value.empty() ? value : Json();
}

std::vector<std::string> Cells::Unread() const {
  std::vector<std::string> unread;
  for (const auto& [name, cell] : row_.items()) {
    if (!read_.contains(ColumnKey(name)) && !IsAbsent(cell)) unread.push_back(name);
  }
  return unread;
}

}  // namespace cohort
