#pragma once

#include <ctime>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/base/json.h"
#include "text/chat_template.h"
#include "text/thoughts.h"

namespace cohort {

// Where templates differ in the form of message that they read. A trial of each tells.
struct TemplateHabits {
  static TemplateHabits Of(const ChatTemplate& chat_template);

  bool shows_developer = false;  // Or else it is the system's message.
  bool shows_ipython = false;    // Or else it is a tool's.
  bool arguments_as_text = false;
  bool calls_without_content = false;     // It shows calls only where the content is null.
  const ThoughtMarks* thought = nullptr;  // Null if it knows none.
  bool thinks = false;  // With those marks or its own, so it drops earlier thoughts by design.
};

// A chat template with one row's arguments, for messages as an Example has them.
struct ChatView {
  absl::StatusOr<std::string> Render(const Json& messages, bool add_generation_prompt) const;

  // Whether the template gets a role or a call in another form than the messages have.
  bool Adapts(const Json& messages) const;

  // Templates leave out what they do not know, without a word. This names the first text, call,
  // reasoning or field that the rendering lacks, of the messages from `first` on.
  absl::Status CheckShown(const Json& messages, bool add_generation_prompt, int first = 0) const;
  absl::Status NotShown(absl::string_view part, int message) const;

  const ChatTemplate& chat_template;
  const TemplateHabits& habits;
  absl::string_view name;  // As in "the chat template of Qwen/Qwen3-8B".
  Json arguments;
  std::time_t now = 0;
};

}  // namespace cohort
