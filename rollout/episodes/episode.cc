#include "rollout/episodes/episode.h"

#include <algorithm>
#include <cmath>

#include "absl/time/clock.h"
#include "job/methods.h"
#include "rewards/spec/episode_spec.h"
#include "rollout/episodes/messages.h"
#include "runtime/base/random.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

// No token is longer, so a result beyond this many bytes for each is dropped without tokenizing it.
constexpr int64_t kMostBytesOfToken = 256;

}  // namespace

Episode::Episode(EpisodeContext& context, const v1::Assignment& assignment, int index)
    : context_(context),
      assignment_(assignment),
      index_(index),
      transcript_(context.builder,
                  ParseJson(assignment.prompt().columns_json()).value_or(Json::object())),
      sampler_(context, assignment.sampling()),
      stream_(context.environment.Open()) {
  sample_.mutable_episode()->set_end(v1::Episode::ANSWER);
  sample_.set_policy_version(INT32_MAX);
}

absl::StatusOr<v1::PlayResponse> Episode::Ask(const v1::PlayRequest& request) {
  const absl::Time began = absl::Now();
  absl::StatusOr<v1::PlayResponse> response = stream_->Ask(request);
  v1::Episode& episode = *sample_.mutable_episode();
  if (request.has_calls() || request.has_answer_json())
    episode.set_tool_seconds(episode.tool_seconds() + absl::ToDoubleSeconds(absl::Now() - began));
  if (response.ok() && response->has_reward() && !request.has_finish())
    return InputError("the environment gave a reward before the finish. Give their sum there.");
  return response;
}

void Episode::Start(v1::PlayRequest::Reset reset) {
  status_ = Catching([&] { return Begin(std::move(reset)); });
}

absl::Status Episode::Begin(v1::PlayRequest::Reset reset) {
  v1::PlayRequest request;
  (*request.mutable_reset() = std::move(reset)).set_sample(index_);
  ASSIGN_OR_RETURN(const v1::PlayResponse response, Ask(request));
  if (context_.spec.has_agent()) {
    RETURN_IF_ERROR(TakeRequest(response));
  } else {
    ASSIGN_OR_RETURN(chat_.messages, MessagesOf(assignment_.prompt()));
    if (response.results_size() > 1)
      return InputError("the environment gave ", response.results_size(), " results for a reset");
    for (const v1::PlayResponse::Result& result : response.results()) {
      if (result.failed())
        return InputError("the environment's reset failed: ",
                          DumpJson(ContentOf(result)).substr(0, 200));
      AppendContent(ContentOf(result), chat_.messages.back());
    }
    ASSIGN_OR_RETURN(input_, transcript_.Read(chat_));
    if (response.results().empty() &&
        !std::ranges::equal(input_->path.token_ids(), assignment_.prompt().token_ids()))
      return absl::FailedPreconditionError(
          "the worker's chat template gives another prompt than the learner's");
  }
  prompt_messages_ = chat_.messages;
  if (!input_) return absl::OkStatus();
  const int length = input_->path.token_ids_size();
  const int limit = LongestEpisodePrompt(context_.spec, assignment_.prompt().token_ids_size());
  if (length <= limit && Room(*input_) > 0) return absl::OkStatus();
  return InputError("the episode's prompt has ", WithCommas(length), " tokens, over ",
                    length > limit
                        ? "the limit of " + WithCommas(limit) + ". Raise max_prompt_length."
                        : "the model's context");
}

