#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "runtime/base/json_fwd.h"
#include "text/chat_template.h"

// How the families of models write a call of a tool.
namespace cohort {

enum class CallSyntax {
  kNone,
  kJsonInTags,  // <tool_call>{"name": …, "arguments": …}</tool_call>
  kXml,         // <tool_call><function=…><parameter=…>
  kBareJson,    // {"name": …, "parameters": …}
  kGemma,       // <|tool_call>call:…{…}<tool_call|>
};

inline constexpr absl::string_view kGemmaCallOpen = "<|tool_call>";
inline constexpr absl::string_view kGemmaCallClose = "<tool_call|>";

// How the template writes a call. kNone if it does not, or in a way that is not known.
CallSyntax SyntaxOf(const ChatTemplate& chat);

// How a call of this function begins, or of any if the name is empty.
std::string CallOpening(CallSyntax syntax, absl::string_view function);
// Empty if only the end of the turn ends a call.
absl::string_view CallClosing(CallSyntax syntax);

struct ToolCall {
  std::string name;
  std::string arguments;  // As JSON, with every digit that the model wrote.
};

struct CallReader {
  // Takes the calls that `text` begins with, which may be none. Gives nothing if one begins that is
  // malformed or unfinished.
  std::optional<std::vector<ToolCall>> Take(absl::string_view& text) const;

  CallSyntax syntax = CallSyntax::kNone;
  const Json& tools;  // Null or the schemas, which give the arguments their types.
  bool ended = true;  // Or else the text was cut off.
};

}  // namespace cohort
