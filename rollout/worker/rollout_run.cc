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

RolloutRun::RolloutRun(std::shared_ptr<const Model> model, const v1::JobSpec& spec, Output output)
    : model_(std::move(model)),
      spec_(spec),
      output_(std::move(output)),
      adapter_size_(AdapterLayout(model_->config, ToLoraConfig(spec.lora())).size()),
      image_decoders_(model_->images ? HelperThreads() : 1) {
  status_.set_policy_version(-1);
}

absl::StatusOr<std::unique_ptr<RolloutRun>> RolloutRun::Start(std::shared_ptr<const Model> model,
                                                              const v1::StartRollout& start,
                                                              const MemoryPlan& plan,
                                                              Output output) {
  const v1::JobSpec& spec = start.spec();
  std::unique_ptr<RolloutRun> run(new RolloutRun(std::move(model), spec, std::move(output)));
  // Twice the batch, so that the next groups are at hand while others are scored.
  run->capacity_ = std::max(spec.prompts_per_step(),
                            2 * static_cast<int>(plan.decode_rows) / spec.num_generations());
  ASSIGN_OR_RETURN(run->scorer_, Scorer::Create(spec));
  if (HasEpisodes(spec)) {
    // An episode takes no row of the batch while it waits, so all that the leader releases can
    // start.
    run->capacity_ = std::max(run->capacity_, spec.prompts_per_step() * (spec.max_staleness() + 1));
    RETURN_IF_ERROR(run->StartEpisodes(start));
  }
  run->decoder_ = std::jthread([run = run.get(), plan] {
    const absl::Status status = Catching([&] { return run->Decode(plan); });
    if (!status.ok()) run->output_.fail(status);
  });
  return run;
}

absl::Status RolloutRun::StartEpisodes(const v1::StartRollout& start) {
  const auto post = [this](Command command) {
    absl::MutexLock lock(&mutex_);
    commands_.push_back(std::move(command));
  };
  const auto done = [this](absl::StatusOr<v1::Group> group) {
    group.ok() ? output_.deliver(*std::move(group)) : output_.fail(group.status());
  };
  ASSIGN_OR_RETURN(episodes_, EpisodeRunner::Create(*model_, start, *scorer_, post, done));
  return absl::OkStatus();
}

RolloutRun::~RolloutRun() {
  absl::MutexLock lock(&mutex_);
  closing_ = true;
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
    commands_.emplace_back([request = std::move(request)](Engine& engine) mutable {
      return engine.Add(std::move(request));
    });
  }
  return absl::OkStatus();
}

absl::Status RolloutRun::Decode(const MemoryPlan& plan) {
  // Freed memory serves only the stream that it was taken on, so turns need the learner's.
  (plan.takes_turns ? UseDevice : UseDeviceWithOwnStream)(model_->device());
  Engine engine(model_, spec_, plan);
  const Scheduler& scheduler = engine.scheduler();
  const auto woken = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return closing_ || staged_.flat.defined() || !commands_.empty() || scheduler.has_work();
  };
  while (true) {
    Staged staged;
    std::vector<Command> commands;
    {
      absl::MutexLock lock(&mutex_, absl::Condition(&woken));
      if (closing_) return absl::OkStatus();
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
    ASSIGN_OR_RETURN(std::vector<v1::Group> ended, engine.Step());
    for (v1::Group& group : ended) {
      detokenizer_.Run([this, group = std::move(group)]() mutable { Score(std::move(group)); });
    }
    absl::MutexLock lock(&mutex_);
    status_.set_decoding(scheduler.running());
    status_.set_cache_use(scheduler.cache_use());
    status_.set_preemptions(scheduler.preemptions());
    status_.set_generated_tokens(engine.generated_tokens());
  }
}

void RolloutRun::Score(v1::Group group) {
  mutex_.Lock();
  v1::Assignment assignment = std::move(unscored_.extract(group.id()).mapped());
  mutex_.Unlock();
  std::vector<ScoredText> texts;
  for (v1::Sample& sample : *group.mutable_samples()) {
    std::vector<int32_t> ids(sample.token_ids().begin(), sample.token_ids().end());
    sample.set_text(model_->tokenizer->DecodeWithoutControlTokens(ids));
    texts.push_back({sample.text(), std::move(ids), sample.truncated()});
  }
  scorer_->Score(
      std::make_shared<const v1::Prompt>(std::move(*assignment.mutable_prompt())), std::move(texts),
      [this, group = std::move(group)](std::vector<v1::RewardOutcome> outcomes) mutable {
        for (v1::RewardOutcome& outcome : outcomes) *group.add_rewards() = std::move(outcome);
        output_.deliver(std::move(group));
      },
      assignment.step(), assignment.sampling().max_tokens());
}

}  // namespace cohort