absl::Status Episode::TakeRequest(const v1::PlayResponse& response) {
  input_.reset();
  if (response.request_json().empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(request_, ParseJson(response.request_json()));
  Chat chat = {std::move(request_.at("messages")),
               request_.at("tools").empty() ? Json() : request_.at("tools")};
  if (!chat.tools.is_null() && context_.syntax == CallSyntax::kNone)
    return InputError(
        "the agent offers tools, but the chat template writes no call that Cohort can read. Set "
        "chat_template.");
  absl::StatusOr<Transcript::Input> input = transcript_.Read(chat);
  RETURN_IF_ERROR(WithContext(input.status(), "the agent's request"));
  input_ = *std::move(input);
  chat_ = std::move(chat);
  return absl::OkStatus();
}

int Episode::Room(const Transcript::Input& input) const {
  const int prompt =
      std::min(input.prompt_length,
               LongestEpisodePrompt(context_.spec, assignment_.prompt().token_ids_size()));
  const int context = context_.model.config.max_positions;
  return std::min(prompt + assignment_.sampling().max_tokens(), context > 0 ? context : INT_MAX) -
         input.path.token_ids_size();
}

absl::Status Episode::TakeTurn(int max_tokens, std::vector<std::string> stop_strings) {
  v1::Episode& episode = *sample_.mutable_episode();
  const uint64_t key = Derive(Derive(assignment_.random_key(), index_), episode.turns());
  ASSIGN_OR_RETURN(const Engine::Answer drawn,
                   sampler_.Sample(input_->path, max_tokens, key, stop_strings));
  const ReadAnswer read =
      ReadTurn(context_.model, context_.syntax, input_->path, drawn.sample,
               chat_.tools.is_null() ? context_.tools : chat_.tools, stop_strings);
  transcript_.Record(*std::exchange(input_, {}), drawn.sample, drawn.versions, read.message,
                     read.ended);
  chat_.messages.push_back(read.message);
  last_turn_tokens_ = drawn.sample.token_ids_size();
  sample_.set_text(read.text);
  sample_.set_truncated(drawn.sample.truncated());
  sample_.set_policy_version(std::min(sample_.policy_version(), drawn.sample.policy_version()));
  episode.set_turns(episode.turns() + 1);
  episode.set_prefilled_tokens(episode.prefilled_tokens() + drawn.prefilled_tokens);
  return absl::OkStatus();
}

absl::StatusOr<Json> Episode::RunCalls(const Json& calls) {
  v1::PlayRequest request;
  for (const Json& call : calls) {
    v1::PlayRequest::Call& sent = *request.mutable_calls()->add_calls();
    sent.set_name(call["function"]["name"].get<std::string>());
    sent.set_arguments_json(DumpJson(call["function"]["arguments"]));
  }
  v1::Episode& episode = *sample_.mutable_episode();
  const int count = request.calls().calls_size();
  episode.set_calls(episode.calls() + count);
  absl::StatusOr<v1::PlayResponse> response = Ask(request);
  if (response.ok() && response->results_size() != count)
    response = InputError("the environment gave ", response->results_size(), " results for ",
                          Counted(count, "call"));
  episode.set_failed_calls(
      episode.failed_calls() +
      (response.ok() ? std::ranges::count_if(response->results(), &v1::PlayResponse::Result::failed)
                     : count));
  RETURN_IF_ERROR(response.status());
  Json results = Json::array();
  int64_t bytes = 0;
  for (int index = 0; index < count; ++index) {
    for (const auto& block : response->results(index).content()) bytes += std::ssize(block.text());
    results.push_back({{"role", "tool"},
                       {"name", request.calls().calls(index).name()},
                       {"content", ContentOf(response->results(index))}});
  }
  return bytes > kMostBytesOfToken * assignment_.sampling().max_tokens() ? Json() : results;
}

absl::Status Episode::PlayWithTools() {
  v1::Episode& episode = *sample_.mutable_episode();
  while (true) {
    RETURN_IF_ERROR(TakeTurn(Room(*input_), {}));
    const Json calls = chat_.messages.back().value("tool_calls", Json());
    if (sample_.truncated()) break;
    if (calls.is_null()) return absl::OkStatus();
    if (episode.turns() > context_.spec.max_tool_calling_iterations()) {
      episode.set_end(v1::Episode::TURN_LIMIT);
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const Json results, RunCalls(calls));
    if (results.is_null()) break;
    Chat next = chat_;
    next.messages.insert(next.messages.end(), results.begin(), results.end());
    absl::StatusOr<Transcript::Input> input = transcript_.Read(next);
    RETURN_IF_ERROR(WithContext(input.status(), "a tool's result"));
    if (Room(*input) < 0) break;
    chat_ = std::move(next);
    input_ = *std::move(input);
    if (Room(*input_) > 0) continue;
    transcript_.Record(*input_, {}, {}, /*answer=*/nullptr, /*ended=*/false);
    sample_.set_truncated(true);
    break;
  }
  episode.set_end(v1::Episode::LENGTH_LIMIT);
  return absl::OkStatus();
}

absl::StatusOr<Json> Episode::AnswerAgent() {
  v1::Episode& episode = *sample_.mutable_episode();
  const int room = Room(*input_);
  Json answer = {{"prompt_tokens", input_->path.token_ids_size()}};
  if (room <= 0) {
    episode.set_end(v1::Episode::LENGTH_LIMIT);
    answer.update({{"message", {{"role", "assistant"}, {"content", ""}}},
                   {"finish_reason", "length"},
                   {"completion_tokens", 0}});
    return answer;
  }
  const int wanted = request_.at("max_tokens");
  RETURN_IF_ERROR(TakeTurn(wanted > 0 ? std::min(wanted, room) : room, request_.at("stop")));
  Json message = chat_.messages.back();
  const bool has_calls = message.contains("tool_calls");
  if (last_turn_tokens_ == room && sample_.truncated()) episode.set_end(v1::Episode::LENGTH_LIMIT);
  // The last turn's calls are held back, so that an agent's loop ends by itself.
  const bool holds_back =
      has_calls && episode.turns() > context_.spec.max_tool_calling_iterations();
  if (holds_back) {
    message.erase("tool_calls");
    episode.set_end(v1::Episode::TURN_LIMIT);
  } else if (has_calls) {
    episode.set_calls(episode.calls() + static_cast<int>(message["tool_calls"].size()));
  }
  answer.update({{"message", std::move(message)},
                 {"finish_reason", holds_back || sample_.truncated() ? "length"
                                   : has_calls                       ? "tool_calls"
                                                                     : "stop"},
                 {"completion_tokens", last_turn_tokens_}});
  return answer;
}

absl::Status Episode::PlayForAgent() {
  v1::Episode& episode = *sample_.mutable_episode();
  // Past a limit, an agent is told so twice, in case it returns. Then it is stopped.
  constexpr int kWarnings = 2;
  for (int requests = 0, past_limit = 0; input_; ++requests) {
    const bool has_turns = requests <= context_.spec.max_tool_calling_iterations();
    if (!has_turns && episode.end() == v1::Episode::ANSWER)
      episode.set_end(v1::Episode::TURN_LIMIT);
    past_limit += !has_turns || Room(*input_) <= 0;
    stopped_ = past_limit > kWarnings;
    if (stopped_) break;
    Json answer = {{"refusal", "the episode has had all its turns"}, {"code", "turn_limit"}};
    if (has_turns) {
      ASSIGN_OR_RETURN(answer, AnswerAgent());
    }
    v1::PlayRequest request;
    request.set_answer_json(DumpJson(answer));
    const absl::StatusOr<v1::PlayResponse> response = Ask(request);
    // An agent that raises on being refused has met a limit, and not a fault.
    stopped_ = past_limit > 0 && absl::IsAborted(response.status());
    if (stopped_) break;
    RETURN_IF_ERROR(response.status());
    RETURN_IF_ERROR(TakeRequest(*response));
  }
  return absl::OkStatus();
}

void Episode::Play() {
  if (status_.ok() && input_)
    status_ =
        Catching([&] { return context_.spec.has_agent() ? PlayForAgent() : PlayWithTools(); });
  sampler_.Close();
}

void Episode::Finish() {
  if (!status_.ok() || stopped_) return;
  v1::PlayRequest request;
  request.set_finish(true);
  const absl::StatusOr<v1::PlayResponse> response = Ask(request);
  status_ = response.status();
  if (!status_.ok() || !response->has_reward()) return;
  if (std::isfinite(response->reward())) reward_ = response->reward();
  if (!reward_) status_ = InputError("the environment's reward is not a finite number");
}

ScoredText Episode::ForRewards() const {
  // An agent's last chat need not start as its first did.
  const auto own = std::ranges::mismatch(chat_.messages, prompt_messages_).in1;
  return {sample_.text(),
          transcript_.LastCompletion(),
          sample_.truncated(),
          DumpJson(WithoutImageFiles(Json::array_t(own, chat_.messages.end()))),
          DumpJson(WithoutImageFiles(prompt_messages_)),
          index_};
}

v1::Sample Episode::Export(int shared, std::string& shared_routing) const {
  v1::Sample sample = sample_;
  const int routing_bytes =
      ReplaysRouting(context_.spec) ? context_.model.config.RoutingBytes() : 0;
  transcript_.Export(shared, routing_bytes, sample, shared_routing);
  v1::Episode& episode = *sample.mutable_episode();
  episode.set_messages_json(ForRewards().messages_json);
  episode.set_new_tokens(sampler_.new_tokens());
  if (!status_.ok()) episode.set_end(v1::Episode::FAILURE);
  if (episode.turns() == 0) sample.set_policy_version(assignment_.step());
  return sample;
}

}  // namespace cohort
