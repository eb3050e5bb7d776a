#include "data/answers.h"

#include <algorithm>
#include <optional>
#include <ranges>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "data/cells.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

template <typename A, typename B>
size_t SharedBytes(const A& a, const B& b) {
  return std::ranges::mismatch(a, b).in1 - std::ranges::begin(a);
}

// What differs in `text` from a rendering in which the mark is one message's only content.
std::optional<ByteRange> Changed(const std::string& text, const std::string& probe,
                                 const std::string& mark) {
  const size_t at = probe.find(mark);
  if (at == std::string::npos) return std::nullopt;
  const size_t tail = SharedBytes(std::views::reverse(probe), std::views::reverse(text));
  ByteRange range = {std::min(at, SharedBytes(probe, text)),
                     text.size() - std::min(tail, probe.size() - at - mark.size())};
  if (range.begin >= range.end) return std::nullopt;
  const auto is_inside_character = [&](size_t index) { return (text[index] & 0xC0) == 0x80; };
  while (is_inside_character(range.begin)) --range.begin;
  while (is_inside_character(range.end)) ++range.end;
  return range;
}

// An answer at the end of its generation prompt.
struct OwnText {
  absl::string_view prompt() const { return absl::string_view(text).substr(0, range.begin); }
  absl::string_view From(size_t begin) const {
    return absl::string_view(text).substr(begin, range.end - begin);
  }

  std::string text;
  ByteRange range;
  // Before this byte the answer has only what the template adds by itself, as an empty thought.
  size_t body = 0;
  bool is_reshaped = true;
};

// What an assistant message says, wherever it has its thought.
struct Said {
  explicit Said(const Json& message)
      : thought(absl::StripAsciiWhitespace(message.value("reasoning_content", ""))),
        text(absl::StripAsciiWhitespace(StringOf(message["content"]))) {
    const std::string content = text;
    if (const auto split = SplitThought(content)) {
      absl::StrAppend(&thought, thought.empty() || split->thought.empty() ? "" : "\n",
                      split->thought);
      text = std::string(split->text);
      marks = split->marks;
    }
  }

  std::string thought, text;
  const ThoughtMarks* marks = nullptr;  // Those that the content has.
};

class AnswerWriter {
 public:
  AnswerWriter(const AnsweredChat& chat, int index)
      : chat_(chat),
        view_(chat.view),
        index_(index),
        message_(chat.messages[index]),
        said_(message_),
        before_(Json::array_t(chat.messages.begin(), chat.messages.begin() + index)) {}

  absl::StatusOr<OwnText> Write() {
    ASSIGN_OR_RETURN(prompt_, index_ == chat_.answers.back()
                                  ? chat_.last_prompt
                                  : view_.Render(before_, /*add_generation_prompt=*/true));
    ASSIGN_OR_RETURN(probe_, Ending({{"role", "assistant"}, {"content", chat_.mark}}));
    if (!absl::StrContains(probe_, chat_.mark)) return view_.NotShown("the answer", index_);
    if (message_.size() > 2) {
      Json messages = before_;
      messages.push_back(Without(said_.text.empty() ? "" : chat_.mark));
      RETURN_IF_ERROR(view_.CheckShown(messages, /*add_generation_prompt=*/false, index_));
    }
    if (std::optional<OwnText> own = AsTheTemplateHasIt()) return *std::move(own);
    return AfterThePrompt();
  }

 private:
  absl::StatusOr<std::string> Ending(Json message) {
    before_.push_back(std::move(message));
    absl::StatusOr<std::string> text = view_.Render(before_, /*add_generation_prompt=*/false);
    before_.erase(index_);
    return text;
  }

  // The message without its thought, and with this content.
  Json Without(const std::string& content) const {
    Json bare = message_;
    bare.erase("reasoning_content");
    bare["content"] = content;
    return bare;
  }

