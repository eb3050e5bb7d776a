#include "learner/leader/learners.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/time/clock.h"
#include "job/methods.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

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
    metrics["kept_prompt_tokens"] = Total(computed, &Sums::kept_prompt_tokens);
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

void ShowRanks(ClusterJob& cluster, const Batch& batch, const std::vector<double>& seconds,
               int shards) {
  const double slowest = std::ranges::max(seconds);
  cluster.EditLastStep([&](v1::ClusterStatus& status) {
    status.clear_ranks();
    for (size_t number = 0; number < seconds.size() * shards; ++number) {
      const size_t index = number / shards;
      v1::RankStatus& rank = *status.add_ranks();
      rank.set_tokens(batch.tokens[index]);
      rank.set_compute_seconds(seconds[index]);
      rank.set_wait_seconds(slowest - seconds[index]);
    }
  });
}

}  // namespace

Learners::~Learners() {
  if (!started_) return;
  v1::RankCommand end;
  end.set_end(true);
  cluster_.RunOnAll(end).IgnoreError();
}

absl::Status Learners::Load(const v1::StartLearning& start, int version) {
  shards_ = ShardsOf(start.spec());
  if (ranks_.size() % shards_ != 0) {
    return InputError("tensor_parallel_size is ", shards_, ", which does not divide the ",
                      Counted(ranks_.size(), "learner rank"), " that there are");
  }
  ASSIGN_OR_RETURN(const ClusterJob::Turn turn, cluster_.AwaitTurn(FairShare::Work::kBrief));
  started_ = true;
  v1::RankCommand command;
  *command.mutable_start() = start;
  command.mutable_start()->set_most_jobs(cluster_.options().most_jobs);
  command.mutable_start()->set_learners(ranks_.size() / shards_);
  ASSIGN_OR_RETURN(const auto loaded,
                   cluster_.RunOnAll(command, reporter_.control().stop_requested));
  for (int first = 0; first < ranks_.size(); first += shards_) {
    v1::RankResult whole = loaded[first];
    LearnerSize& size = sizes_.emplace_back(ranks_.SpeedOf(first), whole.micro_batch_tokens(),
                                            whole.prompt_saving());
    for (int rank = first + 1; rank < first + shards_; ++rank) {
      whole.set_fingerprint(whole.fingerprint() + loaded[rank].fingerprint());
      whole.set_teacher_fingerprint(whole.teacher_fingerprint() +
                                    loaded[rank].teacher_fingerprint());
      size.speed = std::min(size.speed, ranks_.SpeedOf(rank));
    }
    if (first == 0) loaded_ = whole;
    loaded_.mutable_kernel_winners()->insert(whole.kernel_winners().begin(),
                                             whole.kernel_winners().end());
    const bool same_model = whole.fingerprint() == model_fingerprint();
    if (same_model && whole.teacher_fingerprint() == teacher_base_fingerprint()) continue;
    return InputError("learner rank ", first, " has another copy of ",
                      same_model ? start.spec().teacher().model() : start.spec().model(),
                      " than rank 0");
  }
  command.set_share_state(true);
  ASSIGN_OR_RETURN(const auto shared, cluster_.RunOnAll(command));
  return Adopt(shared, version);
}

