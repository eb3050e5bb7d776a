#include "rollout/episodes/messages.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

Json ImagePart(const std::string& file) {
  return {{"type", "image"}, {"image", "data:;base64," + absl::Base64Escape(file)}};
}

Json AsParts(const Json& content) {
  return content.is_array() ? content : Json::array({{{"type", "text"}, {"text", content}}});
}

}  // namespace

std::string BeforeStop(std::string text, std::span<const std::string> stop_strings) {
  for (const std::string& stop : stop_strings) text.resize(std::min(text.size(), text.find(stop)));
  return text;
}

absl::StatusOr<Json> MessagesOf(const v1::Prompt& row) {
  ASSIGN_OR_RETURN(Json messages, ParseJson(row.messages_json()));
  auto image = row.images().begin();
  for (Json& message : messages) {
    if (!message["content"].is_array()) continue;
    for (Json& part : message["content"]) {
      if (part["type"] == "image") part = ImagePart((image++)->data());
    }
  }
  return messages;
}

Json ContentOf(const v1::PlayResponse::Result& result) {
  std::string text;
  Json parts = Json::array();
  for (const v1::PlayResponse::Block& block : result.content()) {
    text += block.text();
    parts.push_back(block.has_image() ? ImagePart(block.image()) : AsParts(block.text())[0]);
  }
  return std::ranges::any_of(result.content(), &v1::PlayResponse::Block::has_image) ? parts
                                                                                    : Json(text);
}

void AppendContent(const Json& content, Json& message) {
  Json& own = message["content"];
  if (own.is_string() && content.is_string()) {
    own.get_ref<std::string&>() += content.get_ref<const std::string&>();
    return;
  }
  own = AsParts(own);
  for (const Json& part : AsParts(content)) own.push_back(part);
}

ReadAnswer ReadTurn(const Model& model, CallSyntax syntax, const v1::Prompt& input,
                    const v1::Sample& drawn, const Json& tools,
                    std::span<const std::string> stop_strings) {
  const Tokenizer& tokenizer = *model.tokenizer;
  const std::span<const int32_t> ids(drawn.token_ids().data(), drawn.token_ids_size());
  ReadAnswer read = {.text = tokenizer.DecodeWithoutControlTokens(ids),
                     .ended = std::ranges::count(model.config.end_token_ids, ids.back()) > 0};
  const std::span<const int32_t> prompt(input.token_ids().data(), input.token_ids_size());
  const std::string opening =
      tokenizer.Decode(prompt.last(std::min<size_t>(prompt.size(), 16)), false);
  const std::string text = BeforeStop(
      tokenizer.DecodeWithoutControlTokens(ids.first(ids.size() - read.ended)), stop_strings);
  const bool in_thought = absl::EndsWith(absl::StripTrailingAsciiWhitespace(opening), "<think>");
  // Without tools, an agent reads whatever looks like a call itself.
  read.message = ParseTurn({text, !drawn.truncated(), in_thought},
                           tools.is_null() ? CallSyntax::kNone : syntax, tools);
  if (read.message.is_null()) read.message = {{"role", "assistant"}, {"content", text}};
  return read;
}

}  // namespace cohort
