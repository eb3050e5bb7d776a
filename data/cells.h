#pragma once

#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/json.h"

namespace cohort {

inline const std::string& StringOf(const Json& value) {
  return value.get_ref<const std::string&>();
}

// Null, blank text, no bytes, or a list or struct of nothing else.
bool IsAbsent(const Json& value);

// The start of a string in quotes, or else the value's type.
std::string QuoteCell(const Json& value);

// A row's columns, and which of them have been read. A name is a column's or a dotted path, and
// counts in any case, since a spreadsheet's "Image" must not pass for no image.
class Cells {
 public:
  explicit Cells(Json row);

  // A null cell is there, but is not set.
  bool Has(const std::string& name) const { return Find(row_, name) != nullptr; }
  bool IsSet(const std::string& name) const { return Has(name) && !Find(row_, name)->is_null(); }
  // Null if there is none. Peek does not count as reading, and Take also removes the cell.
  Json Peek(const std::string& name) const { return Has(name) ? *Find(row_, name) : Json(); }
  Json Read(const std::string& name);
  Json Take(const std::string& name);
  // As Peek for a list, which a table's cell gives as JSON. Null for an empty one, or anything
  // else.
  absl::StatusOr<Json> PeekList(const std::string& name) const;

  // As the row came.
  const std::vector<std::string>& names() const { return names_; }
  // The columns that hold something, and have not been read.
  std::vector<std::string> Unread() const;
  Json& rest() { return row_; }

 private:
  static const Json* Find(const Json& object, const std::string& name);

  Json row_;
  std::vector<std::string> names_;
  std::set<std::string> read_;  // In lower case.
};

}  // namespace cohort
