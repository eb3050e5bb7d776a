#include "data/conversation.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

// Tells an image's path, URL or base64 from what a prompt about HTML may have between the tags.
bool NamesImage(absl::string_view text) {
  constexpr absl::string_view kEndings[] = {".png", ".jpg", ".jpeg", ".webp",
                                            ".gif", ".bmp", ".tif",  ".tiff"};
  const auto ends = [&](absl::string_view ending) {
    return absl::EndsWithIgnoreCase(text, ending);
  };
  return absl::c_any_of(kEndings, ends) || absl::StartsWith(text, "data:") ||
         absl::StartsWith(text, "http") || (text.size() > 44 && !absl::StrContains(text, ' '));
}

}  // namespace

absl::StatusOr<Conversation> Conversation::Parse(Json prompt) {
  Conversation conversation;
  if (prompt.is_string()) {
    conversation.turns_.push_back({{.role = "user", .parts = {{.text = StringOf(prompt)}}}});
    return conversation;
  }
  if (!prompt.is_array()) {
    return InputError("the prompt is of type ", prompt.type_name(),
                      ", not text or a list of messages");
  }
  ASSIGN_OR_RETURN(std::vector<Message> messages, ReadMessages(std::move(prompt)));
  for (Message& message : messages) conversation.turns_.push_back({std::move(message)});
  return conversation;
}

absl::Status Conversation::Prepend(Conversation earlier) {
  const bool has_system = !turns_.empty() && turns_.front().role == "system";
  while (has_system && !earlier.turns_.empty() && earlier.turns_.front().role == "system") {
    if (absl::StripAsciiWhitespace(earlier.turns_.front().Text()) !=
        absl::StripAsciiWhitespace(turns_.front().Text()))
      return InputError(
          "message 1 is a system message, and the row's 'system' differs. Remove one.");
    earlier.turns_.erase(earlier.turns_.begin());
  }
  turns_.insert(turns_.begin() + has_system, earlier.turns_.begin(), earlier.turns_.end());
  return absl::OkStatus();
}

void Conversation::Append(Conversation later) {
  turns_.insert(turns_.end(), later.turns_.begin(), later.turns_.end());
}

bool Conversation::DropRepeated(const Conversation& prompt) {
  const bool lacks_system = prompt.Find("system") == 0 && Find("system") != 0;
  const auto said = std::span(prompt.turns_).subspan(lacks_system);
  const auto same = [](const Turn& a, const Turn& b) {
    return a.role == b.role && a.Text() == b.Text();
  };
  if (said.empty() || turns_.size() <= said.size() ||
      !std::equal(said.begin(), said.end(), turns_.begin(), same))
    return false;
  turns_.erase(turns_.begin(), turns_.begin() + std::ssize(said));
  return true;
}

void Conversation::MarkAnswers(bool are_examples) {
  for (Turn& turn : turns_) {
    const bool says = !turn.IsBlank() || turn.fields.contains("tool_calls") ||
                      turn.fields.contains("reasoning_content");
    turn.is_answer =
        turn.role == "assistant" && says && !turn.is_masked && (turn.is_forced || !are_examples);
  }
}

std::vector<int> Conversation::Where(bool (*holds)(const Turn&)) const {
  std::vector<int> indexes;
  for (int index = 0; index < std::ssize(turns_); ++index) {
    if (holds(turns_[index])) indexes.push_back(index);
  }
  return indexes;
}

std::vector<int> Conversation::Answers() const {
  return Where([](const Turn& turn) { return turn.is_answer; });
}

std::vector<int> Conversation::Masked() const {
  return Where([](const Turn& turn) { return turn.is_masked; });
}

std::vector<int> Conversation::Forced() const {
  return Where([](const Turn& turn) { return turn.is_forced && turn.role != "assistant"; });
}

void Conversation::EndAtLastAnswer() {
  if (const std::vector<int> answers = Answers(); !answers.empty())
    turns_.resize(answers.back() + 1);
}

void Conversation::ReadImageTags() {
  for (Turn& turn : turns_) {
    if (turn.role != "user" && turn.role != "tool") continue;
    for (Part& part : std::exchange(turn.parts, {})) {
      size_t taken = 0;
      for (size_t open = 0; (open = part.text.find("<img>", open)) != std::string::npos;) {
        const size_t close = part.text.find('<', open += 5);
        if (close == std::string::npos) break;
        const std::string source = part.text.substr(open, close - open);
        if (part.text.compare(close, 6, "</img>") != 0 || !NamesImage(source)) continue;
        if (open - 5 > taken)
          turn.parts.push_back({.text = part.text.substr(taken, open - 5 - taken)});
        turn.parts.push_back({.is_image = true, .image = source});
        taken = close + 6;
      }
      part.text.erase(0, taken);
      if (taken == 0 || !part.text.empty()) turn.parts.push_back(std::move(part));
    }
  }
}