absl::StatusOr<StepResult> Learners::Learn(const v1::CheckpointState& state,
                                           std::span<const Rollout> rollouts,
                                           double learning_rate) {
  const v1::JobSpec& spec = state.job();
  cluster_.SetPhase("learning");
  Batch batch = PlanBatch(spec, rollouts, sizes_);
  StepResult step{.advantages = std::move(batch.advantages)};
  Metrics& metrics = step.metrics;
  const double iterations = spec.num_iterations();
  std::vector<double> seconds(size());

  for (int iteration = 0; iteration < spec.num_iterations(); ++iteration) {
    if (iteration > 0) cluster_.Pause();
    std::vector<v1::ComputeGradient> work = std::exchange(batch.work, {});
    work.resize(size());
    for (v1::ComputeGradient& share : work) share.set_iteration(iteration);
    ASSIGN_OR_RETURN(const auto computed, Compute(std::move(work)));
    for (int index = 0; index < size(); ++index) seconds[index] += computed[index].seconds();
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
  Charge({}, static_cast<int64_t>(tokens) * spec.num_iterations());
  metrics["rank_tokens/mean"] = tokens / size();
  metrics["rank_tokens/max"] = static_cast<double>(std::ranges::max(batch.tokens));
  ShowRanks(cluster_, batch, seconds, shards_);
  return step;
}

absl::Status Learners::Score(const v1::JobSpec& spec, std::span<const Rollout> rollouts,
                             v1::LossSums& sums) {
  Batch batch = PlanBatch(spec, rollouts, sizes_);
  for (v1::ComputeGradient& share : batch.work) share.set_held_out(true);
  ASSIGN_OR_RETURN(const ClusterJob::Turn turn, cluster_.AwaitTurn(FairShare::Work::kStep));
  ASSIGN_OR_RETURN(const auto computed, Compute(std::move(batch.work)));
  const double tokens = Total(computed, &v1::LossSums::tokens);
  sums.set_tokens(sums.tokens() + tokens);
  sums.set_loss(sums.loss() + (spec.has_teacher() ? Total(computed, &v1::LossSums::teacher_kl)
                                                  : Total(computed, &v1::LossSums::loss) * tokens));
  cluster_.SetPhase("evaluating");  // Which counts as progress.
  return absl::OkStatus();
}

absl::StatusOr<std::vector<v1::RankResult>> Learners::Compute(
    std::vector<v1::ComputeGradient> work) {
  std::vector<v1::RankCommand> commands(ranks_.size());
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    if (rank % shards_ == 0) *commands[rank].mutable_compute() = std::move(work[rank / shards_]);
    if (rank % shards_ != 0) commands[rank] = commands[rank - 1];
  }
  // Shards could not agree on a time, and their job runs alone.
  const bool may_pause = cluster_.options().most_jobs > 1 && shards_ == 1;
  std::vector<v1::RankResult> results(size());
  while (true) {
    for (v1::RankCommand& command : commands) {
      if (!command.has_compute()) continue;
      v1::ComputeGradient& share = *command.mutable_compute();
      share.set_policy_version(adapter_.number);
      share.set_weight(reporter_.control().weight());
      if (may_pause) share.set_seconds(absl::ToDoubleSeconds(cluster_.TimeToPause()));
    }
    ASSIGN_OR_RETURN(
        const auto replies,
        cluster_.Run(std::exchange(commands, std::vector<v1::RankCommand>(ranks_.size())),
                     reporter_.control().stop_requested));
    Charge(replies, /*tokens=*/0);
    for (int index = 0; index < size(); ++index) {
      const v1::RankResult& reply = replies[index * shards_];
      results[index].set_seconds(results[index].seconds() + reply.seconds());
      if (reply.has_sums()) *results[index].mutable_sums() = reply.sums();
      if (reply.sums().paused()) commands[index].mutable_compute()->set_resumes(true);
    }
    if (std::ranges::none_of(commands, &v1::RankCommand::has_compute)) return results;
    cluster_.Pause();
    RETURN_IF_ERROR(reporter_.CheckStop());
  }
}

void Learners::Charge(const std::vector<v1::RankResult>& results, int64_t tokens) const {
  v1::Usage usage;
  usage.set_trained_tokens(tokens);
  for (const v1::RankResult& result : results)
    usage.set_gpu_seconds(usage.gpu_seconds() + result.seconds());
  reporter_.control().charge(usage);
}

absl::StatusOr<double> Learners::Update(const v1::JobSpec& spec, double learning_rate,
                                        int64_t number, int version) {
  v1::RankCommand command;
  command.mutable_update()->set_learning_rate(learning_rate);
  command.mutable_update()->set_number(number);
  RETURN_IF_ERROR(ranks_.health());
  updating_ = true;
  ASSIGN_OR_RETURN(const auto updated, cluster_.RunOnAll(command));
  Charge(updated, /*tokens=*/0);
  RETURN_IF_ERROR(CheckWeights(spec, updated[0].largest_weight()));
  RETURN_IF_ERROR(Adopt(updated, version));
  updating_ = false;
  return updated[0].grad_norm();
}

absl::Status Learners::Adopt(const std::vector<v1::RankResult>& results, int version) {
  adapter_ = {version, results[0].adapter_checksum()};
  cluster_.EditLastStep([&](v1::ClusterStatus& status) { status.set_policy_version(version); });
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
  return cluster_.RunLocally(std::move(command));
}

}  // namespace cohort
