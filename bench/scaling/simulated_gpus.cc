#include "bench/scaling/simulated_gpus.h"

#include <numeric>

#include "absl/time/clock.h"
#include "runtime/base/random.h"
#include "runtime/base/version.h"

namespace cohort {
namespace {

constexpr int kCommonTokenId = 40'000;  // As most real ids, it takes three bytes.

// Its samples have the job's typical lengths, but for the longest each within a half either way.
v1::Group SampledGroup(const v1::Assignment& assignment, const std::vector<int>& lengths) {
  v1::Group group;
  group.set_id(assignment.id());
  v1::RewardOutcome& outcome = *group.add_rewards();
  for (int index = 0; index < assignment.sampling().samples(); ++index) {
    const uint64_t draw = Derive(assignment.random_key(), index);
    const int typical = lengths[index % lengths.size()];
    const int length =
        std::min<int>(typical / 2 + 1 + draw % typical, assignment.sampling().max_tokens());
    v1::Sample& sample = *group.add_samples();
    sample.mutable_token_ids()->Resize(length, kCommonTokenId);
    sample.mutable_logprobs()->Resize(length, -1);
    outcome.add_scores()->set_value(index);
  }
  return group;
}

}  // namespace

SimulatedGpus::SimulatedGpus(const CostModel& plan, Split split, Link link)
    : plan_(plan),
      split_(split),
      link_(link),
      workers_(size_t{1} * split.shards * (split.workers + (split.colocated ? split.learners : 0))),
      parts_(size_t{1} * split.shards * split.learners) {
  const Lengths& lengths = plan.lengths();
  const double tokens =
      std::accumulate(lengths.completions.begin(), lengths.completions.end(), lengths.prompt) *
      plan.job().prompts_per_step() / split.learners;
  seconds_per_token_ = plan.LearnSeconds(split) / tokens;
  const Prediction time = plan.Predict(split);
  all_reduce_seconds_ = time.all_reduce;
  send_seconds_ = time.sync;
  thread_ = std::thread([this] { RunClock(); });
}

void SimulatedGpus::At(absl::Time time, std::function<void()> event) {
  absl::MutexLock lock(&mutex_);
  clock_.emplace(time, std::move(event));
}

void SimulatedGpus::RunClock() {
  while (true) {
    mutex_.Lock();
    const bool is_due = !clock_.empty() && clock_.begin()->first <= absl::Now();
    const Clock::node_type next = is_due ? clock_.extract(clock_.begin()) : Clock::node_type();
    mutex_.Unlock();
    is_due ? next.mapped()() : absl::SleepFor(absl::Microseconds(100));
  }
}

absl::Time SimulatedGpus::Cross(absl::Time& link_free, absl::Time time, size_t bytes) {
  absl::MutexLock lock(&mutex_);
  link_free = std::max(link_free, time) + absl::Seconds(bytes / link_.bytes_per_second);
  return link_free + link_.latency;
}

template <typename Message>
void SimulatedGpus::FromLeader(const Message& message,
                               std::function<void(const Message&)> receive) {
  const size_t bytes = message.SerializeAsString().size();
  At(Cross(out_free_, absl::Now(), bytes), [=] { receive(message); });
}

template <typename Message>
void SimulatedGpus::ToLeader(absl::Time time, const Message& message,
                             std::function<void(Message&)> receive) {
  At(time, [=, this, bytes = message.SerializeAsString()] {
    At(Cross(in_free_, time, bytes.size()), [=] {
      Message parsed;
      parsed.ParseFromString(bytes);
      receive(parsed);
    });
  });
}

absl::Duration SimulatedGpus::Obey(const v1::RankCommand& command, v1::RankResult& result) const {
  result.set_micro_batch_tokens(16'384);
  double tokens = 0;
  for (const v1::MicroBatch& batch : command.compute().micro_batches()) {
    for (const v1::MicroBatch::Part& part : batch.parts()) {
      tokens += command.compute().prompts(part.prompt()).prompt().token_ids_size();
      for (const v1::TrainingSample& sample : part.samples()) tokens += sample.token_ids_size();
    }
  }
  result.mutable_sums()->set_tokens(tokens);
  result.set_seconds(command.has_update() ? all_reduce_seconds_ : tokens * seconds_per_token_);
  return absl::Seconds(result.seconds());
}

LocalRank SimulatedGpus::FirstRank() {
  const auto execute = [this](const v1::RankCommand& command, const std::function<bool()>&) {
    v1::RankResult result;
    absl::SleepFor(Obey(command, result));
    return result;
  };
  return {.device = "cuda:0", .execute = execute, .memory = [] { return v1::MemoryUse(); }};
}

void SimulatedGpus::Serve(int index, const v1::LeaderMessage& message) {
  Worker& worker = workers_[index];
  v1::WorkerMessage reply;
  reply.set_run(message.run());
  const auto send = [&](absl::Time time) {
    ToLeader<v1::WorkerMessage>(time, reply, [this, id = worker.id](v1::WorkerMessage& parsed) {
      cluster_->workers().Receive(id, parsed).IgnoreError();
    });
  };
  if (message.has_start()) {
    reply.set_meeting("");
    send(absl::Now());
    reply.mutable_ready()->set_capacity(plan_.job().prompts_per_step());
    reply.mutable_ready()->set_takes_turns(split_.colocated);
    send(absl::Now());
  } else if (message.has_adapter()) {
    reply.set_adapter_received(message.adapter().version());
    send(absl::Now() + absl::Seconds(send_seconds_));
  } else if (const int count = message.assignments().groups_size(); count > 0) {
    worker.free =
        std::max(worker.free, absl::Now()) + absl::Seconds(plan_.RolloutSeconds(count, split_));
    for (const v1::Assignment& assignment : message.assignments().groups()) {
      *reply.mutable_group() = SampledGroup(assignment, plan_.lengths().completions);
      send(worker.free);
    }
  }
}

void SimulatedGpus::Connect(Cluster& cluster) {
  cluster_ = &cluster;
  for (int rank = 1; rank < std::ssize(parts_); ++rank) {
    const auto obey = [this, rank](const v1::RankCommand& sent) {
      if (sent.has_compute_part()) return parts_[rank].MergeFrom(sent.compute_part());
      v1::RankCommand command = sent;
      if (command.has_compute()) *command.mutable_compute() = std::exchange(parts_[rank], {});
      v1::RankReply reply;
      const absl::Time done = absl::Now() + Obey(command, *reply.mutable_result());
      ToLeader<v1::RankReply>(done, reply, [this, rank](v1::RankReply& parsed) {
        cluster_->ranks().Receive(rank, parsed).IgnoreError();
      });
    };
    v1::RankHello hello;
    hello.set_rank(rank);
    hello.set_release(std::string(Version()));
    hello.set_device("cuda:0");
    const auto send = [=, this](const v1::RankCommand& sent) {
      FromLeader<v1::RankCommand>(sent, obey);
    };
    cluster.ranks().Join(hello, send).value();
  }
  for (int index = 0; index < std::ssize(workers_); ++index) {
    v1::WorkerHello hello;
    hello.set_protocol(v1::PROTOCOL_CURRENT);
    hello.set_name(absl::StrCat("worker ", index));
    hello.set_device("cuda:0");
    if (split_.colocated) hello.set_rank(index);
    const auto send = [this, index](const v1::LeaderMessage& message) {
      FromLeader<v1::LeaderMessage>(message, std::bind_front(&SimulatedGpus::Serve, this, index));
    };
    workers_[index].id = cluster.workers().Join(hello, send).value();
  }
}

}  // namespace cohort
