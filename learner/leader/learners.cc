#include "learner/leader/learners.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/time/clock.h"
#include "job/methods.h"
#include "learner/batch/batch.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

double Total(const std::vector<v1::RankResult>& results, double (v1::LossSums::*field)() const) {
  double total = 0;
  for (const v1::RankResult& result : results) total += (result.sums().*field)();
  return total;
}

void AddLossMetrics(const v1::JobSpec& spec, int iteration,
                    const std::vector<v1::RankResult>& computed, int64_t trained_tokens,
                    Metrics& metrics) {
  using Sums = v1::LossSums;
  const double iterations = spec.num_iterations();
  const double tokens = Total(computed, &Sums::tokens);
  metrics["loss"] += Total(computed, &Sums::loss) / iterations;
  if (iteration == 0) metrics["entropy"] = Total(computed, &Sums::entropy) / tokens;
  if (!MethodOf(spec).samples) {
    metrics["completion_tokens"] = tokens;
    return;
  }
  if (iteration == 0) {
    metrics["logprob_gap"] = Total(computed, &Sums::gap) / tokens;
    metrics["logprob_gap_exp"] = Total(computed, &Sums::exp_gap) / tokens;
    if (spec.has_teacher()) metrics["teacher_kl"] = Total(computed, &Sums::teacher_kl) / tokens;
  }
  if (spec.beta() > 0) metrics["kl"] += Total(computed, &Sums::kl) / tokens / iterations;
  const double trained = std::max(static_cast<double>(trained_tokens), 1.0);
  metrics["clip_ratio/low_mean"] += Total(computed, &Sums::clipped_low) / trained / iterations;
  metrics["clip_ratio/high_mean"] += Total(computed, &Sums::clipped_high) / trained / iterations;
  metrics["clip_ratio/region_mean"] =
      metrics["clip_ratio/low_mean"] + metrics["clip_ratio/high_mean"];
}

absl::Status CheckWeights(const v1::JobSpec& spec, double largest) {
  // A product of two factors must fit float32.
  if (largest < 1e18) return absl::OkStatus();
  const bool vanishes = spec.adam_epsilon() < std::numeric_limits<float>::min();
  return InputError("the update made the adapter's weights huge or not finite, so it was dropped. ",
                    vanishes && !std::isfinite(largest)
                        ? "Raise adam_epsilon, which is too small for float32."
                    : spec.weight_decay() > 0 ? "Lower learning_rate or weight_decay."
                                              : "Lower learning_rate.");
}

void ShowRanks(Cluster& cluster, const Batch& batch, const std::vector<double>& seconds) {
  const double slowest = std::ranges::max(seconds);
  cluster.Edit([&](v1::ClusterStatus& status) {
    status.clear_ranks();
    for (size_t index = 0; index < seconds.size(); ++index) {
      v1::RankStatus& rank = *status.add_ranks();
      rank.set_tokens(batch.tokens[index]);
      rank.set_compute_seconds(seconds[index]);
      rank.set_wait_seconds(slowest - seconds[index]);
    }
  });
}

}  // namespace

Learners::~Learners() {
  v1::RankCommand end;
  end.set_end(true);
  ranks_.RunOnAll(end).IgnoreError();
}

absl::Status Learners::Load(const v1::StartLearning& start, int version) {
  v1::RankCommand command;
  *command.mutable_start() = start;
  ASSIGN_OR_RETURN(const auto loaded, ranks_.RunOnAll(command, reporter_.control().stop_requested));
  loaded_ = loaded[0];
  micro_batch_tokens_ = loaded[0].micro_batch_tokens();
  for (int rank = 1; rank < std::ssize(loaded); ++rank) {
    micro_batch_tokens_ = std::min(micro_batch_tokens_, loaded[rank].micro_batch_tokens());
    const bool same_model = loaded[rank].fingerprint() == model_fingerprint();
    if (same_model && loaded[rank].teacher_fingerprint() == teacher_base_fingerprint()) continue;
    return InputError("learner rank ", rank, " has another copy of ",
                      same_model ? start.spec().teacher().model() : start.spec().model(),
                      " than rank 0");
  }
  command.set_share_state(true);
  ASSIGN_OR_RETURN(const auto shared, ranks_.RunOnAll(command));
  return Adopt(shared, version);
}

