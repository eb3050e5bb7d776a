#include "rollout/worker/rollout_run.h"

#include <ATen/ops/empty.h>

#include "absl/time/clock.h"
#include "data/model_input/model_input.h"
#include "job/lora_options.h"
#include "rewards/scorer.h"
#include "rewards/spec/episode_spec.h"
#include "rollout/episodes/episode_runner.h"
#include "runtime/base/host.h"
#include "runtime/base/status.h"
#include "runtime/device/device.h"

namespace cohort {

RolloutRun::RolloutRun(JobDevice& device, const JobDevice::Loaded& loaded, const v1::JobSpec& spec,
                       Output output)
    : device_(device),
      model_(loaded.model),
      plan_(loaded.plan),
      spec_(spec),
      output_(std::move(output)),
      adapter_size_(AdapterLayout(model_->config, ToLoraConfig(spec.lora())).size()),
      image_decoders_(model_->images ? HelperThreads() : 1) {
  status_.set_policy_version(-1);
}

absl::StatusOr<std::unique_ptr<RolloutRun>> RolloutRun::Start(JobDevice& device,
                                                              const JobDevice::Loaded& loaded,
                                                              const v1::StartRollout& start,
                                                              std::optional<ShardLine> line,
                                                              Output output) {
  const v1::JobSpec& spec = start.spec();
  std::unique_ptr<RolloutRun> run(new RolloutRun(device, loaded, spec, std::move(output)));
  run->line_ = std::move(line);
  // Twice the batch, so that the next groups are at hand while others are scored.
  run->capacity_ = std::max(spec.prompts_per_step(),
                            2 * static_cast<int>(loaded.plan.decode_rows) / spec.num_generations());
  if (start.shard() == 0) {
    ASSIGN_OR_RETURN(run->scorer_, Scorer::Create(spec));
  }
  if (start.shard() == 0 && HasEpisodes(spec)) {
    // An episode takes no row of the batch while it waits, so all that the leader releases can
    // start.
    run->capacity_ = std::max(run->capacity_, spec.prompts_per_step() * (spec.max_staleness() + 1));
    RETURN_IF_ERROR(run->StartEpisodes(start));
  }
  run->decoder_ = std::jthread([run = run.get()] {
    const absl::Status status = Catching([&] { return run->RunEngine(); });
    if (!status.ok()) run->output_.fail(status);
    run->line_.reset();
    absl::MutexLock lock(&run->mutex_);
    run->ended_ = true;
  });
  return run;
}

absl::Status RolloutRun::StartEpisodes(const v1::StartRollout& start) {
  const auto post = [this](Command command) { Post(std::move(command)); };
  const auto done = [this](absl::StatusOr<v1::Group> group) {
    group.ok() ? Deliver(*std::move(group)) : output_.fail(group.status());
  };
  ASSIGN_OR_RETURN(episodes_, EpisodeRunner::Create(*model_, start, *scorer_, post, done));
  return absl::OkStatus();
}

RolloutRun::~RolloutRun() { Stop(/*orderly=*/false, absl::ZeroDuration()); }

bool RolloutRun::Stop(bool orderly, absl::Duration timeout) {
  absl::MutexLock lock(&mutex_);
  closing_ = true;
  draining_ = orderly;
  return mutex_.AwaitWithTimeout(absl::Condition(&ended_), timeout);
}

absl::Status RolloutRun::WhilePaused(absl::Duration timeout,
                                     const std::function<absl::Status()>& work) {
  const auto rests = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return ended_ || !stepping_; };
  mutex_.Lock();
  paused_ = true;
  const bool resting = mutex_.AwaitWithTimeout(absl::Condition(&rests), timeout);
  mutex_.Unlock();
  const absl::Status status = resting ? Catching(work) : Fault("a decode step did not end");
  absl::MutexLock lock(&mutex_);
  paused_ = false;
  return status;
}

