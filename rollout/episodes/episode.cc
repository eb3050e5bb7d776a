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

// An agent that goes on sending wrong requests has failed.
constexpr int kMostRefusalsInARow = 8;

}  // namespace

Episode::Episode(EpisodeContext& context, const v1::Assignment& assignment, int index)
    : context_(context),
      assignment_(assignment),
      index_(index),
      transcript_(context.builder, *context.model.tokenizer, context.syntax,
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
    ASSIGN_OR_RETURN(request_.chat.messages, MessagesOf(assignment_.prompt()));
    if (response.results_size() > 1)
      return InputError("the environment gave ", response.results_size(), " results for a reset");
    for (const v1::PlayResponse::Result& result : response.results()) {
      if (result.failed())
        return InputError("the environment's reset failed: ",
                          DumpJson(ContentOf(result)).substr(0, 200));
      AppendContent(ContentOf(result), request_.chat.messages.back());
    }
    ASSIGN_OR_RETURN(input_, transcript_.Read(request_.chat));
    if (response.results().empty() &&
        !std::ranges::equal(input_->path.token_ids(), assignment_.prompt().token_ids()))
      return absl::FailedPreconditionError(
          "the worker's chat template gives another prompt than the learner's");
  }
  prompt_messages_ = request_.chat.messages;
  if (!input_) return absl::OkStatus();
  const int length = input_->path.token_ids_size();
  const int limit = LongestPrompt();
  if (length == 0)
    return InputError("the episode's prompt is far over the limit of ", WithCommas(limit),
                      " tokens");
  if (length <= limit && Room(*input_) > 0) return absl::OkStatus();
  return InputError("the episode's prompt has ", WithCommas(length), " tokens, over ",
                    length > limit
                        ? "the limit of " + WithCommas(limit) + ". Raise max_prompt_length."
                        : "the model's context");
}

absl::StatusOr<v1::PlayResponse> Episode::Reply(const OpenAiBody& body) {
  v1::PlayRequest request;
  request.set_answer_json(DumpJson(
      {{"status", body.status}, {"content_type", body.content_type}, {"body", body.text}}));
  return Ask(request);
}

absl::Status Episode::ReadRequest(const std::string& body) {
  ASSIGN_OR_RETURN(OpenAiRequest request, ParseOpenAiRequest(body, /*is_chat=*/true));
  if (SurelyExceeds(request, int64_t{LongestPrompt()} + assignment_.sampling().max_tokens())) {
    input_.emplace();
    request.chat = std::move(request_.chat);
  } else {
    ASSIGN_OR_RETURN(input_, transcript_.Read(request.chat));
  }
  request_ = std::move(request);
  return absl::OkStatus();
}

absl::Status Episode::TakeRequest(v1::PlayResponse response) {
  input_.reset();
  for (int refusals = 0; !response.request_json().empty(); ++refusals) {
    const absl::Status status = Catching([&] { return ReadRequest(response.request_json()); });
    if (status.ok()) break;
    const absl::Status refusal = WithContext(status, "the agent's request");
    if (refusals == kMostRefusalsInARow) return refusal;
    absl::StatusOr<v1::PlayResponse> next = Reply(OpenAiError(InputError(status.message())));
    // If the agent raises, that is why.
    if (!next.ok()) return absl::IsAborted(next.status()) ? refusal : next.status();
    response = *std::move(next);
  }
  return absl::OkStatus();
}

int Episode::LongestPrompt() const {
  return LongestEpisodePrompt(context_.spec, assignment_.prompt().token_ids_size());
}

int Episode::Room(const Transcript::Input& input) const {
  if (input.path.token_ids().empty()) return -1;
  const int prompt = std::min(input.prompt_length, LongestPrompt());
  const int context = context_.model.config.max_positions;
  return std::min(prompt + assignment_.sampling().max_tokens(), context > 0 ? context : INT_MAX) -
         input.path.token_ids_size();
}

