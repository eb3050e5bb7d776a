#include "rollout/episodes/messages.h"

#include <algorithm>

#include "absl/strings/escaping.h"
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

}  // namespace cohort
