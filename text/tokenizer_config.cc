#include "text/tokenizer_config.h"

#include <map>

#include "absl/strings/numbers.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

absl::StatusOr<Json> ReadOptionalObject(const fs::path& path) {
  if (!IsFile(path)) return Json::object();
  ASSIGN_OR_RETURN(Json json, ReadJsonFile(path));
  if (!json.is_object()) return InputError(path.string(), ": expected a JSON object");
  return json;
}

void AddSpecialTokens(const Json& settings, Json& tokens) {
  for (const auto& [name, value] : settings.items()) {
    if (name.ends_with("special_tokens") && value.is_object()) AddSpecialTokens(value, tokens);
    if (!name.ends_with("_token")) continue;
    const Json& content = value.contains("content") ? value["content"] : value;
    if (content.is_string()) tokens[name] = content;
  }
}

Json InOrderOfIds(const Json& tokens) {
  std::map<int64_t, Json> by_id;
  for (const auto& [key, token] : tokens.items()) {
    int64_t id = 0;
    if (absl::SimpleAtoi(key, &id) && token.contains("content") && token["content"].is_string())
      by_id[id] = token;
  }
  Json list = Json::array();
  for (auto& [id, token] : by_id) list.push_back(std::move(token));
  return list;
}

}  // namespace

absl::StatusOr<TokenizerConfig> LoadTokenizerConfig(const fs::path& folder) {
  ASSIGN_OR_RETURN(const Json settings, ReadOptionalObject(folder / "tokenizer_config.json"));
  TokenizerConfig config;
  config.special_tokens = Json::object();
  config.chat_template = settings.value("chat_template", Json());
  config.added_tokens = InOrderOfIds(settings.value("added_tokens_decoder", Json()));
  AddSpecialTokens(settings, config.special_tokens);
  // As in transformers, the older file counts, and wins, unless the config lists the added tokens.
  if (!settings.contains("added_tokens_decoder")) {
    ASSIGN_OR_RETURN(const Json older, ReadOptionalObject(folder / "special_tokens_map.json"));
    AddSpecialTokens(older, config.special_tokens);
  }
  return config;
}

}  // namespace cohort
