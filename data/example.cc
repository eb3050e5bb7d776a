#include "data/example.h"

#include <utility>

#include "absl/strings/escaping.h"
#include "data/conversation.h"
#include "runtime/base/status.h"
#include "text/thoughts.h"

namespace cohort {
namespace {

void EncodeBytes(Json& value) {
  if (value.is_binary()) {
    const std::vector<uint8_t>& bytes = value.get_binary();
    value = absl::Base64Escape({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  } else if (value.is_structured()) {
    for (Json& item : value) EncodeBytes(item);
  }
}

// The built-in rewards read the first by default, and ms-swift's read the second.
void SetReference(Json reference, Json& row) {
  if (const auto split = reference.is_string() ? SplitThought(StringOf(reference)) : std::nullopt)
    reference = std::string(split->text);
  for (const char* name : {"answer", "solution"}) {
    if (row[name].is_null()) row[name] = reference;
  }
}

// For sampling, a last assistant message or an instruction's answer is the reference.
absl::Status TakeReference(Conversation& conversation, const RowParts& parts, Json& row) {
  if (parts.completion.is_string()) SetReference(parts.completion, row);
  if (conversation.LastRole() != "assistant") return absl::OkStatus();
  if (parts.column == "prompt") {
    return InputError(
        "the prompt ends with an assistant message. Remove it or, if it is the "
        "reference answer, rename the column to 'messages'.");
  }
  SetReference(conversation.PopText(), row);
  return absl::OkStatus();
}

absl::Status NoTarget(const RowParts& parts, int example = -1) {
  return InputError("the row has no target to train on: ",
                    example < 0 ? "no answer among its messages"
                                : absl::StrCat("message ", example + 1, " is only an example"),
                    ", and nothing in '", parts.completion_column,
                    "'. Set dataset.completion_column to the column that holds the answer.");
}

// With a completion, only that is trained on. The prompt's assistant messages are examples, also
// where the completion is missing.
absl::Status AddAnswers(Conversation& conversation, RowParts& parts) {
  const bool ends_with_answer = conversation.LastRole() == "assistant";
  const int example = conversation.Find("assistant");
  // After examples, an empty list is more likely one of messages than an answer in JSON.
  if (parts.is_empty_list && example >= 0) {
    parts.completion = nullptr;
    parts.has_empty_completion = true;
  }
  if (parts.completion.is_null()) {
    const bool is_whole = parts.column != "prompt" && parts.prompt.is_array();
    const bool lacks_completion = is_whole ? parts.has_empty_completion && !ends_with_answer
                                           : parts.has_empty_completion || !ends_with_answer;
    if (lacks_completion) return NoTarget(parts, example);
    conversation.MarkAnswers();
    return absl::OkStatus();
  }
  if (ends_with_answer) {
    return InputError("the messages end with an answer, and '", parts.completion_column,
                      "' holds another. Remove one.");
  }
  Json messages = parts.completion;
  if (messages.is_string())
    messages = Json::array({{{"role", "assistant"}, {"content", messages}}});
  absl::StatusOr<Conversation> answer = Conversation::Parse(std::move(messages));
  if (!answer.ok()) return WithContext(answer.status(), parts.completion_column);
  if (answer->DropRepeated(conversation)) parts.new_rule = "its answer, which repeats the prompt";
  // The programs that have these layouts train on the answers in `history` too.
  conversation.MarkAnswers(/*are_examples=*/!parts.is_instruction);
  answer->MarkAnswers();
  conversation.Append(*std::move(answer));
  return absl::OkStatus();
}

// All of its tokens are targets.
absl::StatusOr<Example> DocumentOf(RowParts parts, const RowLayout& layout) {
  if (!parts.completion.is_string() || IsAbsent(parts.completion)) return NoTarget(parts);
  if (!parts.images.empty())
    return InputError("a row with an image needs a prompt, not just a 'text'");
  if (layout.wants_roles) {
    return InputError(
        "assistant_only_loss is true, but a 'text' does not say which parts are the assistant's. "
        "Give the row as 'messages', or remove the setting to train on all of it.");
  }
  return Example{.columns = Json::object(), .completion = std::move(parts.completion)};
}

absl::StatusOr<Conversation> ConversationOf(RowParts& parts, const RowLayout& layout, Json& row) {
  ASSIGN_OR_RETURN(Conversation conversation, Conversation::Parse(parts.prompt));
  ASSIGN_OR_RETURN(Conversation earlier, Conversation::Parse(std::move(parts.earlier)));
  RETURN_IF_ERROR(conversation.Prepend(std::move(earlier)));
  RETURN_IF_ERROR(layout.has_answers ? AddAnswers(conversation, parts)
                                     : TakeReference(conversation, parts, row));
  conversation.ReadImageTags();
  if (layout.takes_images) {
    RETURN_IF_ERROR(conversation.PlaceImages(std::move(parts.images)));
  } else if (!parts.images.empty() || conversation.HasImages()) {
    return InputError("the row has an image, but the model takes only text");
  }
  if (layout.has_answers && conversation.Answers().empty()) return NoTarget(parts);
  if (const auto forced = conversation.Forced();
      layout.has_answers && !layout.trains_all && !forced.empty()) {
    return InputError("message ", forced[0] + 1, " has 'train' on, but it is no assistant's. Only ",
                      "assistant_only_loss: false trains on the others.");
  }
  // No later token can change what is learned of the answers.
  if (!layout.trains_all) conversation.EndAtLastAnswer();
  if (conversation.IsEmpty() && !(layout.may_be_blank && conversation.LastRole() == "user"))
    return InputError("the prompt is empty");
  if (conversation.IsRespelt()) parts.new_rule = "the calls, reasoning or masks of its messages";
  return conversation;
}

// A table's cell holds them as JSON.
absl::Status ReadTemplateArguments(Cells& cells, RowParts& parts) {
  constexpr const char* kName = "chat_template_kwargs";
  Json arguments = cells.Take(kName);
  if (IsAbsent(arguments)) return absl::OkStatus();
  if (arguments.is_string()) {
    arguments = ParsePythonJson(StringOf(arguments)).value_or(Json());
    parts.new_rule = absl::StrCat("its '", kName, "'");
  }
  if (!arguments.is_object()) return InputError("'", kName, "' is not a JSON object");
  cells.rest()[kName] = std::move(arguments);
  return absl::OkStatus();
}

absl::StatusOr<Example> ExampleOf(RowParts parts, const RowLayout& layout, Json row) {
  const bool is_text =
      parts.prompt.is_string() && (!layout.has_answers || parts.completion.is_string());
  const bool has_more = !parts.earlier.empty() || !parts.tools.is_null();
  ASSIGN_OR_RETURN(Conversation conversation, ConversationOf(parts, layout, row));
  const bool job_chats = layout.is_chat || !layout.system_prompt.empty() ||
                         (parts.is_instruction && layout.has_chat_template);
  const bool needs_chat = has_more || conversation.HasImages();
  Example example = {.tools = std::move(parts.tools), .new_rule = parts.new_rule};
  example.is_made_chat = is_text && !job_chats && needs_chat;
  if (is_text && layout.follows_rows && !needs_chat)
    example.new_rule = "its text, which is a message since other rows are chats";
  if (is_text && !job_chats && !example.is_made_chat) {
    if (layout.has_answers) SetReference(example.completion = conversation.PopText(), row);
    example.text = conversation.PopText() + (parts.is_instruction ? "\n" : "");
  } else {
    if (!layout.system_prompt.empty() && conversation.Find("developer") >= 0)
      example.new_rule = "its developer's message, which wins over dataset.system_prompt";
    conversation.AddSystemPrompt(layout.system_prompt);
    example.answers = conversation.Answers();
    example.masked = conversation.Masked();
    example.messages = std::move(conversation).ToMessages(example.images);
    EncodeBytes(example.messages);
    if (layout.has_answers) {
      Json::array_t& messages = example.messages.get_ref<Json::array_t&>();
      const auto last = messages.begin() + example.answers.back();
      example.completion = Json::array_t(last, messages.end());
      messages.erase(last, messages.end());
      SetReference(example.completion[0]["content"], row);
    }
  }
  example.prompt_column[parts.column] = parts.prompt.is_string() ? parts.prompt : example.messages;
  EncodeBytes(row);
  example.columns = std::move(row);
  return example;
}

}  // namespace

absl::StatusOr<Example> ParseExample(Json row, const RowLayout& layout) {
  Cells cells(std::move(row));
  ASSIGN_OR_RETURN(RowParts parts, FindParts(cells, layout));
  RETURN_IF_ERROR(ReadTemplateArguments(cells, parts));
  std::string name = parts.layout;
  std::vector<std::string> unread = cells.Unread();
  ASSIGN_OR_RETURN(Example example, parts.prompt.is_null() ? DocumentOf(std::move(parts), layout)
                                                           : ExampleOf(std::move(parts), layout,
                                                                       std::move(cells.rest())));
  example.layout = std::move(name);
  example.unread_columns = std::move(unread);
  return example;
}

}  // namespace cohort