  // Empty unless the template writes all of the answer straight after the generation prompt.
  std::optional<OwnText> AsTheTemplateHasIt() {
    std::string text = Ending(message_).value_or("");
    const std::optional<ByteRange> range = Changed(text, probe_, chat_.mark);
    if (!range || range->end <= prompt_.size() || !text.starts_with(prompt_)) return std::nullopt;
    const absl::string_view answer = absl::string_view(text).substr(prompt_.size());
    const size_t at = answer.rfind(said_.text);
    if (at == answer.npos) return std::nullopt;
    const ThoughtMarks* const opened = ThoughtOpenedBy(prompt_);
    if (opened != nullptr && !absl::StrContains(answer.substr(0, at), opened->close))
      return std::nullopt;
    if (!said_.thought.empty() && (!absl::StrContains(answer.substr(0, at), said_.thought) ||
                                   Ending(Without(said_.text)).value_or("") == text))
      return std::nullopt;
    const bool is_bare = said_.thought.empty() && said_.marks == nullptr && opened == nullptr;
    const size_t body = is_bare ? std::max(range->begin, prompt_.size()) : prompt_.size();
    const bool only_adds_space =
        range->begin >= prompt_.size() &&
        (range->begin < probe_.find(chat_.mark) ||
         absl::StripAsciiWhitespace(answer.substr(0, range->begin - prompt_.size())).empty());
    return OwnText{
        std::move(text), {prompt_.size(), range->end}, body, !only_adds_space && !chat_.trains_all};
  }

  // What the model must write first: its thought, or the end of one that the prompt has opened.
  absl::StatusOr<std::string> Thought() const {
    if (const ThoughtMarks* const marks = ThoughtOpenedBy(prompt_)) {
      const bool trails = !said_.thought.empty() || marks->lead == marks->trail;
      return absl::StrCat(said_.thought, trails ? marks->trail : "", marks->close, marks->gap);
    }
    if (said_.thought.empty()) return "";
    const ThoughtMarks* const marks = view_.habits.thought ? view_.habits.thought : said_.marks;
    if (marks == nullptr) return view_.NotShown("the reasoning_content", index_);
    if (view_.arguments.value("enable_thinking", Json()) == false) {
      return InputError("message ", index_ + 1, " has reasoning, but enable_thinking is false for ",
                        view_.name, ". Remove one of the two.");
    }
    return absl::StrCat(marks->open, marks->lead, said_.thought, marks->trail, marks->close,
                        marks->gap);
  }

  // Many templates open a thought only in the generation prompt, or drop an answer's.
  absl::StatusOr<OwnText> AfterThePrompt() {
    const bool only_calls = said_.text.empty() && message_.contains("tool_calls");
    ASSIGN_OR_RETURN(const std::string bare, Ending(Without(only_calls ? "" : chat_.mark)));
    const std::optional<ByteRange> range = Changed(bare, probe_, chat_.mark);
    if (!range) return view_.NotShown("the answer", index_);
    ASSIGN_OR_RETURN(const std::string thought, Thought());
    const auto filled = [&](const std::string& text) {
      return absl::StrReplaceAll(text, {{chat_.mark, said_.text}});
    };
    const std::string text =
        prompt_ + thought + filled(bare.substr(range->begin, range->end - range->begin));
    return OwnText{text + bare.substr(range->end), {prompt_.size(), text.size()}, prompt_.size()};
  }

  const AnsweredChat& chat_;
  const ChatView& view_;
  const int index_;
  const Json& message_;
  const Said said_;
  Json before_;
  std::string prompt_, probe_;
};

// The answer's place in a longer text, if that shows it after the same tokens.
std::optional<ByteRange> FindIn(const AnsweredChat& chat, const OwnText& own,
                                const std::string& longer) {
  const size_t begin = own.range.begin;
  if (!absl::StartsWith(longer, own.prompt()) || !chat.splits_at(longer, begin))
    return std::nullopt;
  for (const absl::string_view answer : {own.From(begin), own.From(own.body)}) {
    if (absl::StartsWith(absl::string_view(longer).substr(begin), answer))
      return ByteRange{begin, begin + answer.size()};
  }
  return std::nullopt;
}

// The start of the run of answers up to this one that have only text, with only a user's text
// between each two.
int StartOfPlainRun(const AnsweredChat& chat, int last) {
  const auto is_plain = [&](int index, const char* role) {
    const Json& message = chat.messages[index];
    return message.size() == 2 && message["role"] == role && message["content"].is_string() &&
           !SplitThought(StringOf(message["content"]));
  };
  int first = last;
  for (; first > 0; --first) {
    const int index = chat.answers[first];
    if (chat.answers[first - 1] != index - 2 || !is_plain(index, "assistant") ||
        !is_plain(index - 1, "user") || !is_plain(index - 2, "assistant"))
      break;
  }
  return first;
}

