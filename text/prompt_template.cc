#include "text/prompt_template.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {

absl::StatusOr<PromptTemplate> PromptTemplate::Parse(absl::string_view text) {
  const auto wrong = [](const auto&... parts) {
    return InputError("dataset.prompt_template ", parts...);
  };
  if (absl::StrContains(text, "{% ") || absl::StrContains(text, "{%-"))
    return wrong("takes no Jinja statements, only {{ COLUMN }}.");
  PromptTemplate parsed;
  size_t done = 0;
  for (size_t open = text.find("{{"); open != absl::string_view::npos;
       open = text.find("{{", open + 1)) {
    const size_t close = text.find_first_of("{}", open + 2);
    if (close == absl::string_view::npos || text.substr(close, 2) != "}}") continue;
    const absl::string_view name =
        absl::StripAsciiWhitespace(text.substr(open + 2, close - open - 2));
    if (name.empty() || name.find_first_of("|\"'[(") != absl::string_view::npos)
      return wrong("has {{", name, "}}, which is no column's name. Single braces need no escape.");
    parsed.texts_.emplace_back(text.substr(done, open - done));
    parsed.columns_.emplace_back(name);
    done = close + 2;
  }
  parsed.texts_.emplace_back(text.substr(done));
  if (parsed.columns_.empty())
    return wrong("shows no column. Write one in double braces, as in {{ question }}.");
  return parsed;
}

absl::StatusOr<std::string> PromptTemplate::Fill(
    const std::function<Json(const std::string&)>& cell) const {
  std::string text = texts_[0];
  for (size_t i = 0; i < columns_.size(); ++i) {
    const Json value = cell(columns_[i]);
    if (value.is_null() || value.is_binary())
      return InputError("the row has no text in \"", columns_[i],
                        "\", which dataset.prompt_template shows");
    absl::StrAppend(&text, value.is_string() ? value.get<std::string>() : DumpJson(value),
                    texts_[i + 1]);
  }
  return text;
}

}  // namespace cohort
