#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/json_fwd.h"

namespace cohort {

// A text with {{ COLUMN }} for some of a row's cells. All other braces are text, as is all in a
// cell.
class PromptTemplate {
 public:
  static absl::StatusOr<PromptTemplate> Parse(absl::string_view text);

  const std::vector<std::string>& columns() const { return columns_; }
  // `cell` gives a column's value, or null. One that is not text is shown as JSON.
  absl::StatusOr<std::string> Fill(const std::function<Json(const std::string&)>& cell) const;

 private:
  std::vector<std::string> texts_;  // Before, between and after the columns.
  std::vector<std::string> columns_;
};

}  // namespace cohort
