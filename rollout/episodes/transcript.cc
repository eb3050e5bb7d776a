#include "rollout/episodes/transcript.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "data/conversation.h"
#include "data/token_path.h"
#include "runtime/base/hash.h"
#include "runtime/base/random.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// Agents send an answer back without its reasoning or its outer spaces, or with its calls'
// arguments in another order. None of that makes it another answer.
uint64_t WithMessage(uint64_t key, const Json& message) {
  nlohmann::json seen = {message.value("role", Json()), message.value("content", Json())};
  if (seen[0] == "assistant" && seen[1].is_array() && seen[1].size() == 1)
    seen[1] = seen[1][0].value("text", "");
  if (seen[0] == "assistant" && seen[1].is_string())
    seen[1] = std::string(absl::StripAsciiWhitespace(seen[1].get<std::string>()));
  for (const Json& call : message.value("tool_calls", Json::array())) {
    const Json function = call.value("function", Json::object());
    seen.push_back({function.value("name", Json()), function.value("arguments", Json())});
  }
  return Derive(key, Checksum(seen.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)));
}

int64_t CountImages(const Json& message) {
  const Json& content = message["content"];
  return content.is_array() ? std::ranges::count_if(
                                  content, [](const Json& part) { return part["type"] == "image"; })
                            : 0;
}

// Llama's template takes one call in a message. Returns the new place of message `index`.
int SeparateCalls(Json& messages, int index) {
  Json separate = Json::array();
  int place = 0;
  for (int at = 0; at < std::ssize(messages); ++at) {
    Json& message = messages[at];
    if (at == index) place = static_cast<int>(separate.size());
    const Json calls = message.value("tool_calls", Json());
    if (at == index || calls.size() < 2) {
      separate.push_back(std::move(message));
      continue;
    }
    for (const Json& call : calls) {
      message["tool_calls"] = Json::array({call});
      separate.push_back(message);
    }
  }
  messages = std::move(separate);
  return place;
}

// Gemma 4's template names a result after the last call that has its id, even if neither has one.
void GiveCallsIds(Json& messages) {
  for (size_t at = 0; at < messages.size(); ++at) {
    if (!messages[at].contains("tool_calls")) continue;
    size_t result = at;
    for (Json& call : messages[at]["tool_calls"]) {
      const std::string id = absl::StrCat(++result);
      if (!call.contains("id")) call["id"] = id;
      if (result < messages.size() && messages[result]["role"] == "tool")
        messages[result].emplace("tool_call_id", Json(call["id"]));
    }
  }
}

}  // namespace

Json WithoutImageFiles(Json messages) {
  for (Json& message : messages) {
    if (!message.contains("content") || !message["content"].is_array()) continue;
    for (Json& part : message["content"]) {
      if (part.contains("image")) part.erase("image");
    }
  }
  return messages;
}

uint64_t Transcript::Index(const Chat& chat, bool only_grew) {
  const uint64_t start = Checksum(DumpJson(chat.tools) + DumpJson(chat.template_arguments));
  if (keys_.empty() || keys_[0] != start) {
    keys_ = {start};
    messages_.clear();
  }
  if (!only_grew)
    messages_.erase(std::ranges::mismatch(messages_, chat.messages).in1, messages_.end());
  keys_.resize(messages_.size() + 1);
  while (!answered_.empty() && answered_.back() >= std::ssize(messages_)) answered_.pop_back();
  for (int index = static_cast<int>(messages_.size()); index < std::ssize(chat.messages); ++index) {
    keys_.push_back(WithMessage(keys_.back(), chat.messages[index]));
    messages_.push_back(chat.messages[index]);
    if (answers_.contains(keys_.back())) answered_.push_back(index);
  }
  return keys_.back();
}

absl::StatusOr<Example> Transcript::ExampleOf(const Chat& chat, Json messages) const {
  Example example = {.columns = columns_, .tools = chat.tools};
  if (!chat.template_arguments.is_null()) {
    Json& arguments = example.columns["chat_template_kwargs"];
    if (!arguments.is_object()) arguments = Json::object();
    arguments.update(chat.template_arguments);
  }
  ASSIGN_OR_RETURN(Conversation conversation, Conversation::Parse(std::move(messages)));
  example.messages = std::move(conversation).ToMessages(example.images);
  if (!example.images.empty() && !builder_.takes_images())
    return InputError("it has an image, but the model takes only text");
  // A path would have the worker read its own files for a stranger.
  const auto is_file = [](const Json& image) {
    return image.is_string() && StringOf(image).starts_with("data:");
  };
  if (!std::ranges::all_of(example.images, is_file))
    return InputError("an image must be a data URI");
  return example;
}

absl::StatusOr<Transcript::Input> Transcript::Read(const Chat& chat, bool only_grew) {
  if (!chat.tools.is_null() && syntax_ == CallSyntax::kNone) {
    return InputError(
        "there are tools, but the chat template writes no call that Cohort can read. Set "
        "chat_template.");
  }
  Input input = {.key = Index(chat, only_grew)};
  const AnswerEnd* const earlier =
      answered_.empty() ? nullptr : &answers_.at(keys_[answered_.back() + 1]);
  const auto render = [&](Json messages, int answer) -> absl::StatusOr<v1::Prompt> {
    ASSIGN_OR_RETURN(Example example, ExampleOf(chat, std::move(messages)));
    return Following(std::move(example), answer, earlier);
  };
  ASSIGN_OR_RETURN(const v1::Prompt added, abridger_.Following(chat.messages, answered_, render));
  if (earlier != nullptr)
    input.path = Slice(branches_[earlier->branch].input.path, 0, earlier->end);
  Append(added, input.path);
  input.prompt_length = earlier != nullptr ? earlier->prompt_length : input.path.token_ids_size();
  return input;
}

