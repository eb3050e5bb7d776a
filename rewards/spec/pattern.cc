#include "rewards/spec/pattern.h"

#include <re2/re2.h>

#include <algorithm>

#include "runtime/base/status.h"

namespace cohort {

absl::StatusOr<Pattern> Pattern::Compile(absl::string_view pattern) {
  re2::RE2::Options options;
  options.set_dot_nl(true);
  options.set_log_errors(false);
  Pattern result;
  result.regex_ = std::make_shared<re2::RE2>(std::string(pattern), options);
  if (!result.regex_->ok()) {
    return InputError("pattern is no regular expression (", result.regex_->error(),
                      "). The syntax is RE2's, which has no look-around or back-references; use a "
                      "Python reward for those.");
  }
  return result;
}

std::optional<absl::string_view> Pattern::Find(absl::string_view text) const {
  re2::StringPiece groups[2];
  const int wanted = std::min(regex_->NumberOfCapturingGroups(), 1);
  if (!regex_->Match(re2::StringPiece(text.data(), text.size()), 0, text.size(),
                     re2::RE2::UNANCHORED, groups, wanted + 1)) {
    return std::nullopt;
  }
  return absl::string_view(groups[wanted].data(), groups[wanted].size());
}

}  // namespace cohort
