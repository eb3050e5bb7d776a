#include "learner/leader/learn_step.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/time/clock.h"
#include "learner/batch/batch.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

double Total(const std::vector<v1::RankResult>& results, double (v1::LossSums::*field)() const) {
  double total = 0;
  for (const v1::RankResult& result : results) total += (result.sums().*field)();
  return total;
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

absl::StatusOr<StepResult> LearnStep(Session& session, const v1::CheckpointState& state,
                                     std::span<const Rollout> rollouts, double learning_rate,
                                     const RankGroup::Stop& stop, bool& state_known) {
  using Sums = v1::LossSums;
  const v1::JobSpec& spec = state.job();
  RankGroup& ranks = session.cluster().ranks();
  Batch batch = PlanBatch(spec, rollouts, ranks.size(), session.micro_batch_tokens());
  StepResult step{.advantages = std::move(batch.advantages)};
  Metrics& metrics = step.metrics;
  const double iterations = spec.num_iterations();
  const double trained = std::max(static_cast<double>(batch.trained_tokens), 1.0);
  std::vector<double> seconds(ranks.size());

  for (int iteration = 0; iteration < spec.num_iterations(); ++iteration) {
    std::vector<v1::RankCommand> commands(ranks.size());
    for (int rank = 0; rank < ranks.size(); ++rank) {
      if (iteration == 0) *commands[rank].mutable_compute() = std::move(batch.work[rank]);
      commands[rank].mutable_compute()->set_iteration(iteration);
    }
    ASSIGN_OR_RETURN(const auto computed, ranks.Run(std::move(commands), stop));
    for (int rank = 0; rank < ranks.size(); ++rank) seconds[rank] += computed[rank].seconds();
    const double tokens = Total(computed, &Sums::tokens);
    if (iteration == 0) {
      metrics["logprob_gap"] = Total(computed, &Sums::gap) / tokens;
      metrics["logprob_gap_exp"] = Total(computed, &Sums::exp_gap) / tokens;
      metrics["entropy"] = Total(computed, &Sums::entropy) / tokens;
    }
    metrics["loss"] += Total(computed, &Sums::loss) / iterations;
    if (spec.beta() > 0) metrics["kl"] += Total(computed, &Sums::kl) / tokens / iterations;
    metrics["clip_ratio/low_mean"] += Total(computed, &Sums::clipped_low) / trained / iterations;
    metrics["clip_ratio/high_mean"] += Total(computed, &Sums::clipped_high) / trained / iterations;

    v1::RankCommand update;
    update.mutable_update()->set_learning_rate(learning_rate);
    update.mutable_update()->set_number(state.updates() + step.updates + 1);
    const absl::Time began = absl::Now();
    RETURN_IF_ERROR(ranks.health());
    state_known = false;
    ASSIGN_OR_RETURN(const auto updated, ranks.RunOnAll(update));
    RETURN_IF_ERROR(CheckWeights(spec, updated[0].largest_weight()));
    RETURN_IF_ERROR(session.Adopt(updated, state.step() + 1));
    state_known = true;
    metrics["time/all_reduce"] += absl::ToDoubleSeconds(absl::Now() - began);
    metrics["grad_norm"] += updated[0].grad_norm() / iterations;
    step.updates += std::isfinite(updated[0].grad_norm());
  }

  metrics["clip_ratio/region_mean"] =
      metrics["clip_ratio/low_mean"] + metrics["clip_ratio/high_mean"];
  metrics["learning_rate"] = learning_rate;
  double tokens = 0;
  for (const int64_t share : batch.tokens) tokens += static_cast<double>(share);
  metrics["rank_tokens/mean"] = tokens / ranks.size();
  metrics["rank_tokens/max"] = static_cast<double>(std::ranges::max(batch.tokens));
  ShowRanks(session.cluster(), batch, seconds);
  return step;
}

}  // namespace cohort
