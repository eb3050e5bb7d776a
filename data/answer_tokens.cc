#include "data/answer_tokens.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

using Ids = std::vector<int32_t>;

size_t SharedIds(const Ids& a, const Ids& b) { return std::ranges::mismatch(a, b).in1 - a.begin(); }

// A part of a text in its tokens.
struct TokenRange {
  size_t begin = 0, end = 0;
  Ids through;                    // Those of the text, had it ended with the part.
  std::optional<size_t> closing;  // The control token straight after it.
};

class TextTokens {
 public:
  TextTokens(const AnswerEncoder& encoder, const AnsweredText& shown)
      : encoder_(encoder), text_(shown.text) {
    if (shown.ends_with_answer) seam_ = shown.answers[0].begin;
  }

  // A token may hold both the end of the last answer's prompt and the answer's start, which the
  // sampler could never draw. Then the two are encoded apart.
  absl::StatusOr<Ids> Until(size_t end) const {
    if (end == 0) return Ids();
    if (seam_ == 0 || end <= seam_ || encoder_.SplitsAt(text_, seam_))
      return encoder_.encode(text_.substr(0, end));
    ASSIGN_OR_RETURN(Ids ids, encoder_.encode(text_.substr(0, seam_)));
    ASSIGN_OR_RETURN(const Ids rest, encoder_.encode_part(text_.substr(seam_, end - seam_)));
    ids.insert(ids.end(), rest.begin(), rest.end());
    return ids;
  }

  bool Stops(int32_t id) const { return std::ranges::count(encoder_.end_ids, id) > 0; }

  // A token that holds both the template's text and the part's belongs to the part.
  absl::StatusOr<TokenRange> Locate(ByteRange part, const Ids& ids) const {
    ASSIGN_OR_RETURN(Ids through, Until(part.end));
    TokenRange range = {SharedIds(Until(part.begin).value_or(Ids()), ids), SharedIds(through, ids)};
    const auto closing = std::find_if(ids.begin() + range.end, ids.end(), [&](int32_t id) {
      return Stops(id) || encoder_.tokenizer.IsControl(id);
    });
    const std::string between = encoder_.tokenizer.Decode({ids.begin() + range.end, closing}, false);
    const absl::string_view own = absl::string_view(text_).substr(part.begin, part.end - part.begin);
    // A tool call may end with its own closing token.
    const bool has_closed = range.end == through.size() && Stops(through.back());
    if (has_closed) {
      range.closing = range.end - 1;
    } else if (closing != ids.end() && absl::EndsWith(absl::StripAsciiWhitespace(own), absl::StripAsciiWhitespace(between))) {
      range.closing = closing - ids.begin();
    }
    range.end += range.end < through.size();
    range.through = std::move(through);
    return range;
  }

 private:
  const AnswerEncoder& encoder_;
  const std::string& text_;
  size_t seam_ = 0;
};

}  // namespace

bool AnswerEncoder::SplitsAt(const std::string& text, size_t at) const {
  constexpr size_t kReach = 256;  // Longer than any token.
  size_t begin = at - std::min(at, kReach), end = std::min(at + kReach, text.size());
  while ((text[begin] & 0xC0) == 0x80) --begin;
  while ((text[end] & 0xC0) == 0x80) ++end;
  const Ids before = encode_part(text.substr(begin, at - begin)).value_or(Ids());
  return SharedIds(before, encode_part(text.substr(begin, end - begin)).value_or(Ids())) == before.size();
}

absl::StatusOr<AnsweredTokens> AnswerEncoder::Encode(const AnsweredText& shown) const {
  if (end_ids.empty()) return InputError("the model has no end token to close an answer with");
  const TextTokens text(*this, shown);
  ASSIGN_OR_RETURN(Ids ids, text.Until(shown.text.size()));
  std::span<const ByteRange> answers = shown.answers;
  std::optional<int32_t> usual_closing;
  size_t last_begin = ids.size();
  if (shown.ends_with_answer) {
    ASSIGN_OR_RETURN(const TokenRange last, text.Locate(answers[0], ids));
    answers = answers.subspan(1);
    last_begin = last.begin;
    if (last.closing) usual_closing = ids[*last.closing];
    if (!shown.trains_all || !usual_closing || !text.Stops(*usual_closing)) {
      ids = last.closing ? Ids(ids.begin(), ids.begin() + *last.closing + 1) : last.through;
      if (!text.Stops(ids.back())) ids.push_back(end_ids.front());
    }
  }
  std::vector<bool> is_target(last_begin, shown.trains_all);
  is_target.resize(ids.size(), true);
  for (const ByteRange& part : shown.trains_all ? std::span(shown.left_out) : answers) {
    ASSIGN_OR_RETURN(const TokenRange range, text.Locate(part, ids));
    const bool is_closed =
        range.closing && (text.Stops(ids[*range.closing]) || ids[*range.closing] == usual_closing);
    std::fill(is_target.begin() + range.begin,
              is_target.begin() + (is_closed ? *range.closing + 1 : range.end), !shown.trains_all);
  }
  is_target[0] = false;  // Nothing predicts the first token.
  return AnsweredTokens{std::move(ids), std::move(is_target)};
}

}  // namespace cohort
