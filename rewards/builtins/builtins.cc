#include "rewards/builtins/builtins.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "rewards/builtins/edit_distance.h"
#include "rewards/builtins/final_number.h"
#include "rewards/builtins/json_fields.h"
#include "rewards/builtins/latex.h"
#include "rewards/columns.h"
#include "rewards/spec/pattern.h"
#include "runtime/base/hash.h"
#include "runtime/base/json.h"
#include "runtime/base/random.h"
#include "runtime/base/status.h"

namespace cohort {

struct BuiltinType::Completion : ScoredText {
  const v1::RewardSpec& spec;
  const std::optional<Pattern>& pattern;
  const v1::Prompt& prompt;
  SampledText sampled;
  int max_length;
  uint64_t seed;
};

namespace {

absl::string_view Trim(absl::string_view text) { return absl::StripAsciiWhitespace(text); }

// A pattern or a reference that names a thought's mark is about the thought too.
bool NamesThought(absl::string_view text) {
  const std::string plain = absl::StrReplaceAll(text, {{"\\", ""}});
  return std::ranges::any_of(kThoughtMarks, [&](const ThoughtMarks& marks) {
    const absl::string_view ending = marks.close.substr(marks.close.find_first_not_of("<[/"));
    return absl::StrContains(plain, ending) || absl::StrContains(plain, marks.open);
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

absl::StatusOr<std::string> ReferenceText(const Json& reference) {
  if (reference.is_structured() || reference.is_null()) return InputError("is no text or number");
  return std::string(Trim(AsText(reference)));
}

absl::StatusOr<Grader> ExactGrader(const Json& reference) {
  ASSIGN_OR_RETURN(const std::string text, ReferenceText(reference));
  return Grader([text, any_case = reference.is_boolean()](absl::string_view answer) {
    return any_case ? absl::EqualsIgnoreCase(Trim(answer), text) : Trim(answer) == text;
  });
}

absl::StatusOr<Grader> EditGrader(const Json& reference) {
  ASSIGN_OR_RETURN(const std::string text, ReferenceText(reference));
  return Grader([text](absl::string_view answer) { return EditSimilarity(Trim(answer), text); });
}

absl::StatusOr<Grader> NumberGrader(const Json& reference) {
  ASSIGN_OR_RETURN(const std::string text, ReferenceText(reference));
  const std::optional<Number> number = ReferenceNumber(text);
  if (!number) return NotOneNumber(text);
  return Grader([number](absl::string_view answer) { return FinalNumber(answer) == number; });
}

absl::StatusOr<Grader> BoxGrader(const Json& reference) {
  ASSIGN_OR_RETURN(const std::string text, ReferenceText(reference));
  const std::string latex(Trim(LastBox(text).value_or(text)));
  if (latex.empty()) return InputError("is empty");
  return Grader([latex](absl::string_view answer) {
    const std::optional<absl::string_view> box = LastBox(answer);
    return box && SameLatex(*box, latex);
  });
}

double MatchesPattern(const BuiltinType::Completion& completion) {
  if (HasUntaggedThought(completion.sampled) && !NamesThought(completion.spec.pattern()))
    return completion.pattern->Find(ReadAnswer(completion.sampled).text).has_value();
  return completion.pattern->Find(completion.text).has_value();
}

// TRL's think_format_reward, for any family's marks. The chat template may have opened the thought.
double ThinkFormat(const BuiltinType::Completion& completion) {
  return std::ranges::any_of(kThoughtMarks, [&](const ThoughtMarks& marks) {
    absl::string_view text = completion.text;
    const ThoughtMarks* const opened = completion.sampled.opened;
    return (opened != nullptr ? opened->open == marks.open
                              : absl::ConsumePrefix(&text, marks.open)) &&
           !absl::StrContains(text, marks.open) && absl::StrContains(text, marks.close);
  });
}

double LengthPenalty(const BuiltinType::Completion& completion) {
  const double limit = completion.max_length;
  const double cache = std::min<double>(completion.spec.soft_punish_cache(), limit);
  return std::clamp((limit - cache - completion.token_ids.size()) / cache, -1.0, 0.0);
}

double RandomScore(const BuiltinType::Completion& completion) {
  const std::vector<int32_t>& ids = completion.token_ids;
  const uint64_t key = Derive(Mix(completion.seed), completion.prompt.row());
  return (Mix(Checksum(ids.data(), ids.size() * sizeof(int32_t), key)) >> 11) * 0x1p-53;
}

constexpr BuiltinType kBuiltinTypes[] = {
    {.name = "exact_match", .make_grader = ExactGrader, .compares_text = true},
    {.name = "edit_similarity", .make_grader = EditGrader, .compares_text = true},
    {.name = "numeric_answer", .make_grader = NumberGrader},
    {.name = "boxed_answer", .make_grader = BoxGrader},
    {.name = "json_fields", .make_grader = JsonFieldsGrader},
    {.name = "regex", .inspect = MatchesPattern},
    {.name = "think_format", .inspect = ThinkFormat, .needs_model_files = true},
    {.name = "length_penalty", .inspect = LengthPenalty, .needs_model_files = true},
    {.name = "random", .inspect = RandomScore, .needs_model_files = true},
};

// One for each answer that the row accepts.
absl::StatusOr<std::vector<Grader>> MakeGraders(const v1::RewardSpec& spec,
                                                const v1::Prompt& prompt) {
  ASSIGN_OR_RETURN(Json references, ReadColumn(prompt, spec.column()));
  if (!references.is_array()) references = Json::array({std::move(references)});
  if (references.empty()) return InputError("the row's column \"", spec.column(), "\" is empty.");
  std::vector<Grader> graders;
  for (const Json& reference : references) {
    absl::StatusOr<Grader> grader = FindBuiltin(spec.builtin())->make_grader(reference);
    if (!grader.ok()) {
      return InputError("the row's column \"", spec.column(), "\" ", grader.status().message(),
                        ".");
    }
    graders.push_back(*std::move(grader));
  }
  return graders;
}

class Builtin : public Reward {
 public:
  Builtin(const v1::JobSpec& job, const v1::RewardSpec& spec, std::optional<Pattern> pattern)
      : type_(*FindBuiltin(spec.builtin())),
        spec_(spec),
        pattern_(std::move(pattern)),
        seed_(job.seed()),
        max_length_(job.max_completion_length()) {}

  absl::StatusOr<v1::RewardOutcome> Score(const RewardGroup& group) override {
    std::vector<Grader> graders;
    bool with_thought = false;
    if (spec_.has_column()) {
      ASSIGN_OR_RETURN(graders, MakeGraders(spec_, *group.prompt));
      with_thought =
          type_.compares_text && NamesThought(AsText(*ReadColumn(*group.prompt, spec_.column())));
    }
    v1::RewardOutcome outcome;
    const int max_length = group.max_length > 0 ? group.max_length : max_length_;
    for (const ScoredText& completion : group.completions) {
      const SampledText sampled = group.Sampled(completion);
      outcome.add_scores()->set_value(
          type_.inspect ? type_.inspect({completion, spec_, pattern_, *group.prompt, sampled,
                                         max_length, seed_})
                        : Compare(graders, sampled, with_thought));
    }
    return outcome;
  }

 private:
  double Compare(const std::vector<Grader>& graders, const SampledText& sampled,
                 bool with_thought) const {
    std::optional<absl::string_view> answer = with_thought ? sampled.text : AfterThoughts(sampled);
    if (answer && pattern_) {
      answer = pattern_->Find(NamesThought(spec_.pattern()) ? sampled.text : *answer);
      if (answer && !with_thought) answer = AfterThoughts({*answer});
    }
    if (!answer) return 0;
    double best = 0;
    for (const Grader& grader : graders) best = std::max(best, grader(*answer));
    return best;
  }

  const BuiltinType& type_;
  const v1::RewardSpec spec_;
  const std::optional<Pattern> pattern_;
  const uint64_t seed_;
  const int max_length_;
};

}  // namespace

std::span<const BuiltinType> BuiltinTypes() { return kBuiltinTypes; }

const BuiltinType* FindBuiltin(absl::string_view name) {
  const auto found = std::ranges::find(kBuiltinTypes, name, &BuiltinType::name);
  return found == std::end(kBuiltinTypes) ? nullptr : found;
}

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
