#include "text/answer.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "runtime/base/json.h"
#include "text/literals.h"

namespace cohort {
namespace {

std::string OpeningOf(const ThoughtMarks& marks) {
  return absl::StrCat(marks.open, absl::StripTrailingAsciiWhitespace(marks.lead));
}

const ThoughtMarks* TakeOpening(absl::string_view& text) {
  for (const ThoughtMarks& marks : kThoughtMarks) {
    if (!absl::StartsWith(text, marks.open)) continue;
    if (!absl::ConsumePrefix(&text, OpeningOf(marks))) text.remove_prefix(marks.open.size());
    return &marks;
  }
  return nullptr;
}

// Two pieces never run into one word or number.
void AppendApart(absl::string_view piece, std::string& text) {
  if (!piece.empty() && !text.empty() && !absl::ascii_isspace(text.back())) text += '\n';
  absl::StrAppend(&text, piece);
}

class AnswerReader {
 public:
  AnswerReader(absl::string_view text, const CallReader& calls) : calls_(calls), rest_(text) {}

  std::optional<ModelAnswer> Read(const ThoughtMarks* opened) && {
    if (opened != nullptr) ReadThought(*opened);
    for (size_t at = 0; (at = rest_.find_first_of("<[{", at)) != rest_.npos;) {
      absl::string_view after = rest_.substr(at);
      const ThoughtMarks* const marks = TakeOpening(after);
      const auto calls = marks == nullptr ? calls_.Take(after) : std::vector<ToolCall>();
      if (!calls) return std::nullopt;
      if (marks == nullptr && calls->empty()) {
        ++at;
        continue;
      }
      const absl::string_view before = std::exchange(rest_, after).substr(0, at);
      at = 0;
      if (marks == nullptr) {
        AddText(absl::StripSuffix(before, "\n"));
        answer_.calls.insert(answer_.calls.end(), calls->begin(), calls->end());
      } else {
        if (!absl::StripAsciiWhitespace(before).empty()) AddText(before);
        ReadThought(*marks);
      }
    }
    AddText(rest_);
    return std::move(answer_);
  }

 private:
  void AddText(absl::string_view piece) {
    if (calls_.syntax == CallSyntax::kNone) return AppendApart(piece, answer_.text);
    if (calls_.syntax != CallSyntax::kJsonInTags) piece = absl::StripAsciiWhitespace(piece);
    if (!piece.empty()) answer_.text = std::string(piece);
  }

  void ReadThought(const ThoughtMarks& marks) {
    const size_t end = std::min(rest_.find(marks.close), rest_.size());
    AppendApart(absl::StripAsciiWhitespace(rest_.substr(0, end)), answer_.thought);
    rest_ = absl::ClippedSubstr(rest_, end + marks.close.size());
    // A line that begins the text keeps its indentation.
    const size_t space = rest_.size() - absl::StripLeadingAsciiWhitespace(rest_).size();
    const size_t line = rest_.substr(0, space).rfind('\n');
    rest_.remove_prefix(line == rest_.npos || space == rest_.size() ? space : line + 1);
  }

  const CallReader& calls_;
  absl::string_view rest_;
  ModelAnswer answer_;
};

// How much of the end of `text` is a beginning of `mark`, short of all of it.
size_t BegunOf(absl::string_view mark, absl::string_view text) {
  size_t length = mark.empty() ? 0 : mark.size() - 1;
  while (!absl::EndsWith(text, mark.substr(0, length))) --length;
  return length;
}

}  // namespace

bool IsAnswerMark(absl::string_view token) {
  const auto has_it = [&](const ThoughtMarks& marks) {
    return token == marks.open || token == marks.close;
  };
  return std::ranges::any_of(kThoughtMarks, has_it) || token == kGemmaCallOpen ||
         token == kGemmaCallClose || token == kGemmaQuote;
}

Json ModelAnswer::ToMessage() const {
  Json message = {{"role", "assistant"}, {"content", text}};
  if (!thought.empty()) message["reasoning_content"] = thought;
  for (const ToolCall& call : calls) {
    const Json arguments = ParseJson(call.arguments).value_or(Json(call.arguments));
    message["tool_calls"].push_back(
        {{"type", "function"}, {"function", {{"name", call.name}, {"arguments", arguments}}}});
  }
  return message;
}

ModelAnswer ReadAnswer(const SampledText& sampled) {
  return ReadAnswer(sampled, CallSyntax::kNone, Json());
}

ModelAnswer ReadAnswer(const SampledText& sampled, CallSyntax syntax, const Json& tools) {
  const CallReader calls = {syntax, tools, sampled.ended};
  std::optional<ModelAnswer> answer = AnswerReader(sampled.text, calls).Read(sampled.opened);
  return answer ? *std::move(answer) : ReadAnswer(sampled);
}

absl::string_view SettledPart(absl::string_view text, std::span<const std::string> stop_strings) {
  while (absl::ConsumeSuffix(&text, "\uFFFD")) continue;
  size_t end = text.size();
  for (const std::string& stop : stop_strings)
    end = std::min({end, text.find(stop), text.size() - BegunOf(stop, text)});
  text = text.substr(0, end);
  for (const ThoughtMarks& marks : kThoughtMarks) {
    end = std::min(
        end, text.size() - std::max(BegunOf(OpeningOf(marks), text), BegunOf(marks.close, text)));
  }
  return absl::StripTrailingAsciiWhitespace(text.substr(0, end));
}

std::optional<absl::string_view> AfterThoughts(const SampledText& sampled) {
  absl::string_view text = sampled.text;
  if (sampled.opened != nullptr && !absl::StrContains(text, sampled.opened->close))
    return std::nullopt;
  absl::string_view start = absl::StripLeadingAsciiWhitespace(text);
  if (const ThoughtMarks* first = TakeOpening(start);
      first && !absl::StrContains(text, first->close))
    return std::nullopt;
  for (const ThoughtMarks& marks : kThoughtMarks) {
    const size_t end = text.rfind(marks.close);
    if (end != text.npos) text.remove_prefix(end + marks.close.size());
  }
  for (const ThoughtMarks& marks : kThoughtMarks) text = text.substr(0, text.find(marks.open));
  return text;
}

bool HasUntaggedThought(const SampledText& sampled) {
  return std::ranges::any_of(kThoughtMarks, [&](const ThoughtMarks& marks) {
    return !marks.are_tags && ((sampled.opened != nullptr && sampled.opened->open == marks.open) ||
                               absl::StrContains(sampled.text, marks.open));
  });
}

}  // namespace cohort