void RolloutRun::Post(Command command) {
  absl::MutexLock lock(&mutex_);
  commands_.push_back(std::move(command));
}

at::Tensor RolloutRun::NewStagingBuffer() const {
  return at::empty({adapter_size_}, model_->options.dtype(at::kFloat));
}

void RolloutRun::StageAdapter(at::Tensor flat, int version) {
  absl::MutexLock lock(&mutex_);
  staged_ = {std::move(flat), version};
}

void RolloutRun::Assign(v1::Assignments assignments) {
  intake_.Run([this, assignments = std::move(assignments)]() mutable {
    const absl::Status status = Catching([&] { return Prepare(assignments); });
    if (!status.ok()) output_.fail(status);
  });
}

void RolloutRun::Recall(v1::GroupIds groups) {
  Post([this, groups = std::move(groups)](Engine& engine) {
    v1::WorkerMessage answer;
    v1::GroupIds& returned = *answer.mutable_returned();
    for (const uint64_t id : engine.scheduler().Unstarted()) {
      if (std::ranges::count(groups.ids(), id) == 0) continue;
      engine.Withdraw(id);
      returned.add_ids(id);
      absl::MutexLock lock(&mutex_);
      unscored_.erase(id);
    }
    output_.send(std::move(answer));
    return absl::OkStatus();
  });
}

v1::WorkerStatus RolloutRun::status() const {
  absl::MutexLock lock(&mutex_);
  return status_;
}

absl::Status RolloutRun::Prepare(v1::Assignments& assignments) {
  if (episodes_ != nullptr) {
    for (v1::Assignment& group : *assignments.mutable_groups()) episodes_->Play(std::move(group));
    return absl::OkStatus();
  }
  std::vector<std::future<absl::StatusOr<ModelPrompt>>> prompts;
  for (const v1::Assignment& group : assignments.groups()) {
    prompts.push_back(image_decoders_.Run([&] { return ToModelPrompt(group.prompt(), *model_); }));
  }
  for (const auto& prompt : prompts) prompt.wait();
  absl::MutexLock lock(&mutex_);
  for (int i = 0; i < assignments.groups_size(); ++i) {
    v1::Assignment& group = *assignments.mutable_groups(i);
    ASSIGN_OR_RETURN(ModelPrompt prompt, prompts[i].get());
    Engine::Request request = {group.id(), std::move(prompt), group.sampling(), group.random_key()};
    unscored_[request.id] = std::move(group);
    commands_.emplace_back([this, request = std::move(request)](Engine& engine) mutable {
      ++received_;
      return engine.Add(std::move(request));
    });
  }
  return absl::OkStatus();
}

absl::Status RolloutRun::RunEngine() {
  // Freed memory serves only the stream that it was taken on, so turns need the learner's.
  (plan_.takes_turns ? UseDevice : UseDeviceWithOwnStream)(model_->device());
  std::mutex always_free;
  std::unique_lock turn(plan_.takes_turns ? device_.turn() : always_free, std::defer_lock);
  Engine engine(model_, spec_, plan_);
  if (model_->config.shard.index > 0) return Follow(engine, turn);
  if (!line_) return Decode(engine, turn);
  engine.set_mirror([this](const v1::EngineCall& call) {
    const absl::Status status = line_->Send(call);
    TORCH_CHECK(status.ok(), "shard 0 cannot reach the others: ", status.message());
  });
  return Decode(engine, turn);
}

