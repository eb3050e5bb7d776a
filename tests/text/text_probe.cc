// Usage: text_probe FOLDER. Answers each line of JSON on standard input with one on standard
// output.

#include <iostream>

#include "runtime/base/json.h"
#include "runtime/base/status.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"
#include "text/tool_calls.h"

namespace cohort {
namespace {

absl::StatusOr<Json> Render(const ChatTemplate& chat, Json& request) {
  ASSIGN_OR_RETURN(const std::string text,
                   chat.Render(request["messages"], request["kwargs"],
                               request.value("add_generation_prompt", true)));
  return Json(text);
}

absl::StatusOr<Json> Answer(const char* folder, Json request) {
  if (request.contains("parse")) {
    static const CallSyntax syntax = SyntaxOf(ChatTemplate::Load(folder).value());
    return Json::array(
        {ParseTurn({request["parse"].get<std::string>(), request["ended"], request["in_thought"]},
                   syntax, request["tools"])});
  }
  if (request.contains("template")) {
    ASSIGN_OR_RETURN(const ChatTemplate chat,
                     ChatTemplate::Parse(request["template"].get<std::string>(), Json()));
    return Render(chat, request);
  }
  if (request.contains("messages")) {
    static const auto chat = ChatTemplate::Load(folder);
    RETURN_IF_ERROR(chat.status());
    return Render(*chat, request);
  }
  static const auto loaded = Tokenizer::Load(folder);
  RETURN_IF_ERROR(loaded.status());
  const Tokenizer& tokenizer = **loaded;
  const bool special = request.value("special", false);
  if (request.contains("encode")) {
    ASSIGN_OR_RETURN(const auto ids,
                     tokenizer.Encode(request["encode"].get<std::string>(), special));
    return Json(ids);
  }
  if (request.contains("decode")) {
    return Json(tokenizer.Decode(request["decode"].get<std::vector<int32_t>>(), !special));
  }
  return Json{{"bos", tokenizer.bos_id().value_or(-1)},
              {"eos", tokenizer.eos_id().value_or(-1)},
              {"size", tokenizer.size()}};
}

}  // namespace
}  // namespace cohort

int main(int, char** argv) {
  std::ios::sync_with_stdio(false);
  for (std::string line; std::getline(std::cin, line);) {
    const auto answer = cohort::Answer(argv[1], cohort::ParseJson(line).value());
    const cohort::Json error = {{"error", answer.status().ToString()}};
    // Unlike DumpJson, this throws on invalid UTF-8.
    std::cout << (answer.ok() ? *answer : error).dump() << '\n';
  }
}
