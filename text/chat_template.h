#pragma once

#include <cstdint>
#include <ctime>
#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "runtime/base/json_fwd.h"

namespace cohort {

inline constexpr const char* kChatTemplateFile = "chat_template.jinja";

// A checkpoint's Jinja chat template, rendered as transformers' apply_chat_template renders it.
// Cheap to copy, and thread-safe.
class ChatTemplate {
 public:
  // Takes chat_template.jinja, else chat_template.json, else the template in tokenizer_config.json.
  // The error is kNotFound if, and only if, the folder has no template.
  static absl::StatusOr<ChatTemplate> Load(const std::filesystem::path& folder);
  // The same, with `source` in place of the folder's own template.
  static absl::StatusOr<ChatTemplate> Replace(const std::filesystem::path& folder,
                                              absl::string_view source);
  // The template in a file of the user's: Jinja, or JSON that holds it as `chat_template`.
  static absl::StatusOr<std::string> ReadSource(const std::filesystem::path& file);
  // `special_tokens` is an object such as {"bos_token": "<s>"}, whose entries become variables.
  static absl::StatusOr<ChatTemplate> Parse(absl::string_view source, const Json& special_tokens);

  // `messages` is an array of {"role": ..., "content": ...}. `kwargs` is null or an object, whose
  // entries become variables. Every failure is an input error: the template's own raise_exception,
  // a mistake in it, or a limit on its time, depth or memory.
  absl::StatusOr<std::string> Render(const Json& messages, const Json& kwargs,
                                     bool add_generation_prompt = true,
                                     std::time_t now = std::time(nullptr)) const;

  // Whether it has what it takes to tell a late message by its place: a remainder, a product, or a
  // number over 2.
  bool MayCount() const;

  // Of the templates' text and their variables, whichever files they came from.
  uint64_t checksum() const;

 private:
  struct Templates;

  explicit ChatTemplate(std::shared_ptr<const Templates> templates)
      : templates_(std::move(templates)) {}

  std::shared_ptr<const Templates> templates_;
};

}  // namespace cohort