// Consumes a message's text, whole or trimmed, and what must follow it.
bool ConsumeText(absl::string_view& rest, const Json& message, absl::string_view next) {
  const absl::string_view whole = StringOf(message["content"]);
  for (const absl::string_view text : {whole, absl::StripAsciiWhitespace(whole)}) {
    absl::string_view after = rest;
    if (!absl::ConsumePrefix(&after, text) || !absl::ConsumePrefix(&after, next)) continue;
    rest = after;
    return true;
  }
  return false;
}

// Marks the answers inside a plain run, whose last is marked, without a rendering for each. That
// takes a text in which every turn has the frame that the generation prompt gives the second.
bool MarkPlainRun(const AnsweredChat& chat, std::span<const int> run, AnsweredText& longer) {
  const absl::string_view text = longer.text;
  const absl::StatusOr<OwnText> own = AnswerWriter(chat, run[0]).Write();
  const std::optional<ByteRange> first = own.ok() ? FindIn(chat, *own, longer.text) : std::nullopt;
  if (!first) return false;
  Json next = Json::array_t(chat.messages.begin(), chat.messages.begin() + run[0] + 1);
  next.push_back({{"role", "user"}, {"content", chat.mark}});
  const std::string probe = chat.view.Render(next, /*add_generation_prompt=*/true).value_or("");
  const size_t at = probe.find(chat.mark, first->end);
  if (at == std::string::npos || !absl::StartsWith(probe, text.substr(0, first->end))) return false;
  const std::string to_user = probe.substr(first->end, at - first->end);
  const std::string to_answer = probe.substr(at + chat.mark.size());
  const bool has_space =
      text[first->begin] == ' ' && !StringOf(chat.messages[run[0]]["content"]).starts_with(' ');

  std::vector<ByteRange> found;
  absl::string_view rest = text.substr(first->begin);
  for (const int index : run.first(run.size() - 1)) {
    const size_t begin = text.size() - rest.size();
    if (!chat.splits_at(longer.text, begin) || (has_space && !absl::ConsumePrefix(&rest, " ")) ||
        !ConsumeText(rest, chat.messages[index], to_user))
      return false;
    found.push_back({begin, text.size() - rest.size() - to_user.size()});
    if (!ConsumeText(rest, chat.messages[index + 1], to_answer)) return false;
  }
  if (text.size() - rest.size() != longer.answers.back().begin) return false;
  longer.answers.insert(longer.answers.end(), found.rbegin(), found.rend() - 1);
  return true;
}

// Finds messages in the rendering of a conversation's first so many.
class MessageFinder {
 public:
  MessageFinder(const AnsweredChat& chat, int count, bool add_generation_prompt)
      : chat_(chat),
        shown_(Json::array_t(chat.messages.begin(), chat.messages.begin() + count)),
        add_generation_prompt_(add_generation_prompt) {}

  absl::StatusOr<std::vector<ByteRange>> Find(std::span<const int> indexes) const {
    ASSIGN_OR_RETURN(const std::string text, chat_.view.Render(shown_, add_generation_prompt_));
    std::vector<ByteRange> ranges;
    for (const int index : indexes) {
      Json message = shown_[index];
      ASSIGN_OR_RETURN(std::string probe,
                       With(index, {{"role", message["role"]}, {"content", chat_.mark}}));
      std::optional<ByteRange> range = Changed(text, probe, chat_.mark);
      if (!range) continue;
      ranges.push_back(*range);
      if (!message.contains("tool_calls")) continue;
      // Later messages look different without the calls, and the text may come after their results.
      ASSIGN_OR_RETURN(ranges.back().end, EndOfCalls(index, text));
      if (IsAbsent(message["content"])) continue;
      message["content"] = chat_.mark;
      ASSIGN_OR_RETURN(probe, With(index, std::move(message)));
      if (range = Changed(text, probe, chat_.mark); range) ranges.push_back(*range);
    }
    return ranges;
  }

 private:
  absl::StatusOr<std::string> With(int index, Json message) const {
    Json messages = shown_;
    messages[index] = std::move(message);
    return chat_.view.Render(messages, add_generation_prompt_);
  }

