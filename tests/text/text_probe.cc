// Usage: text_probe FOLDER. Answers each line of JSON on standard input with one on standard
// output.

#include <iostream>

#include "runtime/base/json.h"
#include "runtime/base/status.h"
#include "text/answer.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace cohort {
namespace {

absl::StatusOr<Json> Render(const ChatTemplate& chat, Json& request) {
  ASSIGN_OR_RETURN(const std::string text,
                   chat.Render(request["messages"], request["kwargs"],
                               request.value("add_generation_prompt", true)));
  return Json(text);
}

// With "growing", the answer to a chat without tools, after each byte and then whole.
Json Parse(CallSyntax syntax, Json& request) {
  const std::string text = request["parse"];
  const ThoughtMarks* const opened = ThoughtOpenedBy(request.value("prompt", ""));
  if (!request.value("growing", false)) {
    const ModelAnswer answer =
        ReadAnswer({text, opened, request.value("ended", true)}, syntax, request["tools"]);
    Json exact = Json::array();
    for (const ToolCall& call : answer.calls) exact.push_back(call.arguments);
    return Json::array({answer.ToMessage(), exact});
  }
  Json messages = Json::array();
  for (size_t size = 0; size <= text.size(); ++size)
    messages.push_back(ReadAnswer({SettledPart(text.substr(0, size), {}), opened}).ToMessage());
  messages.push_back(ReadAnswer({text, opened}).ToMessage());
  return messages;
}

absl::StatusOr<Json> Answer(const char* folder, Json request) {
  if (request.contains("parse")) {
    static const CallSyntax syntax = SyntaxOf(ChatTemplate::Load(folder).value());
    return Parse(syntax, request);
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
  if (request.contains("shares_with")) {
    ASSIGN_OR_RETURN(const auto other, Tokenizer::Load(request["shares_with"].get<std::string>()));
    return Json(other == *loaded);
  }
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
