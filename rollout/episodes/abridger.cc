#include "rollout/episodes/abridger.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "data/token_path.h"

namespace cohort {
namespace {

// A chat with fewer answers costs less to render whole.
constexpr size_t kFewestAnswers = 8;
constexpr int kChecksOfEachKind = 12;

// The roles of the messages from `first` on, and which of them have calls or images.
std::string KindOf(const Json& messages, int first) {
  std::string kind;
  for (int index = first; index < std::ssize(messages); ++index) {
    const Json& message = messages[index];
    absl::StrAppend(&kind, DumpJson(message.value("role", Json())), message.count("tool_calls"));
    if (!message.contains("content") || !message["content"].is_array()) continue;
    const auto is_image = [](const Json& part) { return part.contains("image"); };
    absl::StrAppend(&kind, std::ranges::any_of(message["content"], is_image));
  }
  return kind;
}

bool AreEqual(const absl::StatusOr<v1::Prompt>& a, const absl::StatusOr<v1::Prompt>& b) {
  return a.ok() && b.ok() &&
         SharedLength(*a, *b) == std::max(a->token_ids_size(), b->token_ids_size());
}

}  // namespace

absl::StatusOr<v1::Prompt> Abridger::Following(const Json& messages, std::span<const int> answers,
                                               const Render& render) {
  const int last = answers.empty() ? -1 : answers.back();
  if (!is_sound_ || answers.size() < kFewestAnswers) return render(messages, last);
  // The prompt and the first turn stay, since many templates treat them specially.
  const int head = answers[1];
  const auto from = [&](int first) {
    Json::array_t kept(messages.begin(), messages.begin() + head);
    kept.insert(kept.end(), messages.begin() + first, messages.end());
    return render(std::move(kept), head + last - first);
  };
  absl::StatusOr<v1::Prompt> abridged = from(last);
  const bool is_steady = AreEqual(abridged, from(answers[answers.size() - 2]));
  const bool is_usual = ++turns_of_kind_[KindOf(messages, last)] > kChecksOfEachKind;
  if (is_steady && is_usual && messages.size() < 2 * checked_messages_) return abridged;
  absl::StatusOr<v1::Prompt> whole = render(messages, last);
  checked_messages_ = messages.size();
  // A chat that is refused says nothing of the template.
  if (whole.ok()) is_sound_ = is_steady && AreEqual(abridged, whole);
  return whole;
}

}  // namespace cohort