void Conversation::SplitAtMarks(Turn& turn) {
  for (Part& part : std::exchange(turn.parts, {})) {
    if (part.is_image) {
      turn.parts.push_back(std::move(part));
      continue;
    }
    bool after_mark = false;
    for (const absl::string_view text : absl::StrSplit(part.text, "<image>")) {
      if (std::exchange(after_mark, true)) turn.parts.push_back({.is_image = true});
      if (!text.empty()) turn.parts.push_back({.text = std::string(text)});
    }
  }
}

absl::Status Conversation::PlaceImages(std::vector<Json> images) {
  const auto is_open = [](const Part& part) { return part.is_image && part.image.is_null(); };
  size_t marks = 0;
  for (Turn& turn : turns_) {
    if (turn.role == "user" || turn.role == "tool") SplitAtMarks(turn);
    marks += std::ranges::count_if(turn.parts, is_open);
  }
  if (marks > images.size()) {
    return InputError("the prompt has ", Counted(marks, "<image> mark"),
                      " or image parts, but the row has ", Counted(images.size(), "image"),
                      " in 'image' or 'images'");
  }
  if (marks < images.size()) {
    const auto user = std::ranges::find(turns_, "user", &Turn::role);
    if (user == turns_.end()) return InputError("the row has images but no user message");
    user->parts.insert(user->parts.begin(), images.size() - marks, {.is_image = true});
  }
  auto next = images.begin();
  for (Turn& turn : turns_) {
    for (Part& part : turn.parts) {
      if (is_open(part)) part.image = std::move(*next++);
    }
  }
  return absl::OkStatus();
}

void Conversation::AddSystemPrompt(const std::string& text) {
  const auto is_system = [](const Turn& turn) {
    return turn.role == "system" || turn.role == "developer";
  };
  if (text.empty() || std::ranges::any_of(turns_, is_system)) return;
  turns_.insert(turns_.begin(), Turn{{.role = "system", .parts = {{.text = text}}}});
}

std::string Conversation::PopText() {
  std::string text = turns_.back().Text();
  turns_.pop_back();
  return text;
}

bool Conversation::HasImages() const {
  return std::ranges::any_of(
      turns_, [](const Turn& turn) { return std::ranges::any_of(turn.parts, &Part::is_image); });
}

bool Conversation::IsRespelt() const { return std::ranges::any_of(turns_, &Turn::is_respelt); }

int Conversation::Find(const std::string& role) const {
  const auto found = std::ranges::find(turns_, role, &Turn::role);
  return found == turns_.end() ? -1 : static_cast<int>(found - turns_.begin());
}

bool Conversation::IsEmpty() const {
  const std::vector<int> answers = Answers();
  if (answers.empty()) return turns_.empty() || turns_.back().IsBlank();
  const int last = answers.back();
  return last == 0 || (turns_[last - 1].role == "user" && turns_[last - 1].IsBlank());
}

Json Conversation::ToMessages(std::vector<Json>& images) && {
  Json messages = Json::array();
  for (Turn& turn : turns_) {
    // Text-only templates garble a list of parts, so a list is used only where it must be.
    const bool typed = std::ranges::any_of(turn.parts, &Part::is_image);
    Json content = typed ? Json::array() : Json("");
    for (Part& part : turn.parts) {
      if (part.is_image) {
        content.push_back({{"type", "image"}});
        images.push_back(std::move(part.image));
      } else if (typed && !content.empty() && content.back().contains("text")) {
        // Joined, so that no control token can be spelt across two parts.
        content.back()["text"].get_ref<std::string&>() += part.text;
      } else if (typed) {
        content.push_back({{"type", "text"}, {"text", std::move(part.text)}});
      } else {
        content.get_ref<std::string&>() += part.text;
      }
    }
    Json message = {{"role", std::move(turn.role)}, {"content", std::move(content)}};
    message.update(turn.fields);
    messages.push_back(std::move(message));
  }
  return messages;
}

}  // namespace cohort
