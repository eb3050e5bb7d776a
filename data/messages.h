#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/json.h"

// One form for the messages of OpenAI, TRL, ShareGPT, ms-swift and axolotl.
namespace cohort {

struct Message {
  struct Part {
    std::string text;
    bool is_image = false;
    Json image;  // Null until the part has a source.
  };

  // It has no text and no image.
  bool IsBlank() const;
  std::string Text() const;

  std::string role;  // system, developer, user, assistant, tool or ipython.
  std::vector<Part> parts;
  // `reasoning_content`, `tool_calls` as transformers takes them, and any that are not known here.
  Json fields = Json::object();
  bool is_masked = false;   // It is marked as not to be trained on.
  bool is_forced = false;   // It is marked as to be trained on, whatever its role.
  bool is_respelt = false;  // Its mask or `fields` are not what it says to a reader of one layout.
};

// Whether a value is written as a message, and is not just some object.
bool LooksLikeMessage(const Json& value);

// Calls that have messages of their own join the assistant message before them.
absl::StatusOr<std::vector<Message>> ReadMessages(Json list);

}  // namespace cohort
