#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace re2 {
class RE2;
}

namespace cohort {

// A user's regular expression. RE2 matches in time linear in the text, whatever the model wrote.
// A dot also matches a line break. Thread-safe.
class Pattern {
 public:
  static absl::StatusOr<Pattern> Compile(absl::string_view pattern);

  // The first match's first group, or all of the match if the pattern has no group.
  std::optional<absl::string_view> Find(absl::string_view text) const;

 private:
  std::shared_ptr<const re2::RE2> regex_;
};

}  // namespace cohort
