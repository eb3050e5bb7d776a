#include "text/chat_template.h"

#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "re2/re2.h"
#include "runtime/base/files.h"
#include "runtime/base/hash.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "runtime/base/text_encoding.h"
#include "text/jinja/builtins.h"
#include "text/jinja/interpreter.h"
#include "text/tokenizer_config.h"
#include "text/unicode/unicode.h"

namespace cohort {
namespace {

using std::operator""sv;

constexpr int64_t kMaxTemplateBytes = 1 << 20;

// A checkpoint may name several templates. Only these two are ever chosen.
constexpr const char* kDefault = "default";
constexpr const char* kToolUse = "tool_use";

struct Source {
  std::string text;
  fs::path file;
};
using Sources = std::map<std::string, Source>;

absl::StatusOr<Sources> SourcesInJson(const Json& field, const fs::path& file) {
  Sources sources;
  if (field.is_null()) return sources;
  if (field.is_string()) return Sources{{kDefault, {field.get<std::string>(), file}}};
  for (const auto& [key, entry] : field.items()) {
    const bool listed = entry.contains("name") && entry.contains("template");
    const Json name = listed ? entry["name"] : Json(key);
    const Json& text = listed ? entry["template"] : entry;
    if (!name.is_string() || !text.is_string()) {
      return InputError(file.string(),
                        ": chat_template is neither text nor a list of named templates");
    }
    sources[name.get<std::string>()] = {text.get<std::string>(), file};
  }
  return sources;
}

absl::StatusOr<Sources> FindSources(const fs::path& folder, const TokenizerConfig& config) {
  Sources sources;
  for (const auto& [name, file] :
       {std::pair(kDefault, folder / kChatTemplateFile),
        std::pair(kToolUse, folder / "additional_chat_templates/tool_use.jinja")}) {
    if (!IsFile(file)) continue;
    ASSIGN_OR_RETURN(std::string text, ReadFile(file, kMaxTemplateBytes));
    sources[name] = {std::move(text), file};
  }
  if (const fs::path file = folder / "chat_template.json"; sources.empty() && IsFile(file)) {
    ASSIGN_OR_RETURN(const Json json, ReadJsonFile(file));
    if (json.contains("chat_template")) return SourcesInJson(json["chat_template"], file);
  }
  if (!sources.empty()) return sources;
  return SourcesInJson(config.chat_template, folder / "tokenizer_config.json");
}

absl::StatusOr<jinja::Block> Compile(std::string_view source) {
  if (std::ssize(source) > kMaxTemplateBytes) {
    return InputError("the chat template is over the limit of ", HumanBytes(kMaxTemplateBytes));
  }
  if (!unicode::IsValid(source)) return InputError("the chat template is not valid UTF-8");
  try {
    return jinja::Parse(jinja::Lex(source));
  } catch (const jinja::Error& error) {
    return InputError("chat template ", error.what());
  }
}

// The result points into `json`.
jinja::Value ToValue(const Json& json, jinja::Heap& heap) {
  const jinja::Heap::Level level(heap);
  if (json.is_string()) return std::string_view(json.get_ref<const std::string&>());
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX) return json.get<double>();
  if (json.is_number_integer()) return json.get<int64_t>();
  if (json.is_number()) return json.get<double>();
  if (json.is_array()) {
    std::vector<jinja::Value> items;
    for (const Json& item : json) heap.Append(items, ToValue(item, heap));
    return heap.NewSequence(std::move(items));
  }
  if (!json.is_object()) return jinja::None();
  jinja::Entries entries;
  for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) {
    entries.emplace_back(std::string_view(key), ToValue(item, heap));
  }
  return jinja::Dict{heap.NewEntries(std::move(entries))};
}

// As transformers does, gives a message's reasoning the names that templates read it under.
jinja::Value MessagesToValue(const Json& messages, jinja::Heap& heap) {
  if (!messages.is_array()) return ToValue(messages, heap);
  std::vector<jinja::Value> items;
  for (const Json& message : messages) {
    jinja::Value item = ToValue(message, heap);
    for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
      if (!message.contains(name) || message[name].is_null()) continue;
      const jinja::Value reasoning = ToValue(message[name], heap);
      jinja::Entries entries = {{"thinking"sv, reasoning}};
      for (const auto& [key, value] : *item.As<jinja::Dict>()->entries)
        jinja::SetEntry(heap, entries, key, value);
      jinja::SetEntry(heap, entries, "reasoning_content"sv, reasoning);
      item = jinja::Dict{heap.NewEntries(std::move(entries))};
      break;
    }
    heap.Append(items, item);
  }
  return heap.NewSequence(std::move(items));
}

// Its prose is searched too, which errs on the safe side.
bool HasArithmetic(const std::string& source) {
  static constexpr LazyRE2 kSigns = {
      R"([^{]%[^}]|//|\*|\b([3-9]|\d[\d_]+|cycle|cycler|divisibleby|even|odd|batch|slice)\b)"};
  return RE2::PartialMatch(source, *kSigns);
}

}  // namespace

