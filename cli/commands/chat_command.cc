#include <unistd.h>

#include <cstdio>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/strip.h"
#include "cli/commands/trained_model.h"
#include "data/image/image.h"
#include "data/readers/row_reader.h"
#include "runtime/base/files.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

struct ChatFlags {
  TrainedModel model;
  std::string message;
  std::vector<std::string> images;
  std::string system;
  bool plain = false;
  double temperature = 0;
  int max_tokens = 1024;
};

void Show(absl::string_view text, std::FILE* file = stdout) {
  std::fputs(Printable(text).c_str(), file);
  std::fflush(file);
}

// Prints a growing answer. Its thought goes to standard error.
class AnswerPrinter {
 public:
  bool operator()(const ModelAnswer& answer) {
    if (answer.thought.size() > thought_shown_) {
      Show(answer.thought.substr(std::exchange(thought_shown_, answer.thought.size())), stderr);
      in_thought_ = true;
    }
    if (answer.text.size() > text_shown_) {
      EndThought();
      Show(answer.text.substr(std::exchange(text_shown_, answer.text.size())));
    }
    return true;
  }

  void End(const ModelAnswer& answer) {
    (*this)(answer);
    EndThought();
    Show("\n");
  }

 private:
  void EndThought() {
    if (std::exchange(in_thought_, false)) Show("\n\n", stderr);
  }

  size_t thought_shown_ = 0, text_shown_ = 0;
  bool in_thought_ = false;
};

class TerminalChat {
 public:
  explicit TerminalChat(const ChatFlags& flags) : flags_(flags) { Clear(); }

  void Clear() {
    messages_ = Json::array();
    parts_ = Json::array();
    if (!flags_.system.empty())
      messages_.push_back({{"role", "system"}, {"content", flags_.system}});
  }

  // It goes with the next message.
  absl::Status Attach(const fs::path& image) {
    if (flags_.plain) return InputError("--plain takes no images");
    ASSIGN_OR_RETURN(const std::string bytes, ReadFile(image, kMaxRowBytes));
    RETURN_IF_ERROR(WithContext(MeasureImage(bytes).status(), image.string()));
    parts_.push_back({{"type", "image"}, {"image", "data:;base64," + absl::Base64Escape(bytes)}});
    return absl::OkStatus();
  }

  // A message that is refused is left out of the conversation.
  absl::Status Say(ChatModel& model, const std::string& text) {
    Json content = std::exchange(parts_, Json::array());
    content.push_back({{"type", "text"}, {"text", text}});
    Json messages = messages_;
    messages.push_back({{"role", "user"}, {"content", std::move(content)}});
    ASSIGN_OR_RETURN(const ChatModel::Pending pending,
                     model.Accept({.chat = {.messages = messages},
                                   .text = flags_.plain ? std::optional(text) : std::nullopt,
                                   .max_tokens = flags_.max_tokens,
                                   .temperature = UsableTemperature(flags_.temperature)}));
    AnswerPrinter printer;
    ASSIGN_OR_RETURN(const ChatAnswer answer, pending(std::ref(printer)));
    printer.End(answer);
    if (answer.truncated)
      LogWarning("the answer was cut off. Raise --max-tokens or --max-context.");
    messages.push_back(answer.ToMessage());
    messages_ = std::move(messages);
    return absl::OkStatus();
  }

  absl::Status Obey(ChatModel& model, absl::string_view line) {
    line = absl::StripAsciiWhitespace(line);
    if (absl::ConsumePrefix(&line, "/image "))
      return Attach(std::string(absl::StripAsciiWhitespace(line)));
    if (line == "/clear") Clear();
    return line.empty() || line == "/clear" ? absl::OkStatus() : Say(model, ToValidUtf8(line));
  }

 private:
  const ChatFlags& flags_;
  Json messages_;
  Json parts_;  // Of the next message.
};

absl::Status ChatInTerminal(ChatFlags& flags) {
  if (flags.plain && !flags.system.empty()) return InputError("--plain takes no --system");
  TerminalChat chat(flags);
  for (const std::string& image : flags.images) RETURN_IF_ERROR(chat.Attach(image));
  ASSIGN_OR_RETURN(ChatModel* const model, flags.model.Load([] { return false; }));
  if (!flags.message.empty()) return chat.Say(*model, ToValidUtf8(flags.message));
  const bool interactive = ::isatty(STDIN_FILENO) != 0;
  if (interactive)
    LogInfo("/image PATH adds an image to your next message, /clear starts again, and Ctrl-D ends");
  for (std::string line;;) {
    if (interactive) Show("> ");
    if (!std::getline(std::cin, line)) return absl::OkStatus();
    const absl::Status status = chat.Obey(*model, line);
    if (!interactive || ExitCode(status) != 2) RETURN_IF_ERROR(status);
    if (!status.ok()) LogError(status.message());
  }
}

}  // namespace

void DefineChat(Command& command) {
  auto& flags = command.Keep<ChatFlags>();
  flags.model.AddFlags(command);
  command.Add("MESSAGE", &flags.message,
              "Answer this and end. Without it, each line of input is a message",
              {.optional = true});
  command.Add("--image", &flags.images, "An image for the first message. May be repeated",
              {.value_name = "PATH"});
  command.Add("--system", &flags.system, "A system prompt in place of the job's");
  command.Add("--plain", &flags.plain,
              "Go on from each text with no chat template, as for text prompts");
  command.Add("--temperature", &flags.temperature, "0 takes the likeliest token",
              {.range = {0, 100}});
  command.Add("--max-tokens", &flags.max_tokens, "The limit on an answer", {.range = {1, 1 << 20}});
  command.Run([&flags] { return ChatInTerminal(flags); });
}

}  // namespace cohort
