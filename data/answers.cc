#include "data/answers.h"

#include <algorithm>
#include <optional>
#include <ranges>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

template <typename A, typename B>
size_t SharedLength(const A& a, const B& b) {
  return std::ranges::mismatch(a, b).in1 - std::ranges::begin(a);
}

bool InsideCharacter(const std::string& text, size_t index) { return (text[index] & 0xC0) == 0x80; }

Json First(const Json& messages, int count) {
  return Json::array_t(messages.begin(), messages.begin() + count);
}

class AnswerFinder {
 public:
  AnswerFinder(const Json& messages, const RenderChat& render, const std::string& mark)
      : messages_(messages), render_(render), mark_(mark) {}

  // The conversation up to this answer.
  absl::StatusOr<AnsweredText> EndingWith(int answer) const {
    AnsweredText shown = {.messages = answer + 1};
    ASSIGN_OR_RETURN(shown.text, render_(First(messages_, shown.messages), false));
    const std::optional<ByteRange> range = Find(answer, shown);
    if (!range) {
      return InputError("the chat template does not show the answer in message ", answer + 1,
                        ". Set chat_template to one that does.");
    }
    shown.answers = {*range};
    return shown;
  }

  // An answer is what changes in the text when the mark takes its place.
  std::optional<ByteRange> Find(int answer, const AnsweredText& shown) const {
    Json marked = First(messages_, shown.messages);
    marked[answer] = {{"role", "assistant"}, {"content", mark_}};
    const std::string probe = render_(marked, false).value_or("");
    const size_t at = probe.find(mark_);
    if (at == std::string::npos) return std::nullopt;
    const std::string& text = shown.text;
    const size_t tail = SharedLength(std::views::reverse(probe), std::views::reverse(text));
    ByteRange range = {std::min(at, SharedLength(probe, text)),
                       text.size() - std::min(tail, probe.size() - at - mark_.size())};
    if (range.begin >= range.end) return std::nullopt;
    const bool has_reasoning = range.begin < at;
    while (InsideCharacter(text, range.begin)) --range.begin;
    while (InsideCharacter(text, range.end)) ++range.end;

    // The sampler starts where the generation prompt ends, so what opens the reasoning, or a space
    // before the text, is part of the answer.
    const absl::StatusOr<std::string> prompt = render_(First(messages_, answer), true);
    if (prompt.ok() && prompt->size() < range.begin && text.starts_with(*prompt)) {
      const absl::string_view between(&text[prompt->size()], range.begin - prompt->size());
      if (has_reasoning || absl::StripAsciiWhitespace(between).empty())
        range.begin = prompt->size();
    }
    return range;
  }

 private:
  const Json& messages_;
  const RenderChat& render_;
  const std::string& mark_;
};

absl::string_view TextOf(const AnsweredText& shown, ByteRange range) {
  return absl::string_view(shown.text).substr(range.begin, range.end - range.begin);
}

// Templates leave out what they do not know, without a word.
absl::Status CheckAllShown(const Json& messages, int answer, const AnsweredText& own,
                           const RenderChat& render) {
  for (const char* field : {"tool_calls", "reasoning_content"}) {
    const Json value = messages[answer].value(field, Json());
    if (value.is_string() ? absl::StripAsciiWhitespace(value.get<std::string>()).empty()
                          : value.empty())
      continue;
    Json without = First(messages, answer + 1);
    without[answer].erase(field);
    if (render(without, false).value_or("") != own.text) continue;
    return InputError("the chat template does not show the ", field, " of message ", answer + 1,
                      ". Set chat_template to one that does.");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<AnsweredText>> RenderAnswers(const Json& messages,
                                                        std::span<const int> answers,
                                                        const RenderChat& render,
                                                        const std::string& mark) {
  if (std::ssize(answers) > kMaxAnswers) {
    return InputError("the row has ", answers.size(), " answers, over the limit of ", kMaxAnswers);
  }
  const AnswerFinder finder(messages, render, mark);
  std::vector<AnsweredText> texts;
  for (const int answer : std::views::reverse(answers)) {
    ASSIGN_OR_RETURN(AnsweredText own, finder.EndingWith(answer));
    RETURN_IF_ERROR(CheckAllShown(messages, answer, own, render));
    const auto range = texts.empty() ? std::nullopt : finder.Find(answer, texts.back());
    if (range && TextOf(texts.back(), *range) == TextOf(own, own.answers[0])) {
      texts.back().answers.push_back(*range);
    } else {
      texts.push_back(std::move(own));
    }
  }
  return texts;
}

absl::StatusOr<AnsweredTokens> AnswerEncoder::Encode(const AnsweredText& shown) const {
  if (end_ids.empty()) return InputError("the model has no end token to close an answer with");
  AnsweredTokens tokens;
  std::vector<int32_t>& ids = tokens.ids;
  ASSIGN_OR_RETURN(ids, encode(shown.text));
  const auto stops = [&](int32_t id) { return std::ranges::count(end_ids, id) > 0; };
  const auto is_control = [&](int32_t id) { return stops(id) || tokenizer.IsControl(id); };

  std::optional<int32_t> usual_closing;
  for (const ByteRange& answer : shown.answers) {
    // A token that holds both the template's text and the answer's belongs to the answer.
    ASSIGN_OR_RETURN(const std::vector<int32_t> through, encode(shown.text.substr(0, answer.end)));
    const size_t begin = SharedLength(
        encode(shown.text.substr(0, answer.begin)).value_or(std::vector<int32_t>()), ids);
    size_t end = SharedLength(through, ids);

    const auto closing = std::find_if(ids.begin() + end, ids.end(), is_control);
    const std::string between = tokenizer.Decode({ids.begin() + end, closing}, false);
    const bool is_closed =
        closing != ids.end() && absl::EndsWith(absl::StripAsciiWhitespace(TextOf(shown, answer)),
                                               absl::StripAsciiWhitespace(between));
    if (tokens.is_target.empty()) {
      if (is_closed) usual_closing = *closing;
      if (!keeps_tail || !is_closed || !stops(*closing)) {
        ids = is_closed ? std::vector(ids.begin(), closing + 1) : through;
        if (!stops(ids.back())) ids.push_back(end_ids.front());
      }
      tokens.is_target.resize(end = ids.size());
    } else if (is_closed && (stops(*closing) || *closing == usual_closing)) {
      end = closing - ids.begin() + 1;
    } else {
      end += end < through.size();
    }
    // Nothing predicts the first token.
    for (size_t index = std::max<size_t>(begin, 1); index < end; ++index)
      tokens.is_target[index] = true;
  }
  return tokens;
}

}  // namespace cohort
