#include "rollout/chat/turn.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "data/prompt_builder.h"
#include "model/policy/model.h"
#include "runtime/base/status.h"
#include "text/argument_types.h"

namespace cohort {
namespace {

int64_t BytesOfText(const Json& value) {
  if (!value.is_structured())
    return value.is_string() ? std::ssize(value.get_ref<const std::string&>()) : 1;
  if (value.contains("image") && value.value("type", Json()) == "image") return 1;
  int64_t bytes = 1;
  for (const auto& [key, item] : value.items()) bytes += std::ssize(key) + BytesOfText(item);
  return bytes;
}

}  // namespace

bool SurelyExceeds(int64_t bytes, int64_t tokens) {
  constexpr int64_t kMostBytesOfToken = 256;
  return bytes > std::min(kMostBytesOfToken * tokens, kMaxPromptBytes);
}

bool SurelyExceeds(const ChatRequest& request, int64_t tokens) {
  const Chat& chat = request.chat;
  return SurelyExceeds(request.text ? std::ssize(*request.text)
                                    : BytesOfText(chat.messages) + BytesOfText(chat.tools) +
                                          BytesOfText(chat.template_arguments),
                       tokens);
}

Turn::Turn(const Model& model, CallSyntax syntax, const Json& tools, const ChatRequest& request,
           const v1::Prompt& input)
    // Without tools, an agent reads whatever looks like a call itself.
    : model_(model),
      syntax_(tools.is_null() ? CallSyntax::kNone : syntax),
      tools_(tools),
      request_(request),
      input_(input) {
  constexpr size_t kLeadInTokens = 24;
  const std::span<const int32_t> ids(input.token_ids().data(), input.token_ids_size());
  lead_in_ = model.tokenizer->Decode(ids.last(std::min(ids.size(), kLeadInTokens)), false);
  opened_ = ThoughtOpenedBy(lead_in_);
}

bool Turn::HasEndToken(std::span<const int32_t> tokens) const {
  return !tokens.empty() && std::ranges::count(model_.config.end_token_ids, tokens.back()) > 0;
}

std::string Turn::TextOf(std::span<const int32_t> tokens) const {
  return model_.tokenizer->DecodeWithoutControlTokens(
      tokens.first(tokens.size() - HasEndToken(tokens)));
}

ModelAnswer Turn::Read(absl::string_view text, bool ended) const {
  if (request_.text) return {.text = std::string(text)};
  return ReadAnswer({text, opened_, ended}, syntax_, tools_);
}

ModelAnswer Turn::Settled(std::span<const int32_t> tokens) const {
  if (syntax_ != CallSyntax::kNone) return {};
  return Read(SettledPart(TextOf(tokens), request_.stop_strings), /*ended=*/false);
}

ChatAnswer Turn::Answer(std::span<const int32_t> tokens, bool truncated) const {
  std::string text = TextOf(tokens);
  size_t end = text.size();
  for (const std::string& stop : request_.stop_strings) end = std::min(end, text.find(stop));
  text.resize(end);
  ChatAnswer answer = {Read(text, !truncated),
                       model_.tokenizer->DecodeWithoutControlTokens(tokens),
                       truncated,
                       HasEndToken(tokens) ? std::optional(tokens.back()) : std::nullopt,
                       input_.token_ids_size(),
                       static_cast<int>(tokens.size())};
  if (!request_.function.empty())
    std::erase_if(answer.calls,
                  [&](const ToolCall& call) { return call.name != request_.function; });
  if (request_.one_call && answer.calls.size() > 1) answer.calls.resize(1);
  return answer;
}

absl::StatusOr<std::vector<int32_t>> Turn::BeginCall(std::span<const int32_t> tokens) const {
  const std::string text = TextOf(tokens);
  const auto* const closed = std::ranges::find_if(kThoughtMarks, [&](const ThoughtMarks& marks) {
    return absl::StrContains(text, marks.close);
  });
  const std::string function = tools_.size() == 1 ? NameOfTool(tools_[0]) : request_.function;
  std::string opening = CallOpening(syntax_, function);
  size_t kept = 0;
  if (closed != std::end(kThoughtMarks)) {
    for (size_t enough = tokens.size(); kept < enough;) {
      const size_t middle = (kept + enough) / 2;
      if (absl::StrContains(TextOf(tokens.first(middle)), closed->close)) {
        enough = middle;
      } else {
        kept = middle + 1;
      }
    }
    opening = absl::StrCat(closed->gap, opening);
  } else if (opened_ != nullptr) {
    opening = absl::StrCat(opened_->trail, opened_->close, opened_->gap, opening);
  }
  ASSIGN_OR_RETURN(std::vector<int32_t> begun,
                   model_.tokenizer->Encode(opening, /*add_special_tokens=*/false));
  begun.insert(begun.begin(), tokens.begin(), tokens.first(kept).end());
  return begun;
}

absl::StatusOr<ChatAnswer> Turn::Take(int max_tokens, const Draw& draw) const {
  ASSIGN_OR_RETURN(const v1::Sample first, draw(input_, max_tokens, request_.stop_strings));
  const std::span<const int32_t> drawn(first.token_ids().data(), first.token_ids_size());
  ChatAnswer answer = Answer(drawn, first.truncated());
  if (!request_.needs_call || !answer.calls.empty()) return answer;
  if (answer.truncated && !AfterThoughts({answer.whole, opened_})) return answer;

  ASSIGN_OR_RETURN(std::vector<int32_t> tokens, BeginCall(drawn));
  const int room = max_tokens - static_cast<int>(tokens.size());
  if (room <= 0) {
    answer.truncated = true;
    return answer;
  }
  v1::Prompt begun = input_;
  begun.mutable_token_ids()->Add(tokens.begin(), tokens.end());
  std::vector<std::string> stop_strings = request_.stop_strings;
  if (!CallClosing(syntax_).empty()) stop_strings.emplace_back(CallClosing(syntax_));
  ASSIGN_OR_RETURN(const v1::Sample rest, draw(begun, room, stop_strings));
  tokens.insert(tokens.end(), rest.token_ids().begin(), rest.token_ids().end());
  return Answer(tokens, rest.truncated());
}

}  // namespace cohort
