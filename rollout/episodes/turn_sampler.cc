#include "rollout/episodes/turn_sampler.h"

#include "data/model_input/model_input.h"
#include "data/token_path.h"
#include "runtime/base/status.h"

namespace cohort {

absl::Status TurnSampler::Share(std::span<TurnSampler* const> samplers, const v1::Prompt& prompt) {
  EpisodeContext& context = samplers[0]->context_;
  Engine::Request request = {.id = ++context.last_engine_group, .sampling = samplers[0]->sampling_};
  ASSIGN_OR_RETURN(request.prompt, ToModelPrompt(prompt, context.model));
  for (int index = 0; index < std::ssize(samplers); ++index)
    samplers[index]->slots_.push_back({request.id, index, prompt.token_ids_size(), prompt});
  samplers[0]->new_tokens_ += prompt.token_ids_size();
  request.sampling.set_samples(static_cast<int>(samplers.size()));
  context.post([request = std::move(request)](Engine& engine) mutable {
    engine.Open(std::move(request));
    return absl::OkStatus();
  });
  return absl::OkStatus();
}

absl::StatusOr<Engine::Answer> TurnSampler::Sample(const v1::Prompt& input, int max_tokens,
                                                   uint64_t random_key,
                                                   std::vector<std::string> stop_strings,
                                                   size_t known_routing) {
  Slot* slot = nullptr;
  int shared = 0;
  for (Slot& candidate : slots_) {
    const int length = SharedLength(candidate.held, input);
    if (length < candidate.prompt_length || length <= shared) continue;
    slot = &candidate;
    shared = length;
  }
  if (slot == nullptr) {
    RETURN_IF_ERROR(Share(std::array{this}, input));
    slot = &slots_.back();
    shared = input.token_ids_size();
  }
  Engine::Turn turn = {slot->group, slot->sample, shared - slot->prompt_length, {},
                       max_tokens,  random_key,   std::move(stop_strings)};
  turn.known_routing = known_routing;
  if (shared < input.token_ids_size()) {
    ASSIGN_OR_RETURN(turn.added,
                     ToModelPrompt(Slice(input, shared, input.token_ids_size()), context_.model));
  }
  new_tokens_ += input.token_ids_size() - shared;
  auto promise = std::make_shared<std::promise<Engine::Answer>>();
  std::future<Engine::Answer> result = promise->get_future();
  turn.done = [promise = std::move(promise)](Engine::Answer answer) {
    promise->set_value(std::move(answer));
  };
  context_.post([turn = std::move(turn)](Engine& engine) mutable {
    return engine.Continue(std::move(turn));
  });
  ASSIGN_OR_RETURN(Engine::Answer answer, context_.Await(std::move(result)));
  CopyRest(input, shared, slot->held);
  slot->held.mutable_token_ids()->MergeFrom(answer.sample.token_ids());
  return answer;
}

void TurnSampler::Close() {
  // A run that is closing may have left a turn under way, and drops all its groups.
  if (slots_.empty() || context_.closing) return;
  auto promise = std::make_shared<std::promise<bool>>();
  std::future<bool> closed = promise->get_future();
  context_.post([slots = std::exchange(slots_, {}), promise = std::move(promise)](Engine& engine) {
    for (const Slot& slot : slots) engine.Close(slot.group, slot.sample);
    promise->set_value(true);
    return absl::OkStatus();
  });
  context_.Await(std::move(closed)).IgnoreError();
}

}  // namespace cohort