absl::StatusOr<v1::Prompt> Transcript::Following(Example example, int index,
                                                 const AnswerEnd* earlier) const {
  if (syntax_ == CallSyntax::kBareJson) index = SeparateCalls(example.messages, index);
  if (syntax_ == CallSyntax::kGemma) GiveCallsIds(example.messages);
  if (earlier == nullptr) return builder_.BuildTurn(example, std::nullopt);
  if (syntax_ == CallSyntax::kGemma && example.messages[index].contains("tool_calls"))
    return FollowingGemmaCalls(std::move(example), index, *earlier);
  for (int at = 0; at <= index; ++at) {
    example.images.erase(example.images.begin(),
                         example.images.begin() + CountImages(example.messages[at]));
  }
  return builder_.BuildTurn(example, {{index, earlier->end_token.has_value()}});
}

// Gemma 4's template shows results only beside their calls, and within the model's turn.
absl::StatusOr<v1::Prompt> Transcript::FollowingGemmaCalls(Example example, int index,
                                                           const AnswerEnd& earlier) const {
  example.messages[index]["content"] = "";  // It would come after the results.
  size_t later_calls = 0;
  for (int at = index + 1; at < std::ssize(example.messages); ++at)
    later_calls += example.messages[at].value("tool_calls", Json()).size();
  ASSIGN_OR_RETURN(const v1::Prompt whole, builder_.BuildTurn(example, std::nullopt));
  const std::optional<int32_t> close = tokenizer_.Find(kGemmaCallClose);
  const int size = whole.token_ids_size();
  for (int end = size; end > 0; --end) {
    if (whole.token_ids(end - 1) != close || later_calls-- > 0) continue;
    const bool was_sampled = end < size && whole.token_ids(end) == earlier.end_token;
    return Slice(whole, end + was_sampled, size);
  }
  return InputError("the chat template's ", kGemmaCallClose, " is no token of the model's");
}

size_t Transcript::BranchOf(const v1::Prompt& path) const {
  const auto goes_on = [&](const Branch& branch) {
    return SharedLength(branch.input.path, path) == branch.input.path.token_ids_size();
  };
  return std::ranges::find_if(branches_, goes_on) - branches_.begin();
}

size_t Transcript::KnownRouting(const v1::Prompt& path) const {
  if (branches_.empty() || branches_[0].routing.empty()) return 0;
  const size_t branch = BranchOf(path);
  return branch == branches_.size() ? 0 : branches_[branch].routing.size();
}

void Transcript::Record(const v1::Prompt& path, int prompt_length, const v1::Sample& drawn,
                        std::span<const int32_t> versions) {
  last_branch_ = BranchOf(path);
  if (last_branch_ == branches_.size()) branches_.emplace_back();
  Branch& branch = branches_[last_branch_];
  if (branch.targets.empty()) branch.input.prompt_length = prompt_length;
  v1::Prompt& own = branch.input.path;
  CopyRest(path, own.token_ids_size(), own);
  for (const int32_t id : drawn.token_ids()) {
    branch.targets.push_back(own.token_ids_size());
    own.add_token_ids(id);
  }
  branch.logprobs.insert(branch.logprobs.end(), drawn.logprobs().begin(), drawn.logprobs().end());
  branch.routing += drawn.routing();
  branch.versions.insert(branch.versions.end(), versions.begin(), versions.end());
}

void Transcript::EndAnswer(const Input& input, const ChatAnswer& answer) {
  const Input& last = branches_[last_branch_].input;
  answers_[WithMessage(input.key, answer.ToMessage())] = {last_branch_, last.path.token_ids_size(),
                                                          last.prompt_length, answer.end_token};
}

void Transcript::LimitToShared(const v1::Prompt& path, int& length) const {
  for (const Branch& branch : branches_)
    length = std::min({length, branch.input.prompt_length, SharedLength(path, branch.input.path)});
}

std::vector<int32_t> Transcript::LastCompletion() const {
  if (branches_.empty()) return {};
  const Input& input = branches_[last_branch_].input;
  return {input.path.token_ids().begin() + input.prompt_length, input.path.token_ids().end()};
}

void Transcript::Export(int shared, size_t routing_bytes, v1::Sample& sample,
                        std::string& shared_routing) const {
  v1::Episode& episode = *sample.mutable_episode();
  for (const Branch& branch : branches_) {
    const v1::Prompt& path = branch.input.path;
    v1::Episode::Branch& exported = *episode.add_branches();
    *exported.mutable_path() = Slice(path, shared, path.token_ids_size());
    exported.set_prompt_length(branch.input.prompt_length - shared);
    const size_t first = (shared - 1) * routing_bytes;
    if (shared_routing.empty()) shared_routing = branch.routing.substr(0, first);
    // Rows after the last target change no loss.
    std::string routing = branch.routing;
    routing.resize((path.token_ids_size() - 1) * routing_bytes);
    exported.set_routing(routing.substr(first));
    for (const int target : branch.targets) {
      exported.add_targets(target - shared);
      sample.add_token_ids(path.token_ids(target));
    }
    sample.mutable_logprobs()->Add(branch.logprobs.begin(), branch.logprobs.end());
    episode.mutable_policy_versions()->Add(branch.versions.begin(), branch.versions.end());
  }
}

}  // namespace cohort