  // They end with what follows the last one's arguments where no message does.
  absl::StatusOr<size_t> EndOfCalls(int index, const std::string& text) const {
    Json alone = Json::array_t(shown_.begin(), shown_.begin() + index + 1);
    alone[index]["tool_calls"].back()["function"]["arguments"] = {{"last", chat_.mark}};
    ASSIGN_OR_RETURN(const std::string probe, With(index, alone[index]));
    ASSIGN_OR_RETURN(const std::string ending, chat_.view.Render(alone, false));
    const absl::string_view rest = absl::ClippedSubstr(probe, probe.find(chat_.mark));
    const size_t own = SharedBytes(rest, absl::ClippedSubstr(ending, ending.find(chat_.mark)));
    size_t end = text.size() - std::min(rest.size() - own, SharedBytes(std::views::reverse(probe),
                                                                       std::views::reverse(text)));
    while ((text[end] & 0xC0) == 0x80) ++end;
    return end;
  }

  const AnsweredChat& chat_;
  const Json shown_;
  const bool add_generation_prompt_;
};

}  // namespace

absl::StatusOr<std::vector<AnsweredText>> AnsweredChat::Render() const {
  if (std::ssize(answers) > kMaxAnswers) {
    return InputError("the row has ", answers.size(), " answers, over the limit of ", kMaxAnswers);
  }
  if (trains_all && std::ssize(masked) > kMaxAnswers) {
    return InputError("the row leaves out ", masked.size(), " messages, over the limit of ",
                      kMaxAnswers);
  }
  std::vector<AnsweredText> texts;
  const bool goes_on = answers.back() + 1 < std::ssize(messages);
  if (goes_on) {
    RETURN_IF_ERROR(view.CheckShown(messages, /*add_generation_prompt=*/false, answers.back() + 1));
    ASSIGN_OR_RETURN(texts.emplace_back().text, view.Render(messages, false));
    texts[0].ends_with_answer = false;
  }
  std::vector<int> left_out(masked.begin(), masked.end());
  int untried = static_cast<int>(answers.size());  // Runs before this answer are untried.
  for (int last = untried - 1; last >= 0; --last) {
    const int index = answers[last];
    if (!messages[index]["content"].is_string())
      return InputError("message ", index + 1,
                        " is an answer with an image, which no model writes");
    absl::StatusOr<OwnText> written = AnswerWriter(*this, index).Write();
    // Many templates have no prompt for a greeting, so it could never be sampled.
    const auto is_user = [](const Json& message) { return message["role"] == "user"; };
    if (!written.ok() && !texts.empty() &&
        std::none_of(messages.begin(), messages.begin() + index, is_user))
      continue;
    ASSIGN_OR_RETURN(OwnText own, std::move(written));
    const auto range = texts.empty() ? std::nullopt : FindIn(*this, own, texts.back().text);
    if (range) {
      texts.back().answers.push_back(*range);
      // Its results may be inside the message of a call that closes itself.
      own.is_reshaped |= messages[index].contains("tool_calls") && own.range.end == own.text.size();
    } else {
      own.is_reshaped |= !texts.empty() && absl::StrContains(texts.back().text, own.From(own.body));
      texts.push_back({std::move(own.text), {own.range}});
    }
    texts.back().is_reshaped |= own.is_reshaped;
    if (texts.size() > 1) left_out.push_back(index);
    if (last >= untried) continue;
    untried = StartOfPlainRun(*this, last);
    const auto run = answers.subspan(untried, last + 1 - untried);
    if (run.size() < 4 || !MarkPlainRun(*this, run, texts.back())) continue;
    if (texts.size() > 1) left_out.insert(left_out.end(), run.begin() + 1, run.end() - 1);
    last = untried + 1;
  }
  if (!trains_all) return texts;
  texts[0].trains_all = true;
  if (!goes_on && left_out.empty()) return texts;
  texts[0].is_reshaped = true;
  const MessageFinder finder(*this, goes_on ? static_cast<int>(messages.size()) : answers.back(),
                             !goes_on);
  ASSIGN_OR_RETURN(texts[0].left_out, finder.Find(left_out));
  return texts;
}

}  // namespace cohort
