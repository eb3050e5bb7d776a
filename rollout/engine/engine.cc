#include "rollout/engine/engine.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "job/lora_options.h"
#include "job/methods.h"
#include "runtime/base/random.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "runtime/device/device.h"

namespace cohort {
namespace {

// A GPU runs up to this many decode steps before the host reads their tokens.
constexpr int kMostStepsUnread = 8;

std::span<const int32_t> Tokens(const v1::Sample& sample) {
  return {sample.token_ids().data(), static_cast<size_t>(sample.token_ids_size())};
}

absl::Status NotFinite(int version, bool has_init_from) {
  return InputError("the logits under policy version ", version, " are not finite. ",
                    version > 0     ? "Lower learning_rate."
                    : has_init_from ? "The adapter in lora.init_from, or the model, is damaged."
                                    : "The model's weights are damaged.");
}

void AddSeconds(v1::Usage& usage, absl::Duration time) {
  usage.set_gpu_seconds(usage.gpu_seconds() + absl::ToDoubleSeconds(time));
}

}  // namespace

Engine::Engine(std::shared_ptr<const Model> model, const MemoryPlan& plan, bool as_on_gpu)
    : model_(std::move(model)),
      takes_turns_(plan.takes_turns),
      adapters_(model_->config, model_->device(), plan.most_jobs),
      cache_(*model_, static_cast<int>(plan.cache_pages), static_cast<int>(plan.state_slots),
             plan.fp8_cache),
      scheduler_({.pages = static_cast<int>(plan.cache_pages),
                  .page_tokens = kernels::kPageTokens,
                  .max_rows = static_cast<int>(plan.decode_rows),
                  .prefill_tokens = static_cast<int>(plan.prefill_tokens),
                  .most_steps = as_on_gpu || model_->device().is_cuda() ? kMostStepsUnread : 1,
                  .states = static_cast<int>(plan.state_slots)}),
      runner_(*model_, adapters_, cache_, plan.graph_bytes, as_on_gpu) {}

void Engine::AddJob(uint64_t id, const v1::JobSpec& spec, bool joined,
                    std::shared_ptr<PromptCache> prompts) {
  using enum Decoder::Role;
  const Decoder::Role role = joined ? kApart : takes_turns_ ? kSamplerInTurn : kSampler;
  const auto& lengths = spec.benchmark().completion_lengths();
  Job job = {model_->decoder.NewAdapter(ToLoraConfig(spec.lora()), role),
             joined,
             spec.lora().has_init_from(),
             static_cast<size_t>(ReplaysRouting(spec) ? model_->config.RoutingBytes() : 0),
             {spec.stop_strings().begin(), spec.stop_strings().end()},
             {lengths.begin(), lengths.end()},
             std::move(prompts)};
  Job& added = jobs_.emplace(id, std::move(job)).first->second;
  added.number = adapters_.Add(added.adapter);
}

void Engine::DropGroups(uint64_t job) {
  for (auto next = active_.lower_bound(GroupId(job, 0));
       next != active_.end() && JobOf(next->first) == job;) {
    const uint64_t id = (next++)->first;
    scheduler_.Withdraw(id);
    Forget(id);
  }
}

void Engine::RemoveJob(uint64_t id) {
  DropGroups(id);
  scheduler_.RemoveJob(id);
  const Job& job = jobs_.at(id);
  if (!job.joined) runner_.ForgetGraphs();
  adapters_.Remove(job.number);
  jobs_.erase(id);
}

void Engine::DropCache() {
  scheduler_.EvictAll();
  cache_.Release();
}

void Engine::SetAdapter(uint64_t job, const at::Tensor& flat, int version) {
  Announce(v1::EngineCall::SET_ADAPTER, job, version);
  if (!takes_turns_) model_->decoder.shards().BroadcastFromFirst(flat);
  jobs_.at(job).adapter.Load(flat);
  Synchronize(model_->device());  // `flat` belongs to another stream, and may be freed next.
  jobs_.at(job).version = version;
}

absl::Status Engine::CheckFits(int prefix, int own_tokens) const {
  if (scheduler_.Fits(prefix, own_tokens)) return absl::OkStatus();
  return InputError("a prompt of ", WithCommas(prefix + 1),
                    " tokens and its completion do not fit "
                    "in the KV cache. Set max_prompt_length, or raise kv_cache_tokens.");
}

Engine::Active& Engine::Activate(Request request) {
  Active& active = active_[request.id];
  active.job = &jobs_.at(JobOf(request.id));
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
  scheduler_.Add(request.id, prefix, request.sampling.max_tokens(), request.sampling.samples(),
                 JobOf(request.id));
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
  scheduler_.AddEpisodes(request.id, request.prompt.prefix_length(), request.sampling.samples(),
                         JobOf(request.id));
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
      std::min(own.routing.size(), std::min(turn.kept + 1, length) * active.job->routing_bytes));
  scheduler_.Resume(turn.id, turn.sample, length, turn.kept + 1, length + turn.max_tokens);
  own.turn = std::move(turn);
  return absl::OkStatus();
}

