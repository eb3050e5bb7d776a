#include "data/as_text.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "data/cells.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "text/thoughts.h"

namespace cohort {

absl::StatusOr<std::string> ChooseDivider(std::initializer_list<absl::string_view> texts) {
  for (char32_t code = 0xFDD0; code <= 0xFDEF; ++code) {
    std::string divider;
    AppendUtf8(code, divider);
    const auto has_it = [&](absl::string_view text) { return absl::StrContains(text, divider); };
    if (std::ranges::none_of(texts, has_it)) return divider;
  }
  return InputError("the row has all the noncharacters from U+FDD0 to U+FDEF, which are no text");
}

Json KeptAsText(const Json& value, const Tokenizer& tokenizer, const std::string& divider) {
  const auto divide = [&](const std::string& text) {
    return tokenizer.DivideControlTokens(text, divider);
  };
  if (!value.is_structured()) return value.is_string() ? Json(divide(value)) : value;
  Json result = value.is_array() ? Json::array() : Json::object();
  for (const auto& [key, item] : value.items()) {
    Json& place = value.is_array() ? result.emplace_back() : result[divide(key)];
    place = KeptAsText(item, tokenizer, divider);
  }
  return result;
}

Json MessagesAsText(const Json& messages, const Tokenizer& tokenizer, const std::string& divider) {
  Json kept = KeptAsText(messages, tokenizer, divider);
  for (Json& message : kept) {
    Json& content = message["content"];
    if (message["role"] != "assistant" || !content.is_string() ||
        !absl::StrContains(StringOf(content), divider))
      continue;
    for (const ThoughtMarks& marks : kThoughtMarks) {
      for (const absl::string_view mark : {marks.open, marks.close})
        content = absl::StrReplaceAll(StringOf(content),
                                      {{tokenizer.DivideControlTokens(mark, divider), mark}});
    }
  }
  return kept;
}

}  // namespace cohort
