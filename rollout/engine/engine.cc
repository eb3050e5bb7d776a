#include "rollout/engine/engine.h"

#include <algorithm>

#include "job/lora_options.h"
#include "job/methods.h"
#include "runtime/base/random.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "runtime/base/tuning.h"
#include "runtime/device/device.h"

namespace cohort {
namespace {

std::span<const int32_t> Tokens(const v1::Sample& sample) {
  return {sample.token_ids().data(), static_cast<size_t>(sample.token_ids_size())};
}

}  // namespace

Engine::Engine(std::shared_ptr<const Model> model, const v1::JobSpec& spec, const MemoryPlan& plan,
               bool as_on_gpu)
    : model_(std::move(model)),
      has_init_from_(spec.lora().has_init_from()),
      routing_bytes_(ReplaysRouting(spec) ? model_->config.RoutingBytes() : 0),
      stop_strings_(spec.stop_strings().begin(), spec.stop_strings().end()),
      forced_lengths_(spec.benchmark().completion_lengths().begin(),
                      spec.benchmark().completion_lengths().end()),
      adapter_(model_->decoder.NewAdapter(
          ToLoraConfig(spec.lora()),
          plan.takes_turns ? Decoder::Role::kSamplerInTurn : Decoder::Role::kSampler)),
      takes_turns_(plan.takes_turns),
      cache_(*model_, static_cast<int>(plan.cache_pages), static_cast<int>(plan.state_slots)),
      scheduler_(
          {.pages = static_cast<int>(plan.cache_pages),
           .page_tokens = kernels::kPageTokens,
           .max_rows = static_cast<int>(plan.decode_rows),
           .prefill_tokens = static_cast<int>(plan.prefill_tokens),
           .most_steps = as_on_gpu || model_->device().is_cuda() ? GetTuning().decode_steps : 1,
           .states = static_cast<int>(plan.state_slots)}),
      runner_(*model_, adapter_, cache_, plan.graph_bytes, as_on_gpu) {}

void Engine::SetAdapter(const at::Tensor& flat, int version) {
  Announce(v1::EngineCall::SET_ADAPTER, 0, version);
  if (!takes_turns_) model_->decoder.shards().BroadcastFromFirst(flat);
  adapter_.Load(flat);
  Synchronize(model_->device());  // `flat` belongs to another stream, and may be freed next.
  version_ = version;
}

absl::Status Engine::CheckFits(int prefix, int own_tokens) const {
  if (scheduler_.Fits(prefix, own_tokens)) return absl::OkStatus();
  return InputError("a prompt of ", WithCommas(prefix + 1),
                    " tokens and its completion do not fit "
                    "in the KV cache. Set max_prompt_length, or raise kv_cache_tokens.");
}

Engine::Active& Engine::Activate(Request request) {
  Active& active = active_[request.id];
  active.last_position = LastPosition(model_->config, request.prompt);
  active.samples.resize(request.sampling.samples());
  active.request = std::move(request);
  return active;
}

void Engine::Forget(uint64_t id) {
  active_.erase(id);
  if (takes_turns_ && scheduler_.empty()) cache_.Release();
}

absl::Status Engine::Add(Request request) {
  const int prefix = request.prompt.prefix_length();
  RETURN_IF_ERROR(CheckFits(prefix, request.sampling.max_tokens()));
  Announce(v1::EngineCall::ADD, request);
  scheduler_.Add(request.id, prefix, request.sampling.max_tokens(), request.sampling.samples());
  Active& active = Activate(std::move(request));
  for (int index = 0; index < std::ssize(active.samples); ++index) {
    Own& own = active.samples[index];
    own.first_position = active.last_position;
    own.turn.max_tokens = active.request.sampling.max_tokens();
    own.turn.stop_strings = active.request.stop_strings;
    own.turn.random_key = Derive(active.request.random_key, index);
  }
  return absl::OkStatus();
}

void Engine::Withdraw(uint64_t id) {
  Announce(v1::EngineCall::WITHDRAW, id);
  scheduler_.Withdraw(id);
  Forget(id);
}

void Engine::Open(Request request) {
  Announce(v1::EngineCall::OPEN, request);
  scheduler_.AddEpisodes(request.id, request.prompt.prefix_length(), request.sampling.samples());
  Activate(std::move(request));
}

absl::Status Engine::Continue(Turn turn) {
  Active& active = active_.at(turn.id);
  Own& own = active.samples[turn.sample];
  const int length = turn.kept + static_cast<int>(turn.added.tokens.size());
  RETURN_IF_ERROR(CheckFits(active.request.prompt.prefix_length(), length + turn.max_tokens));
  Announce(turn);
  own.path.tokens.resize(turn.kept);
  own.path.tokens.insert(own.path.tokens.end(), turn.added.tokens.begin(), turn.added.tokens.end());
  std::erase_if(own.path.images, [&](const auto& image) { return image.first_token >= turn.kept; });
  for (ModelPrompt::Image& image : turn.added.images)
    own.path.images.emplace_back(std::move(image)).first_token += turn.kept;
  own.first_position =
      PositionInCompletion(model_->config, active.last_position, own.path.images, length - 1);
  // A row holds the token before the one that it predicts, so one more row than tokens is as it
  // was.
  own.routing.resize(
      std::min(own.routing.size(), std::min(turn.kept + 1, length) * routing_bytes_));
  scheduler_.Resume(turn.id, turn.sample, length, turn.kept + 1, length + turn.max_tokens);
  own.turn = std::move(turn);
  return absl::OkStatus();
}

void Engine::Close(uint64_t id, int sample) {
  Announce(v1::EngineCall::CLOSE, id, sample);
  active_.at(id).samples[sample] = {};
  if (scheduler_.Finish(id, sample)) Forget(id);
}

void Engine::Prefill(const std::vector<Scheduler::Prefill>& prefills) {
  RowPacker packer(*model_, &adapter_);
  std::vector<int64_t> slots;
  // Rows whose routing is not known yet.
  std::vector<std::tuple<std::string*, size_t, size_t>> unrouted;
  const auto note_rows = [&](std::string& routing, int rows) {
    const size_t missing = rows * routing_bytes_ - routing.size();
    if (missing > 0)
      unrouted.emplace_back(&routing, packer.rows() * routing_bytes_ - missing, missing);
  };
  for (const auto& [group, cache_prefix, resumed] : prefills) {
    Active& active = active_.at(group->id);
    active.prefilled_tokens -= packer.rows();
    if (cache_prefix) {
      packer.AddPrefix(active.request.prompt, group->prefix_state);
      note_rows(active.routing, group->prefix_length);
      active.prefix_version = version_;
    } else {
      packer.AddCachedPrefix(active.request.prompt, group->prefix_state);
    }
    for (int i = 0; i < group->prefix_length; ++i) slots.push_back(SlotOf(group->prefix_pages, i));
    for (const int index : resumed) {
      const Scheduler::Sample& sample = group->samples[index];
      const ModelPrompt& path = active.samples[index].path;
      packer.AddSample(path.tokens, path.images, sample.cached, sample.state_slot);
      note_rows(active.samples[index].routing, sample.generated);
      for (int i = 0; i < sample.generated; ++i) slots.push_back(SlotOf(sample.pages, i));
    }
    active.prefilled_tokens += packer.rows();
  }
  DecoderInput input = packer.Finish(/*training=*/false);
  input.cache = cache_.layers();
  input.slots = Upload(slots, model_->device());
  if (input.packed_rows.defined()) {
    input.packed_slots = input.slots;
    input.slots = input.packed_slots.index_select(0, input.packed_rows);
  }
  if (!unrouted.empty())
    input.routing = ZeroRouting(model_->config, packer.rows(), model_->options);
  model_->decoder.Prefill(input);
  prefilled_tokens_ += packer.rows();
  if (unrouted.empty()) return;
  const at::Tensor routed = input.routing.cpu();
  for (const auto& [routing, first, bytes] : unrouted)
    routing->append(static_cast<const char*>(routed.data_ptr()) + first, bytes);
}

bool Engine::Stops(const Own& own, int index) const {
  const std::span<const int32_t> tokens = Tokens(own.answer.sample);
  if (!forced_lengths_.empty()) {
    return std::ssize(tokens) >= forced_lengths_[index % forced_lengths_.size()];
  }
  const std::vector<int32_t>& ends = model_->config.end_token_ids;
  if (std::ranges::find(ends, tokens.back()) != ends.end()) return true;
  const auto is_complete = [&](const std::string& stop) {
    // A token has at least one byte, and a few more tokens complete a character that was cut.
    const auto tail = tokens.last(std::min(tokens.size(), stop.size() + 4));
    return model_->tokenizer->Decode(tail, /*skip_special_tokens=*/false).find(stop) !=
           std::string::npos;
  };
  return std::ranges::any_of(stop_strings_, is_complete) ||
         std::ranges::any_of(own.turn.stop_strings, is_complete);
}

std::vector<DecodeRunner::Row> Engine::DescribeRows(const std::vector<Scheduler::Row>& rows) const {
  std::vector<DecodeRunner::Row> described;
  const Scheduler::Group* previous = nullptr;
  for (const auto& [group, index] : rows) {
    const Active& active = active_.at(group->id);
    const Scheduler::Sample& sample = group->samples[index];
    const Own& own = active.samples[index];
    described.push_back(
        {.token = (sample.generated == 0 ? active.request.prompt : own.path).tokens.back(),
         .position = own.first_position + sample.generated - sample.turn_start,
         .random_key = own.turn.random_key,
         .generated = sample.generated,
         .turn_start = sample.turn_start,
         .limit = sample.limit,
         .sampling = &active.request.sampling,
         .starts_group = group != previous,
         .prefix_length = group->prefix_length,
         .prefix_pages = group->prefix_pages,
         .own_pages = sample.pages,
         .prefix_state = group->prefix_state,
         .state = sample.state_slot});
    previous = group;
  }
  return described;
}

bool Engine::Append(Active& active, int index, int32_t token, float logprob) const {
  Own& own = active.samples[index];
  v1::Sample& sample = own.answer.sample;
  if (sample.token_ids().empty()) {
    sample.set_policy_version(std::min(version_, active.prefix_version));
  }
  sample.add_token_ids(token);
  sample.add_logprobs(logprob);
  own.path.tokens.push_back(token);
  own.answer.versions.push_back(version_);
  const bool unwanted = active.request.on_token && !active.request.on_token(token);
  const bool stops = unwanted || Stops(own, index);
  sample.set_truncated(!stops && sample.token_ids_size() == own.turn.max_tokens);
  if (!stops && !sample.truncated()) return false;
  sample.set_routing(own.turn.done ? active.routing + own.routing : std::move(own.routing));
  if (own.turn.done) {
    own.answer.prefilled_tokens = std::exchange(active.prefilled_tokens, 0);
    own.turn.done(std::exchange(own.answer, {}));
  }
  return true;
}

absl::StatusOr<std::vector<v1::Group>> Engine::Step() {
  std::vector<v1::Group> ended;
  Announce(v1::EngineCall::STEP);
  const Scheduler::Step plan = scheduler_.Plan();
  if (plan.rows.empty()) return ended;
  if (cache_.Acquire()) runner_.ForgetGraphs();
  if (!plan.prefills.empty()) Prefill(plan.prefills);

  const DecodeRunner::Result sampled = runner_.Run(DescribeRows(plan.rows), plan.steps);
  const auto tokens = sampled.tokens.accessor<int64_t, 2>();
  const auto logprobs = sampled.logprobs.accessor<float, 2>();
  for (int64_t i = 0; i < std::ssize(plan.rows); ++i) {
    const Scheduler::Row& row = plan.rows[i];
    Active& active = active_.at(row.group->id);
    bool finished = false;
    for (int step = 0; step < plan.steps && !finished; ++step) {
      if (tokens[step][i] < 0) {
        return InputError("the logits under policy version ", version_, " are not finite. ",
                          version_ > 0 ? "Lower learning_rate."
                          : has_init_from_
                              ? "The adapter in lora.init_from, or the model, is damaged."
                              : "The model's weights are damaged.");
      }
      if (routing_bytes_ > 0) {
        active.samples[row.sample].routing.append(
            static_cast<const char*>(sampled.routing[step][i].data_ptr()), routing_bytes_);
      }
      finished =
          Append(active, row.sample, static_cast<int32_t>(tokens[step][i]), logprobs[step][i]);
      ++generated_tokens_;
      if (!scheduler_.Advance(row, finished)) continue;
      v1::Group& group = ended.emplace_back();
      group.set_id(active.request.id);
      group.set_routing(std::move(active.routing));
      for (Own& own : active.samples) *group.add_samples() = std::move(own.answer.sample);
      Forget(group.id());
    }
  }
  return ended;
}

}  // namespace cohort