absl::StatusOr<ChatAnswer> Episode::TakeTurn(int max_tokens) {
  v1::Episode& episode = *sample_.mutable_episode();
  const Transcript::Input input = *std::exchange(input_, {});
  uint64_t key = Derive(Derive(assignment_.random_key(), index_), episode.turns());
  const auto draw =
      [&](const v1::Prompt& path, int most,
          const std::vector<std::string>& stop_strings) -> absl::StatusOr<v1::Sample> {
    ASSIGN_OR_RETURN(Engine::Answer drawn,
                     sampler_.Sample(path, most, std::exchange(key, Derive(key, 1)), stop_strings,
                                     transcript_.KnownRouting(path)));
    transcript_.Record(path, input.prompt_length, drawn.sample, drawn.versions);
    sample_.set_policy_version(std::min(sample_.policy_version(), drawn.sample.policy_version()));
    episode.set_prefilled_tokens(episode.prefilled_tokens() + drawn.prefilled_tokens);
    return std::move(drawn.sample);
  };
  Chat& chat = request_.chat;
  const Turn turn(context_.model, context_.syntax,
                  chat.tools.is_null() ? context_.tools : chat.tools, request_, input.path);
  ASSIGN_OR_RETURN(ChatAnswer answer, turn.Take(max_tokens, draw));
  transcript_.EndAnswer(input, answer);
  chat.messages.push_back(answer.ToMessage());
  lead_in_ = turn.lead_in();
  sample_.set_text(answer.whole);
  sample_.set_truncated(answer.truncated);
  episode.set_turns(episode.turns() + 1);
  return answer;
}

absl::StatusOr<Json> Episode::RunCalls(const std::vector<ToolCall>& calls) {
  v1::PlayRequest request;
  for (const ToolCall& call : calls) {
    v1::PlayRequest::Call& sent = *request.mutable_calls()->add_calls();
    sent.set_name(call.name);
    sent.set_arguments_json(call.arguments);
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
  return SurelyExceeds(bytes, assignment_.sampling().max_tokens()) ? Json() : results;
}

absl::Status Episode::PlayWithTools() {
  v1::Episode& episode = *sample_.mutable_episode();
  while (true) {
    ASSIGN_OR_RETURN(const ChatAnswer answer, TakeTurn(Room(*input_)));
    if (answer.truncated) break;
    if (answer.calls.empty()) return absl::OkStatus();
    if (episode.turns() > context_.spec.max_tool_calling_iterations()) {
      episode.set_end(v1::Episode::TURN_LIMIT);
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const Json results, RunCalls(answer.calls));
    if (results.is_null()) break;
    Json& messages = request_.chat.messages;
    messages.insert(messages.end(), results.begin(), results.end());
    absl::StatusOr<Transcript::Input> input = transcript_.Read(request_.chat, /*only_grew=*/true);
    const bool fits = input.ok() && Room(*input) >= 0;
    if (!fits) messages.erase(messages.end() - std::ssize(results), messages.end());
    RETURN_IF_ERROR(WithContext(input.status(), "a tool's result"));
    if (!fits) break;
    input_ = *std::move(input);
    if (Room(*input_) > 0) continue;
    transcript_.Record(input_->path, input_->prompt_length, {}, {});
    sample_.set_truncated(true);
    break;
  }
  episode.set_end(v1::Episode::LENGTH_LIMIT);
  return absl::OkStatus();
}

absl::StatusOr<OpenAiBody> Episode::AnswerAgent() {
  v1::Episode& episode = *sample_.mutable_episode();
  const int room = Room(*input_);
  ChatAnswer answer = {{}, "", /*truncated=*/true, {}, input_->path.token_ids_size()};
  const int most = request_.max_tokens > 0 ? std::min(request_.max_tokens, room) : room;
  if (room > 0) {
    ASSIGN_OR_RETURN(answer, TakeTurn(most));
  }
  if (answer.truncated && most == room) episode.set_end(v1::Episode::LENGTH_LIMIT);
  // The last turn's calls are held back, so that an agent's loop ends by itself.
  if (!answer.calls.empty() && episode.turns() > context_.spec.max_tool_calling_iterations()) {
    answer.calls.clear();
    answer.truncated = true;
    episode.set_end(v1::Episode::TURN_LIMIT);
  }
  episode.set_calls(episode.calls() + static_cast<int>(answer.calls.size()));
  const std::string model = request_.model.empty() ? "policy" : request_.model;
  return OpenAiReply(request_, model, absl::StrCat(episode.turns())).Whole(answer);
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
    OpenAiBody answer = OpenAiError(InputError("the episode has had all its turns"), "turn_limit");
    if (has_turns) {
      ASSIGN_OR_RETURN(answer, AnswerAgent());
    }
    const absl::StatusOr<v1::PlayResponse> response = Reply(answer);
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
  const auto own = std::ranges::mismatch(request_.chat.messages, prompt_messages_).in1;
  return {sample_.text(),
          transcript_.LastCompletion(),
          sample_.truncated(),
          DumpJson(WithoutImageFiles(Json::array_t(own, request_.chat.messages.end()))),
          DumpJson(WithoutImageFiles(prompt_messages_)),
          index_,
          lead_in_};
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
