#include "cli/commands/local_sweep.h"

#include "cli/command.h"
#include "cli/job_table.h"
#include "cli/progress.h"
#include "runtime/base/files.h"
#include "runtime/base/proto_json.h"
#include "runtime/base/status.h"
#include "services/jobs/job_queue.h"
#include "services/jobs/job_state.h"

namespace cohort {
namespace {

absl::Status TrainAndPrint(LeaderNode& leader, Monitor& monitor, bool json, const v1::Job& job,
                           JobControl& control) {
  ProgressPrinter progress(job.spec().run_name() + ": ");
  control.report = [&, report = control.report](const v1::JobEvent& event) {
    report(event);
    if (!json) return progress.Print(event);
    Json line = ToJson(event);
    line["run"] = job.spec().run_name();
    PrintLine(DumpJson(line));
  };
  return leader.Train(job, control, monitor);
}

absl::Status Outcome(const v1::ListJobsResponse& list) {
  for (const v1::Job& job : list.jobs()) {
    if (!IsFinished(job.state())) return absl::CancelledError();
  }
  for (const v1::Job& job : list.jobs()) {
    if (job.state() == v1::Job::FAILED) {
      return {static_cast<absl::StatusCode>(job.error_code()),
              job.spec().run_name() + ": " + job.error()};
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status TrainSweep(std::vector<v1::JobSpec> specs, LocalClusterOptions cluster,
                        JobLimits limits, bool json, const std::function<bool()>& stop_requested) {
  // The output folders are the lasting record, as for one job.
  ASSIGN_OR_RETURN(const TemporaryFolder scratch, TemporaryFolder::Create());
  ASSIGN_OR_RETURN(JobStore store, JobStore::Open(scratch.path()));
  limits.concurrent_jobs = std::min<int>(limits.concurrent_jobs, std::ssize(specs));
  JobQueue queue(std::move(store), limits);
  cluster.most_jobs = limits.concurrent_jobs;
  cluster.jobs = [&] {
    std::vector<v1::Job> jobs;
    for (StoredJob& stored : queue.List({}).value_or(std::vector<StoredJob>()))
      jobs.push_back(std::move(stored.job));
    return jobs;
  };
  cluster.last_failure = [&] { return queue.LastFailure().value_or(0); };
  const auto run = [&](LeaderNode& leader, Monitor& monitor) -> absl::Status {
    for (v1::JobSpec& spec : specs) {
      if (specs[0].has_tensor_parallel_size() && !spec.has_tensor_parallel_size())
        spec.set_tensor_parallel_size(specs[0].tensor_parallel_size());
      v1::SubmitJobRequest request;
      request.set_sweep("sweep");
      RETURN_IF_ERROR(
          queue.Submit(User(), request, [&](const std::string&) { return spec; }).status());
    }
    const auto is_done = [&] {
      const auto left = queue.List({.states = UnfinishedStates(), .max_jobs = 1});
      return stop_requested() || !left.ok() || left->empty();
    };
    return queue.Run(std::bind_front(TrainAndPrint, std::ref(leader), std::ref(monitor), json),
                     is_done);
  };
  RETURN_IF_ERROR(WithLocalCluster(cluster, specs[0], stop_requested, run));
  v1::ListJobsResponse list;
  for (v1::Job& job : cluster.jobs()) *list.add_jobs() = std::move(job);
  if (json) {
    PrintLine(DumpJson(ToJson(list)));
  } else {
    PrintComparison(list);
    PrintLine("the runs are in " + fs::path(specs[0].output_dir()).parent_path().string());
  }
  return Outcome(list);
}

}  // namespace cohort
