#include "data/row_rules.h"

#include "absl/strings/match.h"
#include "data/job_rows.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"

namespace cohort {

absl::StatusOr<std::string> ChangeSinceFirstRules(const PromptSource& rows, const v1::JobSpec& spec,
                                                  const fs::path& model_folder,
                                                  const std::function<bool()>& cancelled) {
  constexpr const char* kSince = "the run began before release 0.3.0, which ";
  ASSIGN_OR_RETURN(const std::string json, ReadFile(model_folder / "tokenizer.json"));
  ASSIGN_OR_RETURN(const auto alone, Tokenizer::Parse(json));
  ASSIGN_OR_RETURN(const auto whole, Tokenizer::Load(model_folder));
  if (alone->size() != whole->size())
    return absl::StrCat(kSince, "adds the tokens that only tokenizer_config.json lists");
  for (int64_t row = 0; row < rows.size(); ++row) {
    if (cancelled()) return absl::CancelledError("stopped while reading the rows");
    const absl::StatusOr<v1::Prompt> prompt = rows.PeekInPass(row);
    if (prompt.ok() && !prompt->new_rule().empty())
      return absl::StrCat(kSince, "reads ", rows.Locate(row),
                          " in another way: ", prompt->new_rule());
    if (!prompt.ok() && !absl::IsInvalidArgument(prompt.status())) return prompt.status();
    // The new refusals all name a message. Unless it is skipped, a bad row stops the run anyway.
    if (SkipsBadRows(spec) && absl::StrContains(prompt.status().message(), " message "))
      return absl::StrCat(kSince, "skips ", prompt.status().message());
  }
  return "";
}

}  // namespace cohort