absl::Status RolloutRun::Decode(Engine& engine, std::unique_lock<std::mutex>& turn) {
  const Scheduler& scheduler = engine.scheduler();
  const auto woken = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    const bool has_work = staged_.flat.defined() || !commands_.empty() || scheduler.has_work();
    return closing_ || (has_work && !paused_);
  };
  while (true) {
    Report(engine);
    Staged staged;
    std::vector<Command> commands;
    {
      absl::MutexLock lock(&mutex_, absl::Condition(&woken));
      if (closing_) return absl::OkStatus();
      stepping_ = true;
      std::swap(staged, staged_);
      std::swap(commands, commands_);
    }
    if (staged.flat.defined()) {
      const absl::Time paused = absl::Now();
      engine.SetAdapter(std::exchange(staged.flat, {}), staged.version);
      absl::MutexLock lock(&mutex_);
      status_.set_policy_version(staged.version);
      status_.set_swap_seconds(absl::ToDoubleSeconds(absl::Now() - paused));
    }
    for (const Command& command : commands) RETURN_IF_ERROR(command(engine));
    if (!turn && !scheduler.empty()) turn.lock();
    ASSIGN_OR_RETURN(std::vector<v1::Group> ended, engine.Step());
    if (turn && scheduler.empty()) turn.unlock();
    for (v1::Group& group : ended) {
      detokenizer_.Run([this, group = std::move(group)]() mutable { Score(std::move(group)); });
    }
  }
}

absl::Status RolloutRun::Follow(Engine& engine, std::unique_lock<std::mutex>& turn) {
  const auto stop = [this] {
    absl::MutexLock lock(&mutex_);
    return closing_ && !draining_;
  };
  const auto adapter = [this] {
    return plan_.takes_turns ? device_.shared_adapter() : NewStagingBuffer();
  };
  while (true) {
    ASSIGN_OR_RETURN(const std::optional<v1::EngineCall> call, line_->Receive(stop));
    if (!call) return absl::OkStatus();
    RETURN_IF_ERROR(engine.Repeat(*call, adapter));
    if (engine.scheduler().empty() == turn.owns_lock()) turn ? turn.unlock() : turn.lock();
  }
}

void RolloutRun::Report(const Engine& engine) {
  const Scheduler& scheduler = engine.scheduler();
  v1::WorkerMessage message;
  v1::Backlog& backlog = *message.mutable_backlog();
  if (scheduler.is_full()) {
    for (const uint64_t id : scheduler.Unstarted()) backlog.add_queued(id);
  }
  backlog.set_room(scheduler.Room(spec_.num_generations()));
  backlog.set_received(received_);
  // Episodes start at once, and stay where they are.
  if (!HasEpisodes(spec_) && backlog.SerializeAsString() != reported_.SerializeAsString()) {
    reported_ = backlog;
    output_.send(std::move(message));
  }
  absl::MutexLock lock(&mutex_);
  stepping_ = false;
  status_.set_decoding(scheduler.running());
  status_.set_cache_use(scheduler.cache_use());
  status_.set_preemptions(scheduler.preemptions());
  status_.set_generated_tokens(engine.generated_tokens());
}

void RolloutRun::Deliver(v1::Group group) const {
  v1::WorkerMessage message;
  *message.mutable_group() = std::move(group);
  output_.send(std::move(message));
}

void RolloutRun::Score(v1::Group group) {
  mutex_.Lock();
  v1::Assignment assignment = std::move(unscored_.extract(group.id()).mapped());
  mutex_.Unlock();
  std::vector<ScoredText> texts;
  for (v1::Sample& sample : *group.mutable_samples()) {
    std::vector<int32_t> ids(sample.token_ids().begin(), sample.token_ids().end());
    std::string text = model_->tokenizer->DecodeWithoutControlTokens(ids);
    if (spec_.log_completions()) sample.set_text(text);
    texts.push_back({std::move(text), std::move(ids), sample.truncated()});
  }
  scorer_->Score(
      std::make_shared<const v1::Prompt>(std::move(*assignment.mutable_prompt())), std::move(texts),
      [this, group = std::move(group)](std::vector<v1::RewardOutcome> outcomes) mutable {
        for (v1::RewardOutcome& outcome : outcomes) *group.add_rewards() = std::move(outcome);
        Deliver(std::move(group));
      },
      assignment.step(), assignment.sampling().max_tokens());
}

}  // namespace cohort