struct ChatTemplate::Templates {
  Json special_tokens;
  std::map<std::string, jinja::Block> by_name;
  uint64_t checksum = 0;
  bool may_count = false;
};

absl::StatusOr<ChatTemplate> ChatTemplate::Load(const fs::path& folder) {
  ASSIGN_OR_RETURN(TokenizerConfig config, LoadTokenizerConfig(folder));
  ASSIGN_OR_RETURN(const Sources sources, FindSources(folder, config));
  if (sources.empty()) {
    return absl::NotFoundError(absl::StrCat(
        folder.string(),
        " has no chat template. Give the prompts as plain text, or set chat_template."));
  }
  auto templates = std::make_shared<Templates>();
  templates->special_tokens = std::move(config.special_tokens);
  for (const auto& [name, source] : sources) {
    if (name != kDefault && name != kToolUse) continue;
    absl::StatusOr<jinja::Block> block = Compile(source.text);
    if (!block.ok()) return WithContext(block.status(), source.file.string());
    templates->by_name[name] = *std::move(block);
    templates->may_count |= HasArithmetic(source.text);
    const absl::string_view text = absl::StripTrailingAsciiWhitespace(source.text);
    templates->checksum += Checksum(absl::StrCat(name, " ", text));
    for (const auto& [variable, token] : templates->special_tokens.items()) {
      if (absl::StrContains(text, variable))
        templates->checksum += Checksum(variable + DumpJson(token));
    }
  }
  return ChatTemplate(std::move(templates));
}

absl::StatusOr<ChatTemplate> ChatTemplate::Replace(const fs::path& folder,
                                                   absl::string_view source) {
  ASSIGN_OR_RETURN(const TokenizerConfig config, LoadTokenizerConfig(folder));
  return Parse(source, config.special_tokens);
}

absl::StatusOr<std::string> ChatTemplate::ReadSource(const fs::path& file) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(file, kMaxTemplateBytes));
  const TextEncoding encoding = TextEncoding::Of(bytes);
  std::string text = encoding.ToUtf8(bytes.substr(encoding.mark_bytes));
  if (const absl::StatusOr<Json> json = ParseJson(text);
      json.ok() && json->contains("chat_template")) {
    ASSIGN_OR_RETURN(Sources sources, SourcesInJson(json->at("chat_template"), file));
    text = sources[kDefault].text;
  }
  RETURN_IF_ERROR(WithContext(Compile(text).status(), file.string()));
  if (absl::StrContains(text, "messages")) return text;
  return InputError(file.string(), " is no chat template, since it never reads `messages`");
}

absl::StatusOr<ChatTemplate> ChatTemplate::Parse(absl::string_view source,
                                                 const Json& special_tokens) {
  auto templates = std::make_shared<Templates>();
  templates->special_tokens = special_tokens;
  templates->may_count = HasArithmetic(std::string(source));
  ASSIGN_OR_RETURN(templates->by_name[kDefault], Compile(StdView(source)));
  return ChatTemplate(std::move(templates));
}

bool ChatTemplate::MayCount() const { return templates_->may_count; }

uint64_t ChatTemplate::checksum() const { return templates_->checksum; }

absl::StatusOr<std::string> ChatTemplate::Render(const Json& messages, const Json& kwargs,
                                                 bool add_generation_prompt,
                                                 std::time_t now) const {
  if (!kwargs.is_null() && !kwargs.is_object())
    return InputError("chat_template_kwargs is not a mapping");
  // transformers takes these as options of its own, so as variables they would silently do nothing.
  for (const char* name :
       {"messages", "add_generation_prompt", "chat_template", "continue_final_message"}) {
    if (kwargs.contains(name)) return InputError("chat_template_kwargs cannot set '", name, "'");
  }
  const auto& by_name = templates_->by_name;
  const bool has_tools = kwargs.contains("tools") && !kwargs["tools"].is_null();
  const auto chosen = by_name.find(has_tools && by_name.contains(kToolUse) ? kToolUse : kDefault);
  if (chosen == by_name.end()) return InputError("none of the chat templates is named 'default'");
  try {
    jinja::Heap heap;
    heap.now = now;
    // The first entry of a name counts.
    jinja::Entries variables = {{"messages"sv, MessagesToValue(messages, heap)},
                                {"add_generation_prompt"sv, add_generation_prompt}};
    for (const Json* source : {&kwargs, &templates_->special_tokens}) {
      if (const jinja::Value value = ToValue(*source, heap);
          const auto* dict = value.As<jinja::Dict>()) {
        variables.insert(variables.end(), dict->entries->begin(), dict->entries->end());
      }
    }
    variables.insert(variables.end(), {{"tools"sv, jinja::None()}, {"documents"sv, jinja::None()}});
    return jinja::Interpret(chosen->second, std::move(variables), heap);
  } catch (const jinja::Error& error) {
    return InputError("chat template ", error.what());
  }
}

}  // namespace cohort
