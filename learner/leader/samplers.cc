#include "learner/leader/samplers.h"

#include "absl/time/clock.h"
#include "job/methods.h"
#include "runtime/base/status.h"

namespace cohort {

Samplers::Samplers(ClusterJob& cluster, const Reporter& reporter)
    : cluster_(cluster), reporter_(reporter), deadlines_(cluster.options().deadlines) {}

Samplers::~Samplers() {
  if (workers_ != nullptr) cluster_.workers().EndRun(cluster_.id());
}

void Samplers::Begin(const v1::JobSpec& job, const v1::StartLearning& learning, int total_steps,
                     int vocabulary, int64_t start_time) {
  shards_ = ShardsOf(job);
  v1::StartRollout start;
  *start.mutable_spec() = job;
  // Rewards may follow a schedule, also in a job whose length is given in epochs.
  start.mutable_spec()->set_max_steps(total_steps);
  *start.mutable_rows() = learning.rows();
  *start.mutable_kernel_winners() = learning.kernel_winners();
  start.set_start_time(start_time);
  start.set_weight(reporter_.control().weight());
  start.set_most_jobs(cluster_.options().most_jobs);
  workers_ = &cluster_.workers().BeginRun(cluster_.id(), std::move(start), vocabulary);
  sync_.emplace(cluster_, *workers_, shards_ > 1 && cluster_.options().colocated);
}

absl::Status Samplers::AwaitWorkers(uint64_t model_fingerprint, AdapterVersion adapter) {
  workers_->Admit(model_fingerprint);
  adapter_ = adapter;
  last_worker_seen_ = absl::Now();
  const absl::Time deadline = absl::Now() + deadlines_.no_worker;
  while (true) {
    RETURN_IF_ERROR(Collect().status());
    ASSIGN_OR_RETURN(const int expected, cluster_.options().expected_workers());
    const int present = workers_->Answered();
    if (present >= expected) return absl::OkStatus();
    if (present == 0 || absl::Now() < deadline) continue;
    reporter_.Warn(absl::StrCat("going on with ", present, " of ", expected, " workers"));
    return absl::OkStatus();
  }
}

absl::Status Samplers::SetAdapter(AdapterVersion adapter) {
  adapter_ = adapter;
  return sync_->Run(adapter, [this] { return Check(); });
}

std::shared_ptr<const v1::Assignment> Samplers::NewAssignment(v1::Prompt prompt,
                                                              const v1::Sampling& sampling,
                                                              uint64_t random_key, int step) {
  auto assignment = std::make_shared<v1::Assignment>();
  assignment->set_id(++last_assignment_);
  *assignment->mutable_prompt() = std::move(prompt);
  *assignment->mutable_sampling() = sampling;
  assignment->set_random_key(random_key);
  assignment->set_step(step);
  return assignment;
}

void Samplers::Submit(const Assignments& assignments) {
  std::vector<uint64_t> ids;
  for (const auto& assignment : assignments) ids.push_back(assignment->id());
  workers_->Submit(assignments, ids);
}

void Samplers::SubmitAhead(const Assignments& assignments, std::span<const uint64_t> due) {
  // Where generating must wait for learning anyway, jobs that learn one after another then generate
  // in one batch.
  if (!due.empty() && workers_->AnyTakesTurns()) cluster_.AwaitOthersTurns();
  workers_->Submit(assignments, due);
}

absl::StatusOr<std::vector<v1::Group>> Samplers::Collect() {
  RETURN_IF_ERROR(Check());
  workers_->SetWeight(reporter_.control().weight());
  ASSIGN_OR_RETURN(RunWorkers::News news, workers_->Poll(kPollInterval));
  if (!news.groups.empty()) reporter_.control().charge(news.usage);
  for (const std::string& warning : news.warnings) reporter_.Warn(warning);
  RETURN_IF_ERROR(SetAdapter(adapter_));  // For workers that are new.
  const bool has_workers = workers_->AnyActive() || !news.groups.empty();
  cluster_.SetLacksWorkers(!has_workers);
  if (has_workers) {
    last_worker_seen_ = absl::Now();
    told_of_waiting_ = false;
  } else {
    RETURN_IF_ERROR(WaitWithoutWorkers());
  }
  return std::move(news.groups);
}

absl::Status Samplers::Check() const {
  RETURN_IF_ERROR(cluster_.ranks().health());
  return reporter_.CheckStop();
}

absl::Status Samplers::WaitWithoutWorkers() {
  RETURN_IF_ERROR(cluster_.options().expected_workers().status());
  const std::string of_shards =
      shards_ > 1 ? absl::StrCat(" of ", shards_, " processes on one machine") : "";
  const absl::Duration waited = absl::Now() - last_worker_seen_;
  if (waited > deadlines_.no_worker) {
    return Fault("no rollout worker", of_shards, " has been connected for ",
                 absl::FormatDuration(deadlines_.no_worker));
  }
  if (waited > absl::Seconds(5) && !told_of_waiting_) {
    reporter_.Phase("waiting for a rollout worker" + of_shards);
    told_of_waiting_ = true;
  }
  return absl::OkStatus();
}

}  // namespace cohort
