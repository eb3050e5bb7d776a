#include "rollout/worker/decode_loop.h"

#include <ATen/ops/empty.h>

#include "absl/time/clock.h"
#include "job/lora_options.h"
#include "runtime/base/status.h"
#include "runtime/device/device.h"

namespace cohort {
namespace {

// The longest that one job's learning waits for the others' samples, before they give their cache
// up. It waits only briefly for episodes that are themselves waiting.
constexpr absl::Duration kWaitForDecoding = absl::Seconds(20);
constexpr absl::Duration kWaitForEpisodes = absl::Milliseconds(200);

}  // namespace

DecodeLoop::DecodeLoop(JobDevice& device, const JobDevice::Loaded& loaded,
                       std::optional<ShardLine> line)
    : device_(device),
      model_(loaded.model),
      plan_(loaded.plan),
      engine_(loaded.engine),
      line_(std::move(line)) {
  status_.set_policy_version(-1);
  thread_ = std::jthread([this] {
    const absl::Status status = Catching([&] { return RunEngine(); });
    mutex_.Lock();
    refusing_ = true;
    std::map<uint64_t, Requests> unserved = std::exchange(requests_, {});
    mutex_.Unlock();
    for (auto& [id, requests] : unserved) {
      if (requests.added) jobs_.emplace(id, *std::move(requests.added));
    }
    for (const auto& [id, job] : jobs_) {
      if (!status.ok()) job.fail(status);
    }
    line_.reset();
    absl::MutexLock lock(&mutex_);
    ended_ = true;
  });
}

DecodeLoop::~DecodeLoop() { Stop(/*orderly=*/false, absl::ZeroDuration()); }

absl::Status DecodeLoop::Add(uint64_t id, Job job) {
  absl::MutexLock lock(&mutex_);
  if (refusing_) return Fault("the worker's engine has failed");
  present_.insert(id);
  requests_[id].added = std::move(job);
  return absl::OkStatus();
}

void DecodeLoop::Remove(uint64_t id) {
  absl::MutexLock lock(&mutex_);
  requests_[id].removed = true;
  const auto gone = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return ended_ || !present_.contains(id);
  };
  mutex_.Await(absl::Condition(&gone));
}

void DecodeLoop::Post(uint64_t id, std::vector<Command> commands) {
  absl::MutexLock lock(&mutex_);
  std::ranges::move(commands, std::back_inserter(requests_[id].commands));
}

void DecodeLoop::StageAdapter(uint64_t id, at::Tensor flat, int version) {
  absl::MutexLock lock(&mutex_);
  requests_[id].adapter = std::move(flat);
  requests_[id].version = version;
}

bool DecodeLoop::Stop(bool orderly, absl::Duration timeout) {
  absl::MutexLock lock(&mutex_);
  closing_ = true;
  draining_ = orderly;
  return mutex_.AwaitWithTimeout(absl::Condition(&ended_), timeout);
}

absl::Status DecodeLoop::WhilePaused(absl::Duration timeout,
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

bool DecodeLoop::ended() const {
  absl::MutexLock lock(&mutex_);
  return refusing_;
}

v1::WorkerStatus DecodeLoop::status() const {
  absl::MutexLock lock(&mutex_);
  return status_;
}

absl::Status DecodeLoop::RunEngine() {
  // Freed memory serves only the stream that it was taken on, so turns need the learner's.
  (plan_.takes_turns ? UseDevice : UseDeviceWithOwnStream)(model_->device());
  DeviceTurn always_free;
  Turn turn(plan_.takes_turns ? device_.turn() : always_free, std::defer_lock);
  Engine engine(model_, plan_);
  if (model_->config.shard.index > 0) return Follow(engine, turn);
  if (!line_) return Decode(engine, turn);
  engine.set_mirror([this](const v1::EngineCall& call) {
    const absl::Status status = line_->Send(call);
    TORCH_CHECK(status.ok(), "shard 0 cannot reach the others: ", status.message());
  });
  return Decode(engine, turn);
}

std::optional<std::map<uint64_t, DecodeLoop::Requests>> DecodeLoop::AwaitWork(const Engine& engine,
                                                                              bool holds_turn) {
  const Scheduler& scheduler = engine.scheduler();
  absl::MutexLock lock(&mutex_);
  stepping_ = false;
  status_.set_decoding(scheduler.running());
  status_.set_cache_use(scheduler.cache_use());
  status_.set_preemptions(scheduler.preemptions());
  status_.set_generated_tokens(engine.generated_tokens());
  const auto woken = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return closing_ || ((!requests_.empty() || scheduler.has_work()) && !paused_);
  };
  const bool may_yield = holds_turn && plan_.takes_turns && plan_.most_jobs > 1;
  mutex_.AwaitWithTimeout(absl::Condition(&woken),
                          may_yield ? kWaitForEpisodes : absl::InfiniteDuration());
  if (closing_) return std::nullopt;
  stepping_ = true;
  return std::exchange(requests_, {});
}

