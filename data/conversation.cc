#include "data/conversation.h"

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

// A template leaves out, without a word, a message whose role it does not know.
constexpr absl::string_view kRoles[] = {"system", "user",      "assistant",
                                        "tool",   "developer", "ipython"};

// Parquet and Arrow give every message and part each field that any of them has, as null.
void DropNulls(Json& object) {
  for (auto it = object.begin(); it != object.end();) it = it->is_null() ? object.erase(it) : ++it;
}

std::string Quote(const Json& value) {
  return value.is_string() ? DumpJson(StringOf(value).substr(0, 40)) : value.type_name();
}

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

absl::StatusOr<Conversation::Part> Conversation::ParsePart(Json part) {
  if (part.is_string()) return Part{.text = StringOf(part)};
  if (!part.is_object()) return InputError("a part of its content is a ", part.type_name());
  DropNulls(part);
  const Json type = part.value("type", Json(part.contains("text") ? "text" : "image"));
  if (type == "text" || type == "input_text") {
    if (!part["text"].is_string()) return InputError("a text part has no string in 'text'");
    return Part{.text = StringOf(part["text"])};
  }
  if (type != "image" && type != "image_url" && type != "input_image") {
    return InputError("it has a part of type ", Quote(type),
                      ", but only text and image are supported");
  }
  for (const char* field : {"image", "image_url", "url", "path", "base64"}) {
    // NOLINTNEXTLINE(readability-container-size-empty): no JSON string is empty().
    if (part.contains(field) && part[field] != "") {
      return Part{.is_image = true, .image = std::move(part[field])};
    }
  }
  return Part{.is_image = true};
}

absl::StatusOr<Conversation::Turn> Conversation::ParseTurn(Json message) {
  if (message.is_object()) DropNulls(message);
  if (!message.contains("role") ||
      !(message.contains("content") || message.contains("tool_calls"))) {
    return InputError("it is not an object with a 'role' and a 'content'");
  }
  Json role = message["role"];
  if (role.is_string()) role = absl::AsciiStrToLower(absl::StripAsciiWhitespace(StringOf(role)));
  if (!role.is_string() || !absl::c_linear_search(kRoles, StringOf(role))) {
    return InputError("its role is ", Quote(role), ", not one of ", absl::StrJoin(kRoles, ", "));
  }
  Turn turn = {.role = StringOf(role)};
  Json content = std::move(message["content"]);
  if (!content.is_null() && !content.is_string() && !content.is_array()) {
    return InputError("its content is a ", content.type_name(), ", not text or a list of parts");
  }
  for (Json& item : content) {  // Iterating over a string visits the string.
    ASSIGN_OR_RETURN(turn.parts.emplace_back(), ParsePart(std::move(item)));
  }
  message.erase("role");
  message.erase("content");
  turn.other_fields = std::move(message);
  return turn;
}

absl::StatusOr<Conversation> Conversation::Parse(Json prompt) {
  Conversation conversation;
  if (prompt.is_string()) {
    conversation.turns_.push_back({.role = "user", .parts = {{.text = StringOf(prompt)}}});
    return conversation;
  }
  if (!prompt.is_array()) {
    return InputError("the prompt is of type ", prompt.type_name(),
                      ", not text or a list of messages");
  }
  for (Json& message : prompt) {
    absl::StatusOr<Turn> turn = ParseTurn(std::move(message));
    if (!turn.ok()) {
      return WithContext(turn.status(), absl::StrCat("message ", conversation.turns_.size() + 1));
    }
    conversation.turns_.push_back(*std::move(turn));
  }
  return conversation;
}

void Conversation::Prepend(Conversation earlier) {
  const bool has_system = !turns_.empty() && turns_.front().role == "system";
  if (has_system)
    std::erase_if(earlier.turns_, [](const Turn& turn) { return turn.role == "system"; });
  turns_.insert(turns_.begin() + has_system, earlier.turns_.begin(), earlier.turns_.end());
}

void Conversation::Append(Conversation later) {
  turns_.insert(turns_.end(), later.turns_.begin(), later.turns_.end());
}

void Conversation::MarkAnswers() {
  for (Turn& turn : turns_) {
    const Json& fields = turn.other_fields;
    const bool has_text = !turn.IsBlank() || !fields.value("tool_calls", Json()).empty();
    const bool is_masked =
        fields.value("loss", Json()) == false || fields.value("weight", Json()) == 0;
    turn.is_answer = turn.role == "assistant" && has_text && !is_masked;
  }
}

std::vector<int> Conversation::EndAtLastAnswer() {
  std::vector<int> answers;
  for (int index = 0; index < std::ssize(turns_); ++index) {
    if (turns_[index].is_answer) answers.push_back(index);
  }
  if (!answers.empty()) turns_.resize(answers.back() + 1);
  return answers;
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
  if (text.empty() || std::ranges::count(turns_, "system", &Turn::role) > 0) return;
  turns_.insert(turns_.begin(), {.role = "system", .parts = {{.text = text}}});
}

std::string Conversation::PopText() {
  std::string text;
  for (const Part& part : turns_.back().parts) text += part.text;
  turns_.pop_back();
  return text;
}

bool Conversation::HasImages() const {
  return std::ranges::any_of(
      turns_, [](const Turn& turn) { return std::ranges::any_of(turn.parts, &Part::is_image); });
}

bool Conversation::Turn::IsBlank() const {
  return std::ranges::all_of(parts, [](const Part& part) {
    return !part.is_image && absl::StripAsciiWhitespace(part.text).empty();
  });
}

bool Conversation::IsEmpty() const {
  if (turns_.empty()) return true;
  if (!turns_.back().is_answer) return turns_.back().IsBlank();
  return turns_.size() == 1 || (turns_.end()[-2].role == "user" && turns_.end()[-2].IsBlank());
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
    message.update(turn.other_fields);
    messages.push_back(std::move(message));
  }
  return messages;
}

}  // namespace cohort
