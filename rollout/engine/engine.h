#pragma once

#include <climits>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "cohort/v1/job.pb.h"
#include "cohort/v1/rollout.pb.h"
#include "cohort/v1/shard.pb.h"
#include "job/memory/memory_plan.h"
#include "model/policy/prompt_cache.h"
#include "rollout/engine/decode_runner.h"
#include "rollout/scheduler/scheduler.h"

namespace cohort {

// Samples groups of completions with continuous batching, for one job or several on one base model.
// It lives on one thread, whose stream it uses, and may throw what LibTorch throws.
class Engine {
 public:
  // A group's id holds the number of its job.
  static constexpr int kJobShift = 36;
  static uint64_t GroupId(uint64_t job, uint64_t number) { return job << kJobShift | number; }
  static uint64_t JobOf(uint64_t id) { return id >> kJobShift; }
  static uint64_t NumberOf(uint64_t id) { return id - GroupId(JobOf(id), 0); }

  struct Request {
    uint64_t id = 0;
    ModelPrompt prompt;
    v1::Sampling sampling;
    uint64_t random_key = 0;
    std::vector<std::string> stop_strings;  // Besides the job's. Only for Add.
    // Called by Step with each token, unless it is empty. False ends the sample there.
    std::function<bool(int32_t)> on_token;
  };

  // What one turn of an episode drew.
  struct Answer {
    v1::Sample sample;              // Its routing is that of all rows so far, the prompt's too.
    std::vector<int32_t> versions;  // For each token.
    int64_t prefilled_tokens = 0;   // In its group, since the group's last answer.
  };

  // Goes on from the first `kept` tokens that a sample has after its group's prompt, and `added`.
  struct Turn {
    uint64_t id = 0;
    int sample = 0;
    int kept = 0;
    ModelPrompt added;
    int max_tokens = 0;
    uint64_t random_key = 0;
    std::vector<std::string> stop_strings;  // Besides the job's.
    std::function<void(Answer)> done;       // Called by Step.
    size_t known_routing = 0;  // The bytes that the answer's routing leaves out, from its start.
  };

  struct Outcome {
    std::vector<v1::Group> ended;  // Without text.
    // By job. Such a job's groups are gone, and the others go on.
    std::map<uint64_t, absl::Status> faults;
  };

  // `as_on_gpu` is for tests on a CPU: batches are padded, and several decode steps are run at
  // once.
  Engine(std::shared_ptr<const Model> model, const MemoryPlan& plan, bool as_on_gpu = false);

  // `spec` gives the adapter's shape, the stop strings and a benchmark's lengths. `joined` is as in
  // the job's plan. A learner that takes turns with the engine reads `prompts`, if there is one.
  void AddJob(uint64_t job, const v1::JobSpec& spec, bool joined = false,
              std::shared_ptr<PromptCache> prompts = nullptr);
  // Drops its groups too.
  void RemoveJob(uint64_t job);
  // Its claim against the other jobs. Shards have only one job, so they need not be told.
  void SetWeight(uint64_t job, double weight) { scheduler_.SetWeight(job, weight); }

  // Shards each have an engine, and the same calls keep them in step. So the first passes each of
  // the calls below to `mirror` before it acts, and the others Repeat them.
  using Mirror = std::function<void(const v1::EngineCall&)>;
  void set_mirror(Mirror mirror) { mirror_ = std::move(mirror); }
  // `adapter` gives the `flat` for SetAdapter.
  absl::Status Repeat(const v1::EngineCall& call, const std::function<at::Tensor()>& adapter);

  // Samples under way go on under the new adapter, with the cache that they have. Shards that do
  // not take turns with a learner fill their `flat` from the first's.
  void SetAdapter(uint64_t job, const at::Tensor& flat, int version);

  absl::Status Add(Request request);
  // Takes back one of scheduler().Unstarted().
  void Withdraw(uint64_t id);

  // Adds a group of episodes. Each sample takes one turn at a time, keeps its cache between them
  // while there is room, and must be closed.
  void Open(Request request);
  absl::Status Continue(Turn turn);
  void Close(uint64_t id, int sample);

  // Gives every running sample at least one more token. If the plan takes turns and no group is
  // left, the cache's memory is free by then.
  Outcome Step();
  // Frees the cache's memory. What was in it is computed again when it is needed.
  void DropCache();

  const Scheduler& scheduler() const { return scheduler_; }
  const v1::Usage& usage(uint64_t job) const { return jobs_.at(job).usage; }
  int64_t generated_tokens() const { return generated_tokens_; }
  int64_t prefilled_tokens() const { return prefilled_tokens_; }

 private:
  struct Job {
    AdapterWeights adapter;
    bool joined = false;
    bool has_init_from = false;
    size_t routing_bytes = 0;  // For each row. 0 unless the job replays routing.
    std::vector<std::string> stop_strings;
    std::vector<int> forced_lengths;
    std::shared_ptr<PromptCache> prompts;
    int number = 0;  // In the table.
    int version = 0;
    v1::Usage usage;
  };

  // What follows a group's prompt in one sample.
  struct Own {
    ModelPrompt path;
    int64_t first_position = 0;  // Of the row that decodes first in this turn.
    Turn turn;                   // A single-turn sample has only its key and its limit.
    Answer answer;
    std::string routing;  // Of its rows, as they were first computed.
  };

  struct Active {
    Job* job = nullptr;
    Request request;
    int64_t last_position = 0;
    int prefix_version = INT_MAX;  // Of the adapter that the cached prefix was computed under.
    std::vector<Own> samples;
    std::string routing;  // Of the prefix.
    int64_t prefilled_tokens = 0;
  };

  // These build a call only if there is a mirror.
  void Announce(v1::EngineCall::Method method, uint64_t id = 0, int number = 0) const;
  void Announce(v1::EngineCall::Method method, const Request& request) const;
  void Announce(const Turn& turn) const;
  Active& Activate(Request request);
  absl::Status CheckFits(int prefix, int own_tokens) const;
  void Forget(uint64_t id);
  void DropGroups(uint64_t job);
  // Of those that are this job's.
  void Prefill(Job& job, const std::vector<Scheduler::Prefill>& prefills);
  DecodeRunner::Result Decode(const std::vector<Scheduler::Row>& rows, int steps);
  // Takes what was drawn for the plan's row `index`.
  void TakeTokens(const Scheduler::Step& plan, int64_t index, const DecodeRunner::Result& sampled,
                  Outcome& outcome);
  std::vector<DecodeRunner::Row> DescribeRows(const std::vector<Scheduler::Row>& rows) const;
  // Returns whether the sample has ended.
  bool Append(Active& active, int index, int32_t token, float logprob) const;
  bool Stops(const Job& job, const Own& own, int index) const;

  const std::shared_ptr<const Model> model_;
  const bool takes_turns_;
  std::map<uint64_t, Job> jobs_;
  AdapterTable adapters_;
  KvCache cache_;
  Scheduler scheduler_;
  DecodeRunner runner_;
  Mirror mirror_;
  std::map<uint64_t, Active> active_;
  int64_t generated_tokens_ = 0;
  int64_t prefilled_tokens_ = 0;
};

}  // namespace cohort
