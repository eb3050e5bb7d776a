#include "rollout/worker/rollout_run.h"

#include <ATen/ops/empty.h>

#include "data/model_input/model_input.h"
#include "job/lora_options.h"
#include "rewards/scorer.h"
#include "rewards/spec/episode_spec.h"
#include "rollout/episodes/episode_runner.h"
#include "runtime/base/host.h"
#include "runtime/base/status.h"

namespace cohort {

RolloutRun::RolloutRun(uint64_t id, DecodeLoop& loop, const JobDevice::Loaded& loaded,
                       const v1::JobSpec& spec, Output output)
    : id_(id),
      loop_(loop),
      model_(loaded.model),
      spec_(spec),
      output_(std::move(output)),
      adapter_size_(AdapterLayout(model_->config, ToLoraConfig(spec.lora())).size()),
      two_batches_(2 * static_cast<int>(loaded.plan.decode_rows) / spec.num_generations()),
      image_decoders_(model_->images ? HelperThreads() : 1) {}

absl::StatusOr<std::unique_ptr<RolloutRun>> RolloutRun::Start(uint64_t id, DecodeLoop& loop,
                                                              const JobDevice::Loaded& loaded,
                                                              const v1::StartRollout& start,
                                                              Output output) {
  const v1::JobSpec& spec = start.spec();
  std::unique_ptr<RolloutRun> run(new RolloutRun(id, loop, loaded, spec, std::move(output)));
  // Twice the batch, so that the next groups are at hand while others are scored.
  run->capacity_ = std::max(spec.prompts_per_step(), run->two_batches_);
  if (start.shard() == 0) {
    ASSIGN_OR_RETURN(run->scorer_, Scorer::Create(spec));
  }
  if (start.shard() == 0 && HasEpisodes(spec)) {
    // An episode takes no row of the batch while it waits, so all that the leader releases can
    // start.
    run->capacity_ = std::max(run->capacity_, spec.prompts_per_step() * (spec.max_staleness() + 1));
    RETURN_IF_ERROR(run->StartEpisodes(start));
  }
  const auto sampled = [run = run.get()](v1::Group group) {
    group.set_id(Engine::NumberOf(group.id()));
    run->detokenizer_.Run(
        [run, group = std::move(group)]() mutable { run->Score(std::move(group)); });
  };
  RETURN_IF_ERROR(
      loop.Add(id, {spec, loaded.plan.joined, loaded.prompts,
                    std::bind_front(&RolloutRun::Report, run.get()), sampled, run->output_.fail}));
  if (start.shard() == 0) run->SetWeight(start.weight());
  return run;
}

absl::Status RolloutRun::StartEpisodes(const v1::StartRollout& start) {
  const auto post = [this](DecodeLoop::Command command) { loop_.Post(id_, {std::move(command)}); };
  const auto done = [this](absl::StatusOr<v1::Group> group) {
    group.ok() ? Deliver(*std::move(group)) : output_.fail(group.status());
  };
  ASSIGN_OR_RETURN(episodes_, EpisodeRunner::Create(*model_, id_, start, *scorer_, post, done));
  return absl::OkStatus();
}

RolloutRun::~RolloutRun() { loop_.Remove(id_); }

at::Tensor RolloutRun::NewStagingBuffer() const {
  return at::empty({adapter_size_}, model_->options.dtype(at::kFloat));
}

void RolloutRun::Assign(v1::Assignments assignments) {
  intake_.Run([this, assignments = std::move(assignments)]() mutable {
    const absl::Status status = Catching([&] { return Prepare(assignments); });
    if (!status.ok()) output_.fail(status);
  });
}

void RolloutRun::SetWeight(double weight) {
  if (!(weight > 0)) return;
  loop_.Post(id_, {[this, weight](Engine& engine) {
               engine.SetWeight(id_, weight);
               return absl::OkStatus();
             }});
}

void RolloutRun::Recall(v1::GroupIds groups) {
  const auto recall = [this, groups = std::move(groups)](Engine& engine) {
    v1::WorkerMessage answer;
    v1::GroupIds& returned = *answer.mutable_returned();
    for (const uint64_t id : engine.scheduler().Unstarted(id_)) {
      const uint64_t number = Engine::NumberOf(id);
      if (std::ranges::count(groups.ids(), number) == 0) continue;
      engine.Withdraw(id);
      returned.add_ids(number);
      absl::MutexLock lock(&mutex_);
      unscored_.erase(number);
    }
    output_.send(std::move(answer));
    return absl::OkStatus();
  };
  loop_.Post(id_, {recall});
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
  std::vector<DecodeLoop::Command> commands;
  for (int i = 0; i < assignments.groups_size(); ++i) {
    v1::Assignment& group = *assignments.mutable_groups(i);
    ASSIGN_OR_RETURN(ModelPrompt prompt, prompts[i].get());
    Engine::Request request = {Engine::GroupId(id_, group.id()), std::move(prompt),
                               group.sampling(), group.random_key()};
    commands.emplace_back([this, request = std::move(request)](Engine& engine) mutable {
      ++received_;
      return engine.Add(std::move(request));
    });
    absl::MutexLock lock(&mutex_);
    unscored_[group.id()].Swap(&group);
  }
  loop_.Post(id_, std::move(commands));
  return absl::OkStatus();
}

void RolloutRun::Report(const Engine& engine) {
  const Scheduler& scheduler = engine.scheduler();
  v1::WorkerMessage message;
  v1::Backlog& backlog = *message.mutable_backlog();
  if (scheduler.is_full()) {
    // The leader recalls at most half of them at once, and no more than fill another's batch.
    for (const uint64_t id : scheduler.Unstarted(id_, std::max(two_batches_, 2)))
      backlog.add_queued(Engine::NumberOf(id));
  }
  backlog.set_room(scheduler.Room(spec_.num_generations()));
  backlog.set_received(received_);
  // Episodes start at once, and stay where they are.
  if (!HasEpisodes(spec_) && backlog.SerializeAsString() != reported_.SerializeAsString()) {
    reported_ = backlog;
    output_.send(std::move(message));
  }
  absl::MutexLock lock(&mutex_);
  used_ = engine.usage(id_);
}

void RolloutRun::Deliver(v1::Group group) {
  v1::WorkerMessage message;
  *message.mutable_group() = std::move(group);
  {
    absl::MutexLock lock(&mutex_);
    v1::Usage& usage = *message.mutable_usage();
    usage.set_generated_tokens(used_.generated_tokens() - told_.generated_tokens());
    usage.set_gpu_seconds((used_.gpu_seconds() - told_.gpu_seconds()) * model_->config.shard.count);
    usage.set_rollout_gpu_seconds(usage.gpu_seconds());
    told_ = used_;
  }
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