void DecodeLoop::Drop(Engine& engine, uint64_t id, const absl::Status& cause) {
  if (!jobs_.contains(id)) return;
  engine.RemoveJob(id);
  if (!cause.ok()) jobs_.at(id).fail(cause);
  jobs_.erase(id);
  absl::MutexLock lock(&mutex_);
  present_.erase(id);
}

void DecodeLoop::Serve(Engine& engine, uint64_t id, Requests& requests) {
  if (!jobs_.contains(id)) return;
  if (const Job& job = jobs_.at(id); requests.added)
    engine.AddJob(id, job.spec, job.joined, job.prompts);
  if (requests.removed) {
    requests = {};
    return Drop(engine, id, absl::OkStatus());
  }
  if (requests.adapter.defined()) {
    const absl::Time paused = absl::Now();
    engine.SetAdapter(id, std::exchange(requests.adapter, {}), requests.version);
    absl::MutexLock lock(&mutex_);
    status_.set_policy_version(requests.version);
    status_.set_swap_seconds(absl::ToDoubleSeconds(absl::Now() - paused));
  }
  for (const Command& command : requests.commands) {
    if (const absl::Status status = command(engine); !status.ok()) return Drop(engine, id, status);
  }
}

void DecodeLoop::TakeTurn(Turn& turn) {
  const auto tell = [this](bool waits) {
    absl::MutexLock lock(&mutex_);
    status_.set_awaits_turn(waits);
  };
  tell(true);
  turn.lock();
  tell(false);
}

bool DecodeLoop::MustYield(const Scheduler& scheduler) {
  // Shards would fall out of step, and have no other job to yield to.
  if (!plan_.takes_turns || plan_.most_jobs == 1 || line_) return false;
  const std::optional<DeviceTurn::Wait> next = device_.turn().Next();
  if (!next) {
    unopposed_progress_ = scheduler.progress();
    return false;
  }
  const absl::Duration waited = absl::Now() - next->since;
  if (!scheduler.has_work()) return waited > kWaitForEpisodes;
  return waited > kWaitForDecoding ||
         static_cast<double>(scheduler.progress() - unopposed_progress_) >=
             scheduler.PriceOfPause(next->weight, /*evicts=*/!device_.keeps_cache());
}

absl::Status DecodeLoop::Decode(Engine& engine, Turn& turn) {
  const Scheduler& scheduler = engine.scheduler();
  while (auto work = AwaitWork(engine, turn.owns_lock())) {
    // First, so that each hears of it if the engine throws.
    for (auto& [id, requests] : *work) {
      if (requests.added) jobs_.emplace(id, *std::move(requests.added));
    }
    // Those that leave make room in the table for those that come.
    for (const bool leaving : {true, false}) {
      for (auto& [id, requests] : *work) {
        if (requests.removed == leaving) Serve(engine, id, requests);
      }
    }
    if (!turn && scheduler.has_work()) {
      TakeTurn(turn);
      unopposed_progress_ = scheduler.progress();
      continue;  // More groups may have come meanwhile.
    }
    // A job that joins may have no room beside a kept cache, and only one with work is in line.
    if (!turn && plan_.takes_turns) engine.DropCache();
    Engine::Outcome outcome = engine.Step();
    for (const auto& [id, fault] : outcome.faults) Drop(engine, id, fault);
    if (turn && (scheduler.empty() || MustYield(scheduler))) {
      if (!scheduler.empty() && !(scheduler.has_work() && device_.keeps_cache()))
        engine.DropCache();
      turn.unlock();
    }
    for (const auto& [id, job] : jobs_) job.stepped(engine);
    for (v1::Group& group : outcome.ended) {
      const auto job = jobs_.find(Engine::JobOf(group.id()));
      if (job != jobs_.end()) job->second.sampled(std::move(group));
    }
  }
  return absl::OkStatus();
}

absl::Status DecodeLoop::Follow(Engine& engine, Turn& turn) {
  auto first = AwaitWork(engine, /*holds_turn=*/false);
  if (!first) return absl::OkStatus();
  const uint64_t id = first->begin()->first;
  const Job& job = jobs_[id] = *std::move(first->at(id).added);
  engine.AddJob(id, job.spec, job.joined, job.prompts);
  const auto stop = [this] {
    absl::MutexLock lock(&mutex_);
    return closing_ && !draining_;
  };
  const int64_t values = AdapterLayout(model_->config, ToLoraConfig(job.spec.lora())).size();
  const auto adapter = [&] {
    return plan_.takes_turns ? device_.shared_adapter(id)
                             : at::empty({values}, model_->options.dtype(at::kFloat));
  };
  while (true) {
    ASSIGN_OR_RETURN(const std::optional<v1::EngineCall> call, line_->Receive(stop));
    if (!call) return absl::OkStatus();
    RETURN_IF_ERROR(engine.Repeat(*call, adapter));
    if (engine.scheduler().empty() == turn.owns_lock()) turn ? turn.unlock() : turn.lock();
  }
}

}  // namespace cohort
