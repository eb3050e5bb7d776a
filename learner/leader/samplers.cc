#include "learner/leader/samplers.h"

#include "absl/time/clock.h"
#include "job/methods.h"
#include "runtime/base/status.h"

namespace cohort {

Samplers::Samplers(Cluster& cluster, const Reporter& reporter)
    : cluster_(cluster),
      workers_(cluster.workers()),
      reporter_(reporter),
      deadlines_(cluster.options().deadlines),
      sync_(cluster.ranks(), workers_, deadlines_.adapter) {}

void Samplers::Begin(const v1::JobSpec& job, const v1::RowSizes& rows, int total_steps,
                     int vocabulary, int64_t start_time) {
  shards_ = ShardsOf(job);
  sync_.set_ranks_sum(shards_ > 1 && cluster_.options().colocated);
  v1::StartRollout start;
  *start.mutable_spec() = job;
  // Rewards may follow a schedule, also in a job whose length is given in epochs.
  start.mutable_spec()->set_max_steps(total_steps);
  *start.mutable_rows() = rows;
  start.set_start_time(start_time);
  workers_.BeginRun(std::move(start), vocabulary);
}

absl::Status Samplers::AwaitWorkers(uint64_t model_fingerprint, AdapterVersion adapter) {
  workers_.Admit(model_fingerprint);
  adapter_ = adapter;
  last_worker_seen_ = absl::Now();
  const absl::Time deadline = absl::Now() + deadlines_.no_worker;
  while (true) {
    RETURN_IF_ERROR(Collect().status());
    ASSIGN_OR_RETURN(const int expected, cluster_.options().expected_workers());
    const int present = workers_.Answered();
    if (present >= expected) return absl::OkStatus();
    if (present == 0 || absl::Now() < deadline) continue;
    reporter_.Warn(absl::StrCat("going on with ", present, " of ", expected, " workers"));
    return absl::OkStatus();
  }
}

absl::Status Samplers::SetAdapter(AdapterVersion adapter) {
  adapter_ = adapter;
  return sync_.Run(adapter, [this] { return Check(); });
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
  workers_.Submit(assignments, ids);
}

absl::StatusOr<std::vector<v1::Group>> Samplers::Collect() {
  RETURN_IF_ERROR(Check());
  ASSIGN_OR_RETURN(WorkerHub::News news, workers_.Poll(kPollInterval));
  for (const std::string& warning : news.warnings) reporter_.Warn(warning);
  RETURN_IF_ERROR(SetAdapter(adapter_));  // For workers that are new.
  if (workers_.AnyActive() || !news.groups.empty()) {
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
