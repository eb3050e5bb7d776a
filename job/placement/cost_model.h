#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "cohort/v1/job.pb.h"
#include "cohort/v1/machine.pb.h"
#include "job/memory/memory_plan.h"
#include "job/placement/small_ops.h"

// A job's step time on GPUs, worked out from its arithmetic, its memory traffic and its memory
// plan.
namespace cohort {

// One GPU's ceilings and its links to the others. Rates are per second.
struct Card {
  int64_t memory_bytes = 0;
  double flops = 0;      // Of a sustained bfloat16 matrix product.
  double bandwidth = 0;  // Of a copy within the card, read plus written.
  // An all-reduce's bus bandwidth within a node, and between nodes.
  double node_bandwidth = 10e9;
  double network_bandwidth = 10e9;
  int gpus_per_node = 8;
  bool hopper = false;
  double float32_slowdown = 14;  // It has no tensor cores.
};

// The ceilings that follow from a card's specification, with nothing run on it.
Card NominalCard(const v1::GpuReading& gpu);

// The share of a learner's work on a prompt that it saves if its own process sampled that prompt,
// and so has the images' features and a PromptCache. `model` is the process's shard.
double PromptSaving(const ModelConfig& model, const v1::JobSpec& job, const v1::RowSizes& rows,
                    const MemoryPlan& plan);

// The lengths of a job's rows, in tokens.
struct Lengths {
  double prompt = 0;  // The mean, with its images' tokens.
  double image = 0;   // The mean number of a prompt's tokens that come from images.
  // A typical group's completions: a benchmark's own, or else lengths spread evenly up to
  // max_completion_length. Under sft, the mean of a row's targets.
  std::vector<int> completions;
};

// How far real kernels fall short of the ceilings. The first three fit what cuBLAS and flash
// attention took on an H100, where large products reach their ceiling. The rest are estimates.
struct Efficiency {
  double attention = 0.25;
  double streaming = 0.9;
  double launch_seconds = 3.5e-6;  // That the card spends on a kernel besides its work.
  double host_seconds = 8e-6;      // That the host needs to launch one outside a graph.
  double message_seconds = 200e-6;
  double sum_seconds = 20e-6;  // The least for an all-reduce among shards.
  // Norms, activations, the adapter's own products, and what a learner keeps of a prompt.
  bool count_small_ops = true;
  // As a floor assumes: a sample that ends is replaced at once, so the longest sets no pace.
  bool batch_stays_full = false;
};

// What a floor assumes: every product and copy at the card's ceiling, and nothing else to pay for.
inline constexpr Efficiency kIdeal = {1, 1, 0, 0, 0, 0, false, true};

// Each learner and each worker is one copy of the model, on `shards` GPUs. With no workers and
// without `colocated`, the first learner also generates.
struct Split {
  int learners = 1;
  int workers = 0;
  int shards = 1;
  bool colocated = false;  // Every learner generates, in turns.

  bool operator==(const Split&) const = default;
};

// Seconds for each step. Where generation runs ahead, a step takes less than its parts together.
struct Prediction {
  double step = 0;
  double rollout = 0;
  double learn = 0;  // Includes all_reduce.
  double all_reduce = 0;
  double sync = 0;
};

// The least that a process needs for the job's longest row, with the job's own number of shards.
struct MemoryNeed {
  int64_t weights = 0;
  int64_t learner = 0;
  int64_t worker = 0;
  int64_t both = 0;  // In one process, which holds the weights once and takes turns.
};

// Not thread-safe.
class CostModel {
 public:
  // `job` has its defaults filled in.
  CostModel(const ModelConfig& model, const v1::JobSpec& job, const v1::RowSizes& rows,
            const Card& card, const Efficiency& efficiency = {}, const TeacherShape& teacher = {});

  MemoryNeed memory() const;
  // The most that one of its processes needs.
  int64_t LeastBytes(Split split) const;
  // An input error that gives the sizes and names the setting to lower, if the job cannot fit.
  // These take the job's own number of shards.
  absl::Status Fits(Split split) const;
  Prediction Predict(Split split) const;
  // The time from the first prefill to the last token, for this many groups on one worker.
  double RolloutSeconds(double groups, Split split) const;
  // Of the busiest learner's forward and backward passes.
  double LearnSeconds(Split split) const;

  // The same job with another tensor_parallel_size. Nothing if its models do not split so.
  std::optional<CostModel> WithShards(int shards) const;

  const v1::JobSpec& job() const { return job_; }
  const Card& card() const { return card_; }
  const Lengths& lengths() const { return lengths_; }
  int64_t adapter_parameters() const { return static_cast<int64_t>(adapter_); }

 private:
  // For one prompt.
  double VisionSeconds() const;
  double StreamSeconds(double bytes) const { return bytes / (bandwidth_ * efficiency_.streaming); }
  // The last four both learn and generate. kBoth and kInTurn are the only process.
  enum Role { kLearner, kWorker, kBoth, kFirstOfMany, kInTurn, kColocated };

  // Those of a split's first learner, and of a process that generates.
  static Role LearnerOf(Split split);
  static Role WorkerOf(Split split) { return split.workers > 0 ? kWorker : LearnerOf(split); }
  MemoryPlanner Planner(Role role, int learners = 1) const;
  // Empty where the process does not fit.
  const MemoryPlan& PlanOf(Role role, Split split) const;
  // The weights that one decode step moves.
  double DecodeBytes(double rows) const;
  // The shards' sums in one pass over so many tokens.
  double SumSeconds(double tokens) const;
  double LinkBandwidth(int gpus) const;

  ModelConfig model_;
  v1::JobSpec job_;
  v1::RowSizes rows_;
  Lengths lengths_;
  Card card_;
  Efficiency efficiency_;
  TeacherShape teacher_;
  double samples_;  // For each prompt.
  mutable std::map<std::pair<Role, int>, MemoryPlan> plans_;
  double flops_, bandwidth_;  // Of all shards together.

  double value_bytes_;
  // Numbers of parameters.
  double body_ = 0, head_ = 0, adapter_ = 0, teacher_body_ = 0, teacher_head_ = 0;
  double recomputed_ = 0;  // Those that a layer needs to compute its activations again.
  double pair_flops_ = 0;  // One query against one key, in every layer.
  double dense_bytes_ = 0, expert_bytes_ = 0, dequantized_bytes_ = 0;
  double token_cache_bytes_ = 0, state_bytes_ = 0;
  SmallOps small_;
  // Of one group: its completions' tokens, their pairs with each other, and the longest.
  double tokens_ = 0, own_pairs_ = 0, longest_ = 0;
};

}  // namespace cohort
