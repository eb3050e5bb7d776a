#include "rewards/builtins/builtins.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "rewards/builtins/edit_distance.h"
#include "rewards/builtins/final_number.h"
#include "rewards/builtins/latex.h"
#include "rewards/columns.h"
#include "rewards/spec/pattern.h"
#include "runtime/base/hash.h"
#include "runtime/base/json.h"
#include "runtime/base/random.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// Parsing an object takes time quadratic in its keys.
constexpr size_t kMaxJsonAnswerBytes = 128 << 10;

// Scores an answer, from 0 to 1, against the reference that it was made for.
using Grader = std::function<double(absl::string_view answer)>;

absl::string_view Trim(absl::string_view text) { return absl::StripAsciiWhitespace(text); }

bool OpensThought(absl::string_view prompt) { return absl::EndsWith(Trim(prompt), "<think>"); }

// Drafts within the reasoning are not the answer, and a thought that is never closed has none.
absl::string_view AfterThinking(absl::string_view prompt, absl::string_view text) {
  const size_t end = text.rfind("</think>");
  if (end == absl::string_view::npos && OpensThought(prompt)) return {};
  if (end != absl::string_view::npos) text.remove_prefix(end + 8);
  return text.substr(0, text.find("<think>"));
}

// The last JSON object in a text that may also hold prose and code fences.
std::optional<Json> LastObject(absl::string_view text) {
  std::optional<Json> last;
  size_t start = 0;
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (in_string) {
      in_string = text[i] != '"';
      if (text[i] == '\\') ++i;
    } else if (text[i] == '"') {
      in_string = depth > 0;
    } else if (text[i] == '{') {
      if (depth++ == 0) start = i;
    } else if (text[i] == '}' && depth > 0 && --depth == 0 && i - start < kMaxJsonAnswerBytes) {
      if (auto object = ParseJson(text.substr(start, i + 1 - start)); object.ok()) {
        last = *std::move(object);
      }
    }
  }
  return last;
}

struct FieldCount {
  int right = 0;
  int total = 0;
};

// Each leaf of `expected` is a field. `given` is null where the answer lacks that part.
void CountFields(const Json& expected, const Json* given, FieldCount& count) {
  if (expected.is_object() && !expected.empty()) {
    for (const auto& item : expected.items()) {
      const bool has = given != nullptr && given->contains(item.key());
      CountFields(item.value(), has ? &(*given)[item.key()] : nullptr, count);
    }
  } else if (expected.is_array() && !expected.empty()) {
    const size_t size = given != nullptr && given->is_array() ? given->size() : 0;
    for (size_t i = 0; i < expected.size(); ++i) {
      CountFields(expected[i], i < size ? &(*given)[i] : nullptr, count);
    }
    if (size > expected.size()) count.total += size - expected.size();
  } else if (expected.is_null()) {
    // It may be padding, so leaving it out earns nothing. Making a value up still costs.
    count.total += given != nullptr && !given->is_null();
  } else {
    ++count.total;
    count.right +=
        given != nullptr && (*given == expected || Trim(AsText(*given)) == Trim(AsText(expected)));
  }
}

absl::StatusOr<Grader> JsonGrader(Json expected) {
  if (expected.is_string()) expected = LastObject(AsText(expected)).value_or(Json());
  if (!expected.is_object() || expected.empty()) return InputError("holds no JSON fields");
  return Grader([expected = std::move(expected)](absl::string_view answer) {
    const std::optional<Json> given = LastObject(answer);
    if (!given) return 0.0;
    FieldCount count;
    CountFields(expected, &*given, count);
    return count.total == 0 ? 1.0 : static_cast<double>(count.right) / count.total;
  });
}

absl::Status NotOneNumber(absl::string_view reference) {
  if (std::ranges::none_of(reference, absl::ascii_isdigit)) return InputError("holds no number");
  if (std::ranges::count(reference, ',') == 1 &&
      reference.find_first_not_of("-0123456789.,") == absl::string_view::npos) {
    return InputError("is not one number. If that is a decimal comma, write a point");
  }
  return InputError("is not one number. For expressions and lists, use boxed_answer");
}

absl::StatusOr<Grader> MakeGrader(const std::string& builtin, const Json& reference) {
  if (builtin == "json_fields") return JsonGrader(reference);
  if (reference.is_structured() || reference.is_null()) return InputError("is no text or number");
  const std::string text(Trim(AsText(reference)));
  if (builtin == "exact_match") {
    return Grader([text](absl::string_view answer) { return Trim(answer) == text; });
  }
  if (builtin == "edit_similarity") {
    return Grader([text](absl::string_view answer) { return EditSimilarity(Trim(answer), text); });
  }
  if (builtin == "numeric_answer") {
    const std::optional<Number> number = ReferenceNumber(text);
    if (!number) return NotOneNumber(text);
    return Grader([number](absl::string_view answer) { return FinalNumber(answer) == number; });
  }
  COHORT_CHECK(builtin == "boxed_answer");
  const std::string latex(Trim(LastBox(text).value_or(text)));
  if (latex.empty()) return InputError("is empty");
  return Grader([latex](absl::string_view answer) {
    const std::optional<absl::string_view> box = LastBox(answer);
    return box && SameLatex(*box, latex);
  });
}

