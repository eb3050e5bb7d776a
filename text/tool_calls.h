#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "runtime/base/json_fwd.h"
#include "text/chat_template.h"

// Reads a sampled turn as a message, as transformers' parse_response does.
namespace cohort {

enum class CallSyntax {
  kNone,
  kJsonInTags,  // <tool_call>{"name": …, "arguments": …}</tool_call>
  kXml,         // <tool_call><function=…><parameter=…>
  kBareJson,    // {"name": …, "parameters": …}
};

// How the template writes a call. kNone if it does not, or in a way that is not known.
CallSyntax SyntaxOf(const ChatTemplate& chat);

struct SampledTurn {
  absl::string_view text;          // Without the end token.
  bool ended = true;               // Or else it was cut off.
  bool starts_in_thought = false;  // The prompt ends with <think>.
};

// An assistant message with `content`, and with `reasoning_content` and `tool_calls` if it has any.
// Null if a call is malformed. `tools` is null or the schemas, which give XML's values their types.
Json ParseTurn(const SampledTurn& turn, CallSyntax syntax, const Json& tools);

}  // namespace cohort