void Engine::Close(uint64_t id, int sample) {
  Announce(v1::EngineCall::CLOSE, id, sample);
  active_.at(id).samples[sample] = {};
  if (scheduler_.Finish(id, sample)) Forget(id);
}

void Engine::Prefill(Job& job, const std::vector<Scheduler::Prefill>& prefills) {
  const absl::Time began = absl::Now();
  RowPacker packer(*model_, &job.adapter);
  std::vector<int64_t> slots;
  std::vector<RowPacker::Prefix> to_learn;
  // Rows whose routing is not known yet.
  std::vector<std::tuple<std::string*, size_t, size_t>> unrouted;
  const auto note_rows = [&](std::string& routing, int rows) {
    const size_t missing = rows * job.routing_bytes - routing.size();
    if (missing > 0)
      unrouted.emplace_back(&routing, packer.rows() * job.routing_bytes - missing, missing);
  };
  for (const auto& [group, cache_prefix, resumed] : prefills) {
    Active& active = active_.at(group->id);
    if (active.job != &job) continue;
    active.prefilled_tokens -= packer.rows();
    if (cache_prefix) {
      const RowPacker::Prefix prefix = packer.AddPrefix(active.request.prompt, group->prefix_state);
      if (!active.request.sampling.held_out()) to_learn.push_back(prefix);
      note_rows(active.routing, group->prefix_length);
      active.prefix_version = job.version;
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
  if (slots.empty()) return;
  DecoderInput input = packer.Finish(/*training=*/false);
  input.cache = cache_.layers();
  input.slots = Upload(slots, model_->device());
  if (const at::Tensor& rows = kernels::NewRows(*input.packed); rows.defined()) {
    input.packed_slots = input.slots;
    input.slots = input.packed_slots.index_select(0, rows);
  }
  if (!unrouted.empty())
    input.routing = ZeroRouting(model_->config, packer.rows(), model_->options);
  job.prompts ? job.prompts->Prefill(input, to_learn, job.version) : model_->decoder.Prefill(input);
  prefilled_tokens_ += packer.rows();
  if (jobs_.size() > 1) Synchronize(model_->device());  // So that each pays for its own.
  AddSeconds(job.usage, absl::Now() - began);
  if (unrouted.empty()) return;
  const at::Tensor routed = input.routing.cpu();
  for (const auto& [routing, first, bytes] : unrouted)
    routing->append(static_cast<const char*>(routed.data_ptr()) + first, bytes);
}

bool Engine::Stops(const Job& job, const Own& own, int index) const {
  const std::span<const int32_t> tokens = Tokens(own.answer.sample);
  if (!job.forced_lengths.empty()) {
    return std::ssize(tokens) >= job.forced_lengths[index % job.forced_lengths.size()];
  }
  const std::vector<int32_t>& ends = model_->config.end_token_ids;
  if (std::ranges::find(ends, tokens.back()) != ends.end()) return true;
  const auto is_complete = [&](const std::string& stop) {
    // A token has at least one byte, and a few more tokens complete a character that was cut.
    const auto tail = tokens.last(std::min(tokens.size(), stop.size() + 4));
    return model_->tokenizer->Decode(tail, /*skip_special_tokens=*/false).find(stop) !=
           std::string::npos;
  };
  return std::ranges::any_of(job.stop_strings, is_complete) ||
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
         .state = sample.state_slot,
         .adapter = active.job->number});
    previous = group;
  }
  return described;
}

