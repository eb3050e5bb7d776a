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

absl::StatusOr<Transcript::Input> Transcript::Read(const Chat& chat) const {
  Example example = {.columns = columns_, .tools = chat.tools};
  ASSIGN_OR_RETURN(Conversation conversation, Conversation::Parse(chat.messages));
  example.messages = std::move(conversation).ToMessages(example.images);
  if (!example.images.empty() && !builder_.takes_images())
    return InputError("it has an image, but the model takes only text");
  // A path would have the worker read its own files for a stranger.
  const auto is_file = [](const Json& image) {
    return image.is_string() && StringOf(image).starts_with("data:");
  };
  if (!std::ranges::all_of(example.images, is_file))
    return InputError("an image must be a data URI");

  Input input = {.key = Checksum(DumpJson(chat.tools))};
  const Turn* earlier = nullptr;
  std::optional<PromptBuilder::Answered> after;
  int64_t images = 0, earlier_images = 0;
  for (int index = 0; index < std::ssize(chat.messages); ++index) {
    input.key = WithMessage(input.key, chat.messages[index]);
    images += CountImages(example.messages[index]);
    const auto found = turns_.find(input.key);
    if (found == turns_.end()) continue;
    earlier = &found->second;
    after = {index, earlier->ended};
    earlier_images = images;
  }
  example.images.erase(example.images.begin(), example.images.begin() + earlier_images);
  ASSIGN_OR_RETURN(const v1::Prompt added, builder_.BuildTurn(example, after));
  if (earlier != nullptr)
    input.path = Slice(branches_[earlier->branch].input.path, 0, earlier->end);
  Append(added, input.path);
  input.prompt_length = earlier != nullptr ? earlier->prompt_length : input.path.token_ids_size();
  return input;
}

void Transcript::Record(Input input, const v1::Sample& drawn, std::span<const int32_t> versions,
                        const Json& answer, bool ended) {
  const auto goes_on = [&](const Branch& branch) {
    return SharedLength(branch.input.path, input.path) == branch.input.path.token_ids_size();
  };
  last_branch_ = std::ranges::find_if(branches_, goes_on) - branches_.begin();
  if (last_branch_ == branches_.size()) branches_.emplace_back();
  Branch& branch = branches_[last_branch_];
  if (!branch.targets.empty()) input.prompt_length = branch.input.prompt_length;
  for (const int32_t id : drawn.token_ids()) {
    branch.targets.push_back(input.path.token_ids_size());
    input.path.add_token_ids(id);
  }
  branch.logprobs.insert(branch.logprobs.end(), drawn.logprobs().begin(), drawn.logprobs().end());
  if (drawn.routing().size() > branch.routing.size())
    branch.routing.append(drawn.routing(), branch.routing.size());
  branch.versions.insert(branch.versions.end(), versions.begin(), versions.end());
  if (!answer.is_null())
    turns_[WithMessage(input.key, answer)] = {last_branch_, input.path.token_ids_size(),
                                              input.prompt_length, ended};
  branch.input = std::move(input);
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