// One for each answer that the row accepts.
absl::StatusOr<std::vector<Grader>> MakeGraders(const v1::RewardSpec& spec,
                                                const v1::Prompt& prompt) {
  ASSIGN_OR_RETURN(Json references, ReadColumn(prompt, spec.column()));
  if (!references.is_array()) references = Json::array({std::move(references)});
  if (references.empty()) return InputError("the row's column \"", spec.column(), "\" is empty.");
  std::vector<Grader> graders;
  for (const Json& reference : references) {
    absl::StatusOr<Grader> grader = MakeGrader(spec.builtin(), reference);
    if (!grader.ok()) {
      return InputError("the row's column \"", spec.column(), "\" ", grader.status().message(),
                        ".");
    }
    graders.push_back(*std::move(grader));
  }
  return graders;
}

// TRL's think_format_reward, except that the chat template may have opened the tag.
bool HasThinkFormat(absl::string_view prompt, absl::string_view text) {
  const bool opened = OpensThought(prompt) || absl::ConsumePrefix(&text, "<think>");
  return opened && !absl::StrContains(text, "<think>") && absl::StrContains(text, "</think>");
}

class Builtin : public Reward {
 public:
  Builtin(const v1::JobSpec& job, const v1::RewardSpec& spec, std::optional<Pattern> pattern)
      : spec_(spec),
        pattern_(std::move(pattern)),
        seed_(job.seed()),
        max_length_(job.max_completion_length()) {}

  absl::StatusOr<v1::RewardOutcome> Score(const RewardGroup& group) override {
    std::vector<Grader> graders;
    if (spec_.has_column()) {
      ASSIGN_OR_RETURN(graders, MakeGraders(spec_, *group.prompt));
    }
    v1::RewardOutcome outcome;
    for (const ScoredText& completion : group.completions) {
      outcome.add_scores()->set_value(spec_.has_column()
                                          ? Compare(graders, *group.prompt, completion.text)
                                          : Inspect(group, completion));
    }
    return outcome;
  }

 private:
  double Compare(const std::vector<Grader>& graders, const v1::Prompt& prompt,
                 absl::string_view text) const {
    const bool skips_thoughts =
        spec_.builtin() != "exact_match" && spec_.builtin() != "edit_similarity";
    if (skips_thoughts) {
      const absl::string_view after = AfterThinking(prompt.text(), text);
      if (after.empty()) return 0;
      if (!absl::StrContains(spec_.pattern(), "think>")) text = after;
    }
    std::optional<absl::string_view> answer = pattern_ ? pattern_->Find(text) : text;
    if (!answer) return 0;
    if (skips_thoughts) answer = AfterThinking("", *answer);
    double best = 0;
    for (const Grader& grader : graders) best = std::max(best, grader(*answer));
    return best;
  }

  // The built-ins that need no reference.
  double Inspect(const RewardGroup& group, const ScoredText& completion) const {
    const v1::Prompt& prompt = *group.prompt;
    const std::string& name = spec_.builtin();
    const std::vector<int32_t>& ids = completion.token_ids;
    if (name == "regex") return pattern_->Find(completion.text).has_value();
    if (name == "think_format") return HasThinkFormat(prompt.text(), completion.text);
    if (name == "length_penalty") {
      const double limit = group.max_length > 0 ? group.max_length : max_length_;
      const double cache = std::min<double>(spec_.soft_punish_cache(), limit);
      return std::clamp((limit - cache - ids.size()) / cache, -1.0, 0.0);
    }
    COHORT_CHECK(name == "random");
    const uint64_t key = Derive(Mix(seed_), prompt.row());
    return (Mix(Checksum(ids.data(), ids.size() * sizeof(int32_t), key)) >> 11) * 0x1p-53;
  }

  const v1::RewardSpec spec_;
  const std::optional<Pattern> pattern_;
  const uint64_t seed_;
  const int max_length_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Reward>> MakeBuiltin(const v1::JobSpec& job,
                                                    const v1::RewardSpec& spec) {
  std::optional<Pattern> pattern;
  if (spec.has_pattern()) {
    ASSIGN_OR_RETURN(pattern, Pattern::Compile(spec.pattern()));
  }
  return std::make_unique<Builtin>(job, spec, std::move(pattern));
}

absl::Status CheckReference(const v1::RewardSpec& spec, const v1::Prompt& prompt) {
  return MakeGraders(spec, prompt).status();
}

}  // namespace cohort