bool Engine::Append(Active& active, int index, int32_t token, float logprob) const {
  Own& own = active.samples[index];
  v1::Sample& sample = own.answer.sample;
  if (sample.token_ids().empty()) {
    sample.set_policy_version(std::min(active.job->version, active.prefix_version));
  }
  sample.add_token_ids(token);
  sample.add_logprobs(logprob);
  own.path.tokens.push_back(token);
  own.answer.versions.push_back(active.job->version);
  const bool unwanted = active.request.on_token && !active.request.on_token(token);
  const bool stops = unwanted || Stops(*active.job, own, index);
  sample.set_truncated(!stops && sample.token_ids_size() == own.turn.max_tokens);
  if (!stops && !sample.truncated()) return false;
  if (!own.turn.done) {
    sample.set_routing(std::move(own.routing));
  } else {
    const size_t known = own.turn.known_routing, in_prefix = std::min(known, active.routing.size());
    sample.set_routing(active.routing.substr(in_prefix) + own.routing.substr(known - in_prefix));
    own.answer.prefilled_tokens = std::exchange(active.prefilled_tokens, 0);
    own.turn.done(std::exchange(own.answer, {}));
  }
  return true;
}

DecodeRunner::Result Engine::Decode(const std::vector<Scheduler::Row>& rows, int steps) {
  const absl::Time began = absl::Now();
  std::map<Job*, int64_t> counts;
  for (const Scheduler::Row& row : rows) ++counts[active_.at(row.group->id).job];
  const Job& first = *counts.begin()->first;
  DecodeRunner::Result sampled = runner_.Run(
      DescribeRows(rows), steps, counts.size() == 1 && !first.joined ? &first.adapter : nullptr);
  const absl::Duration each = (absl::Now() - began) / std::ssize(rows);
  for (const auto& [job, count] : counts) AddSeconds(job->usage, count * each);
  return sampled;
}

void Engine::TakeTokens(const Scheduler::Step& plan, int64_t index,
                        const DecodeRunner::Result& sampled, Outcome& outcome) {
  const Scheduler::Row& row = plan.rows[index];
  Active& active = active_.at(row.group->id);
  Job& job = *active.job;
  bool finished = false;
  for (int step = 0; step < plan.steps && !finished; ++step) {
    const int64_t token = sampled.tokens.accessor<int64_t, 2>()[step][index];
    if (token < 0) {
      outcome.faults[JobOf(row.group->id)] = NotFinite(job.version, job.has_init_from);
      return;
    }
    if (job.routing_bytes > 0) {
      active.samples[row.sample].routing.append(
          static_cast<const char*>(sampled.routing[step][index].data_ptr()), job.routing_bytes);
    }
    finished = Append(active, row.sample, static_cast<int32_t>(token),
                      sampled.logprobs.accessor<float, 2>()[step][index]);
    ++generated_tokens_;
    job.usage.set_generated_tokens(job.usage.generated_tokens() + 1);
    if (!scheduler_.Advance(row, finished)) continue;
    v1::Group& group = outcome.ended.emplace_back();
    group.set_id(active.request.id);
    group.set_routing(std::move(active.routing));
    for (Own& own : active.samples) *group.add_samples() = std::move(own.answer.sample);
    Forget(group.id());
  }
}

Engine::Outcome Engine::Step() {
  Outcome outcome;
  Announce(v1::EngineCall::STEP);
  const Scheduler::Step plan = scheduler_.Plan();
  if (plan.rows.empty()) return outcome;
  // NCCL needs the shards to capture together, though the cache may have moved in only one.
  if (cache_.layers().empty() && model_->decoder.shards().Any(cache_.Acquire(), model_->options))
    runner_.ForgetGraphs();
  for (auto& [id, job] : jobs_) {
    if (!plan.prefills.empty()) Prefill(job, plan.prefills);
  }
  const DecodeRunner::Result sampled = Decode(plan.rows, plan.steps);
  for (int64_t i = 0; i < std::ssize(plan.rows); ++i) TakeTokens(plan, i, sampled, outcome);
  for (const auto& [job, fault] : outcome.faults) DropGroups(job);
  return outcome;
}

}  // namespace cohort
