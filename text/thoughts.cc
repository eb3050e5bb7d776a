#include "text/thoughts.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"

namespace cohort {

const ThoughtMarks* ThoughtOpenedBy(absl::string_view prompt) {
  prompt = absl::StripTrailingAsciiWhitespace(prompt);
  for (const ThoughtMarks& marks : kThoughtMarks) {
    const absl::string_view lead = absl::StripTrailingAsciiWhitespace(marks.lead);
    if (absl::EndsWith(absl::StripSuffix(prompt, lead), marks.open)) return &marks;
  }
  return nullptr;
}

std::optional<ThoughtAndText> SplitThought(absl::string_view answer) {
  for (const ThoughtMarks& marks : kThoughtMarks) {
    const size_t end = answer.find(marks.close);
    if (end == answer.npos) continue;
    absl::string_view thought = absl::StripAsciiWhitespace(answer.substr(0, end));
    if (absl::ConsumePrefix(&thought, marks.open)) {
      absl::ConsumePrefix(&thought, absl::StripTrailingAsciiWhitespace(marks.lead));
    } else if (absl::StrContains(thought, marks.open)) {
      continue;
    }
    return ThoughtAndText{&marks, absl::StripAsciiWhitespace(thought),
                          absl::StripAsciiWhitespace(answer.substr(end + marks.close.size()))};
  }
  return std::nullopt;
}

}  // namespace cohort
