#include "data/answer_tokens.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

using Ids = std::vector<int32_t>;

size_t SharedIds(std::span<const int32_t> a, std::span<const int32_t> b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

// A place in a text, among its tokens.
struct Place {
  size_t index = 0;
  bool is_inside = false;  // That token holds text from both sides.
};

// Finds places in a text's tokens, from its start to its end. Each costs only the text since the
// last.
class Cursor {
 public:
  Cursor(const AnswerEncoder& encoder, const std::string& text, const Ids& ids)
      : encoder_(encoder), text_(text), ids_(ids) {}

  absl::StatusOr<Place> Find(size_t byte) {
    if (byte == 0) return Place();
    const bool is_anchored = SkipTo(byte);
    if (byte_ > 0 && byte_ <= byte) {
      ASSIGN_OR_RETURN(const Ids part, encoder_.encode_part(text_.substr(byte_, byte - byte_)));
      const size_t shared = SharedIds(part, std::span(ids_).subspan(index_));
      if (shared == part.size()) return MoveTo(byte, index_ + shared);
      if (is_anchored) return Place{index_ + shared, /*is_inside=*/true};
    }
    ASSIGN_OR_RETURN(const Ids before, encoder_.encode(text_.substr(0, byte)));
    const size_t shared = SharedIds(before, ids_);
    return shared == before.size() ? MoveTo(byte, shared) : Place{shared, /*is_inside=*/true};
  }

 private:
  // Moves to the last control token up to this byte, as far as the tokens spell the text. Nothing
  // before a control token changes the tokens after it. Returns whether it stands on one, from
  // which they spell the text up to the byte.
  bool SkipTo(size_t byte) {
    const auto is_control = [this](int32_t id) { return encoder_.tokenizer.IsControl(id); };
    while (byte_ < byte && index_ < ids_.size()) {
      const auto from = ids_.begin() + static_cast<int64_t>(index_);
      const auto next = std::find_if(from + 1, ids_.end(), is_control);
      const std::string spelt = encoder_.tokenizer.Decode({from, next}, false);
      if (text_.compare(byte_, spelt.size(), spelt) != 0) return false;
      if (byte_ + spelt.size() > byte || next == ids_.end())
        return is_control(*from) && byte_ + spelt.size() >= byte;
      MoveTo(byte_ + spelt.size(), next - ids_.begin());
    }
    return false;
  }

  Place MoveTo(size_t byte, size_t index) {
    byte_ = byte;
    return {index_ = index};
  }

  const AnswerEncoder& encoder_;
  const std::string& text_;
  const Ids& ids_;
  size_t byte_ = 0, index_ = 0;
};

bool Stops(const AnswerEncoder& encoder, int32_t id) {
  return std::ranges::count(encoder.end_ids, id) > 0;
}

// The control token that closes a part of the text, whose tokens end here.
std::optional<size_t> ClosingOf(const AnswerEncoder& encoder, const Ids& ids,
                                absl::string_view part, Place end) {
  // A tool call may end with its own closing token.
  if (!end.is_inside && end.index > 0 && Stops(encoder, ids[end.index - 1])) return end.index - 1;
  constexpr size_t kReach = 16;
  for (size_t index = end.index; index < std::min(end.index + kReach, ids.size()); ++index) {
    if (!Stops(encoder, ids[index]) && !encoder.tokenizer.IsControl(ids[index])) continue;
    const std::string between =
        encoder.tokenizer.Decode(std::span(ids).subspan(end.index, index - end.index), false);
    if (absl::EndsWith(absl::StripAsciiWhitespace(part), absl::StripAsciiWhitespace(between)))
      return index;
    break;
  }
  return std::nullopt;
}

absl::string_view TextOf(const AnsweredText& shown, ByteRange part) {
  return absl::string_view(shown.text).substr(part.begin, part.end - part.begin);
}

// Ends the tokens with the last answer and an end token. Returns the template's closing token.
absl::StatusOr<std::optional<int32_t>> CloseLastAnswer(const AnswerEncoder& encoder,
                                                       const AnsweredText& shown, const Ids& prompt,
                                                       AnsweredTokens& tokens) {
  const ByteRange answer = shown.answers[0];
  Ids& ids = tokens.ids;
  const auto after_prompt = [&](size_t end) -> absl::StatusOr<Ids> {
    ASSIGN_OR_RETURN(Ids rest,
                     encoder.encode_part(shown.text.substr(answer.begin, end - answer.begin)));
    rest.insert(rest.begin(), prompt.begin(), prompt.end());
    return rest;
  };
  tokens.last_answer = prompt.size();
  // A token may hold both the prompt's end and the answer's start, which no sampler could draw.
  tokens.has_seam = SharedIds(prompt, ids) < prompt.size();
  if (tokens.has_seam) {
    ASSIGN_OR_RETURN(ids, after_prompt(shown.text.size()));
  }
  ASSIGN_OR_RETURN(Ids through, prompt.empty() ? Ids() : after_prompt(answer.end));
  if (prompt.empty() || (!tokens.has_seam && SharedIds(through, ids) < through.size())) {
    ASSIGN_OR_RETURN(through, encoder.encode(shown.text.substr(0, answer.end)));
  }
  const size_t shared = SharedIds(through, ids);
  const auto at = ClosingOf(encoder, ids, TextOf(shown, answer), {shared, shared < through.size()});
  const std::optional<int32_t> closing = at ? std::optional(ids[*at]) : std::nullopt;
  if (shown.trains_all && closing && Stops(encoder, *closing)) return closing;
  ids = at ? Ids(ids.begin(), ids.begin() + *at + 1) : std::move(through);
  if (!Stops(encoder, ids.back())) ids.push_back(encoder.end_ids.front());
  return closing;
}

}  // namespace