absl::StatusOr<StepResult> Learners::Learn(const v1::CheckpointState& state,
                                           std::span<const Rollout> rollouts,
                                           double learning_rate) {
  const v1::JobSpec& spec = state.job();
  cluster_.SetPhase("learning");
  Batch batch = PlanBatch(spec, rollouts, ranks_.size(), micro_batch_tokens_);
  StepResult step{.advantages = std::move(batch.advantages)};
  Metrics& metrics = step.metrics;
  const double iterations = spec.num_iterations();
  std::vector<double> seconds(ranks_.size());

  for (int iteration = 0; iteration < spec.num_iterations(); ++iteration) {
    std::vector<v1::RankCommand> commands(ranks_.size());
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      if (iteration == 0) *commands[rank].mutable_compute() = std::move(batch.work[rank]);
      commands[rank].mutable_compute()->set_iteration(iteration);
    }
    ASSIGN_OR_RETURN(const auto computed,
                     ranks_.Run(std::move(commands), reporter_.control().stop_requested));
    for (int rank = 0; rank < ranks_.size(); ++rank) seconds[rank] += computed[rank].seconds();
    AddLossMetrics(spec, iteration, computed, batch.trained_tokens, metrics);

    const absl::Time began = absl::Now();
    ASSIGN_OR_RETURN(
        const double grad_norm,
        Update(spec, learning_rate, state.updates() + step.updates + 1, state.step() + 1));
    metrics["time/all_reduce"] += absl::ToDoubleSeconds(absl::Now() - began);
    metrics["grad_norm"] += grad_norm / iterations;
    step.updates += std::isfinite(grad_norm);
  }

  metrics["learning_rate"] = learning_rate;
  double tokens = 0;
  for (const int64_t share : batch.tokens) tokens += static_cast<double>(share);
  metrics["rank_tokens/mean"] = tokens / ranks_.size();
  metrics["rank_tokens/max"] = static_cast<double>(std::ranges::max(batch.tokens));
  ShowRanks(cluster_, batch, seconds);
  return step;
}

absl::Status Learners::Score(const v1::JobSpec& spec, std::span<const Rollout> rollouts,
                             v1::LossSums& sums) {
  Batch batch = PlanBatch(spec, rollouts, ranks_.size(), micro_batch_tokens_);
  std::vector<v1::RankCommand> commands(ranks_.size());
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    batch.work[rank].set_held_out(true);
    *commands[rank].mutable_compute() = std::move(batch.work[rank]);
  }
  ASSIGN_OR_RETURN(const auto computed,
                   ranks_.Run(std::move(commands), reporter_.control().stop_requested));
  const double tokens = Total(computed, &v1::LossSums::tokens);
  sums.set_tokens(sums.tokens() + tokens);
  sums.set_loss(sums.loss() + (spec.has_teacher() ? Total(computed, &v1::LossSums::teacher_kl)
                                                  : Total(computed, &v1::LossSums::loss) * tokens));
  cluster_.SetPhase("evaluating");  // Which counts as progress.
  return absl::OkStatus();
}

absl::StatusOr<double> Learners::Update(const v1::JobSpec& spec, double learning_rate,
                                        int64_t number, int version) {
  v1::RankCommand command;
  command.mutable_update()->set_learning_rate(learning_rate);
  command.mutable_update()->set_number(number);
  RETURN_IF_ERROR(ranks_.health());
  updating_ = true;
  ASSIGN_OR_RETURN(const auto updated, ranks_.RunOnAll(command));
  RETURN_IF_ERROR(CheckWeights(spec, updated[0].largest_weight()));
  RETURN_IF_ERROR(Adopt(updated, version));
  updating_ = false;
  return updated[0].grad_norm();
}

absl::Status Learners::Adopt(const std::vector<v1::RankResult>& results, int version) {
  adapter_ = {version, results[0].adapter_checksum()};
  cluster_.Edit([&](v1::ClusterStatus& status) { status.set_policy_version(version); });
  for (int rank = 1; rank < std::ssize(results); ++rank) {
    if (results[rank].adapter_checksum() == adapter_.checksum) continue;
    return Fault("the adapter of learner rank ", rank, " has come to differ from that of rank 0. ",
                 "Run `cohort doctor` on both.");
  }
  return absl::OkStatus();
}

absl::Status Learners::Save(const std::filesystem::path& folder) {
  cluster_.SetPhase("saving");
  v1::RankCommand command;
  command.set_save_state(folder);
  return ranks_.RunLocally(std::move(command));
}

}  // namespace cohort
