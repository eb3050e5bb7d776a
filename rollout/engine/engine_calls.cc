// An engine's calls as messages, for its other shards.

#include "rollout/engine/engine.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

using v1::EngineCall;

void Describe(const ModelPrompt& prompt, uint64_t random_key,
              const std::vector<std::string>& stop_strings, EngineCall& call) {
  call.mutable_prompt()->mutable_tokens()->Assign(prompt.tokens.begin(), prompt.tokens.end());
  for (const ModelPrompt::Image& image : prompt.images) {
    EngineCall::Prompt::Image& sent = *call.mutable_prompt()->add_images();
    sent.set_first_token(image.first_token);
    sent.set_width(image.width);
    sent.set_height(image.height);
    sent.set_rgb(image.rgb.data(), image.rgb.size());
    sent.set_key(image.key);
  }
  call.set_random_key(random_key);
  call.mutable_stop_strings()->Assign(stop_strings.begin(), stop_strings.end());
}

ModelPrompt PromptOf(const EngineCall& call) {
  ModelPrompt prompt = {{call.prompt().tokens().begin(), call.prompt().tokens().end()}};
  for (const EngineCall::Prompt::Image& image : call.prompt().images()) {
    prompt.images.push_back({image.first_token(),
                             image.width(),
                             image.height(),
                             {image.rgb().begin(), image.rgb().end()},
                             image.key()});
  }
  return prompt;
}

}  // namespace

void Engine::Announce(EngineCall::Method method, uint64_t id, int number) const {
  if (!mirror_) return;
  EngineCall call;
  call.set_method(method);
  call.set_id(id);
  method == EngineCall::SET_ADAPTER ? call.set_version(number) : call.set_sample(number);
  mirror_(call);
}

void Engine::Announce(EngineCall::Method method, const Request& request) const {
  if (!mirror_) return;
  COHORT_CHECK(!request.on_token);
  EngineCall call;
  call.set_method(method);
  call.set_id(request.id);
  *call.mutable_sampling() = request.sampling;
  Describe(request.prompt, request.random_key, request.stop_strings, call);
  mirror_(call);
}

void Engine::Announce(const Turn& turn) const {
  if (!mirror_) return;
  EngineCall call;
  call.set_method(EngineCall::CONTINUE);
  call.set_id(turn.id);
  call.set_sample(turn.sample);
  call.set_kept(turn.kept);
  call.set_max_tokens(turn.max_tokens);
  Describe(turn.added, turn.random_key, turn.stop_strings, call);
  mirror_(call);
}

absl::Status Engine::Repeat(const EngineCall& call, const std::function<at::Tensor()>& adapter) {
  const std::vector<std::string> stops(call.stop_strings().begin(), call.stop_strings().end());
  const auto request = [&] {
    return Request{call.id(), PromptOf(call), call.sampling(), call.random_key(), stops};
  };
  switch (call.method()) {
    case EngineCall::SET_ADAPTER:
      SetAdapter(call.id(), adapter(), call.version());
      break;
    case EngineCall::ADD:
      return Add(request());
    case EngineCall::WITHDRAW:
      Withdraw(call.id());
      break;
    case EngineCall::OPEN:
      Open(request());
      break;
    case EngineCall::CONTINUE:
      return Continue({call.id(), call.sample(), call.kept(), PromptOf(call), call.max_tokens(),
                       call.random_key(), stops, [](const Answer&) {}});
    case EngineCall::CLOSE:
      Close(call.id(), call.sample());
      break;
    default:
      if (const Outcome outcome = Step(); !outcome.faults.empty())
        return outcome.faults.begin()->second;
  }
  return absl::OkStatus();
}

}  // namespace cohort