bool AnswerEncoder::SplitsAt(const std::string& text, size_t at) const {
  // The usual case: no tokenizer joins a line's end to the next word.
  if (at > 0 && text[at - 1] == '\n' && absl::ascii_isalnum(text[at])) return true;
  constexpr size_t kReach = 24;
  size_t begin = at - std::min(at, kReach), end = std::min(at + kReach, text.size());
  while ((text[begin] & 0xC0) == 0x80) --begin;
  while ((text[end] & 0xC0) == 0x80) ++end;
  const Ids before = encode_part(text.substr(begin, at - begin)).value_or(Ids());
  return SharedIds(before, encode_part(text.substr(begin, end - begin)).value_or(Ids())) ==
         before.size();
}

absl::StatusOr<AnsweredTokens> AnswerEncoder::Encode(const AnsweredText& shown,
                                                     const Ids* prompt) const {
  if (end_ids.empty()) return InputError("the model has no end token to close an answer with");
  AnsweredTokens tokens;
  const Ids& ids = tokens.ids;
  ASSIGN_OR_RETURN(tokens.ids, encode(shown.text));
  tokens.last_answer = ids.size();
  std::optional<int32_t> usual_closing;
  if (shown.ends_with_answer) {
    const size_t begin = shown.answers[0].begin;
    Ids own;
    if (prompt == nullptr && begin > 0) {
      ASSIGN_OR_RETURN(own, encode(shown.text.substr(0, begin)));
    }
    ASSIGN_OR_RETURN(usual_closing,
                     CloseLastAnswer(*this, shown, prompt != nullptr ? *prompt : own, tokens));
  }
  tokens.is_target.resize(tokens.last_answer, shown.trains_all);
  tokens.is_target.resize(ids.size(), true);

  std::vector<ByteRange> parts = shown.left_out;
  if (!shown.trains_all) parts.assign(shown.answers.begin() + 1, shown.answers.end());
  std::ranges::sort(parts, {}, &ByteRange::begin);
  Cursor cursor(*this, shown.text, ids);
  for (const ByteRange& part : parts) {
    ASSIGN_OR_RETURN(const Place begin, cursor.Find(part.begin));
    ASSIGN_OR_RETURN(const Place end, cursor.Find(part.end));
    const std::optional<size_t> at = ClosingOf(*this, ids, TextOf(shown, part), end);
    const bool is_closed = at && (Stops(*this, ids[*at]) || ids[*at] == usual_closing);
    // A token that holds both the template's text and the part's belongs to the part.
    const size_t past = std::min(is_closed ? *at + 1 : end.index + end.is_inside, ids.size());
    for (size_t index = begin.index; index < past; ++index)
      tokens.is_target[index] = !shown.trains_all;
  }
  tokens.is_target[0] = false;  // Nothing predicts the first token.
  return tokens;
}

}  // namespace cohort
