#include "services/jobs/job_server.h"

#include "runtime/base/status.h"
#include "services/jobs/admission.h"
#include "services/jobs/job_api.h"
#include "services/jobs/job_queue.h"
#include "services/jobs/job_state.h"
#include "services/monitor/monitor.h"

namespace cohort {

struct JobServer::Parts {
  Parts(Admission rules, JobStore store, const JobLimits& limits)
      : admission(std::move(rules)),
        queue(std::move(store), limits),
        api(MakeJobApi(queue, admission, limits)) {}

  const Admission admission;
  JobQueue queue;
  const std::shared_ptr<grpc::Service> api;
};

JobServer::JobServer(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}
JobServer::~JobServer() = default;

absl::StatusOr<std::unique_ptr<JobServer>> JobServer::Open(const JobServerOptions& options) {
  if (options.state_dir.empty()) return InputError("--state-dir is missing");
  ASSIGN_OR_RETURN(Admission admission, Admission::Create(options.admission, options.state_dir));
  ASSIGN_OR_RETURN(JobStore store, JobStore::Open(options.state_dir));
  auto parts = std::make_unique<Parts>(std::move(admission), std::move(store), options.limits);
  RETURN_IF_ERROR(parts->queue.Recover());
  return std::unique_ptr<JobServer>(new JobServer(std::move(parts)));
}

grpc::Service* JobServer::service() { return parts_->api.get(); }

absl::Status JobServer::Run(const JobRunner& runner, const std::function<bool()>& stop_requested) {
  const auto confined = [&](const std::string& id, const v1::JobSpec& spec, JobControl& control) {
    RETURN_IF_ERROR(parts_->admission.Check(spec));
    control.paths = parts_->admission.readable();
    return runner(id, spec, control);
  };
  return parts_->queue.Run(confined, stop_requested);
}

std::vector<JobSummary> JobServer::Summaries() const {
  constexpr int kLatest = 50;
  JobQueue& queue = parts_->queue;
  std::vector<JobSummary> summaries;
  JobStore::Filter older = {.states = UnfinishedStates()};
  const auto add = [&](const absl::StatusOr<std::vector<StoredJob>>& jobs) {
    if (!jobs.ok()) return;  // The API reports a store that cannot be read.
    for (const StoredJob& stored : *jobs) {
      const v1::Job& job = stored.job;
      summaries.push_back({job.id(), job.spec().model(), StateName(job.state()), job.step(),
                           job.total_steps(), job.spec().run_name()});
      older.before_number = stored.number;
    }
  };
  add(queue.List({.max_jobs = kLatest}));
  add(queue.List(older));
  return summaries;
}

}  // namespace cohort
