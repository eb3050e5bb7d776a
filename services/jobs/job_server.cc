#include "services/jobs/job_server.h"

#include "runtime/base/status.h"
#include "services/jobs/admission.h"
#include "services/jobs/audience.h"
#include "services/jobs/job_api.h"
#include "services/jobs/job_queue.h"

namespace cohort {
namespace {

// One who has been removed keeps a user's least rights, for the jobs that they leave.
User FindUser(const ServerAccess& access, const std::string& name) {
  if (access.users) {
    const auto users = access.users();
    const auto found = std::ranges::find(*users, name, &User::name);
    if (found != users->end()) return *found;
  }
  return name == User().name ? User() : User{.name = name, .role = User::kUser};
}

}  // namespace

struct JobServer::Parts {
  Parts(Admission rules, JobStore store, const JobServerOptions& options)
      : admission(std::move(rules)),
        find_user(std::bind_front(FindUser, options.access)),
        queue(std::move(store), options.limits, find_user),
        api(MakeJobApi(queue, admission, options)) {}

  const Admission admission;
  const JobQueue::FindUser find_user;
  JobQueue queue;
  const std::shared_ptr<grpc::Service> api;
};

JobServer::JobServer(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}
JobServer::~JobServer() = default;

absl::StatusOr<std::unique_ptr<JobServer>> JobServer::Open(const JobServerOptions& options) {
  if (options.state_dir.empty()) return InputError("--state-dir is missing");
  ASSIGN_OR_RETURN(Admission admission, Admission::Create(options.admission, options.state_dir));
  ASSIGN_OR_RETURN(JobStore store, JobStore::Open(options.state_dir));
  auto parts = std::make_unique<Parts>(std::move(admission), std::move(store), options);
  RETURN_IF_ERROR(parts->queue.Recover());
  return std::unique_ptr<JobServer>(new JobServer(std::move(parts)));
}

grpc::Service* JobServer::service() { return parts_->api.get(); }

absl::Status JobServer::Run(const JobRunner& runner, const std::function<bool()>& stop_requested) {
  const auto confined = [&](const v1::Job& job, JobControl& control) {
    const Admission rules = parts_->admission.For(parts_->find_user(job.user()));
    RETURN_IF_ERROR(rules.Check(job.spec()));
    RETURN_IF_ERROR(rules.CheckHub(job.spec(), control.stop_requested));
    control.paths = rules.readable();
    return RunForOwner(runner, job, control);
  };
  return parts_->queue.Run(confined, stop_requested);
}

std::vector<v1::Job> JobServer::Recent(const std::string& user) const {
  constexpr int kLatest = 50;
  std::vector<v1::Job> recent;
  JobStore::Filter older = {.states = UnfinishedStates(), .user = user};
  const auto add = [&](const JobStore::Filter& filter) {
    for (StoredJob& stored : parts_->queue.List(filter).value_or(std::vector<StoredJob>())) {
      recent.push_back(std::move(stored.job));
      older.before_number = stored.number;
    }
  };
  add({.max_jobs = kLatest, .user = user});
  add(older);
  return recent;
}

bool JobServer::Lacks(const std::string& id) const {
  return absl::IsNotFound(parts_->queue.Get(id).status());
}

int64_t JobServer::LastFailure() const { return parts_->queue.LastFailure().value_or(0); }

v1::GetUsageResponse JobServer::Usage() const {
  return parts_->queue.Usage().value_or(v1::GetUsageResponse());
}

}  // namespace cohort
