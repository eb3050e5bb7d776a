#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "services/jobs/job_store.h"
#include "services/jobs/options.h"

namespace cohort {

// The life of jobs, from submission to their end. Thread-safe.
//
//   QUEUED -> RUNNING -> SUCCEEDED or FAILED
//                     -> PAUSING -> PAUSED, or CANCELLING -> CANCELLED
//
// Resume queues a job again, and so do the end of the service under a running one, and a job of
// higher priority that it must make way for. Who may do what is the caller's to check.
class JobQueue {
 public:
  // Turns a request's spec into the one that the job with this id runs.
  using Admit = std::function<absl::StatusOr<v1::JobSpec>(const std::string& id)>;

  struct News {
    v1::Job job;
    std::vector<v1::WatchJobResponse> events;  // Empty only if the reader has seen them all.
  };

  // Gives a user's present rights, by name.
  using FindUser = std::function<User(const std::string&)>;

  JobQueue(
      JobStore store, const JobLimits& limits,
      FindUser find_user = [](const std::string&) { return User(); })
      : limits_(limits), find_user_(std::move(find_user)), store_(std::move(store)) {}

  // Settles the jobs that the last process left running. Call it first.
  absl::Status Recover();

  absl::StatusOr<v1::Job> Submit(const User& user, const v1::SubmitJobRequest& request,
                                 const Admit& admit);
  absl::StatusOr<v1::JobSpec> Validate(const User& user, const Admit& admit);
  absl::StatusOr<v1::Job> Cancel(const std::string& id);
  absl::StatusOr<v1::Job> Pause(const std::string& id);
  absl::StatusOr<v1::Job> Resume(const std::string& id);
  // If given, `clear_output` gets the job's folder, unless another job has it too.
  absl::StatusOr<v1::Job> Delete(
      const std::string& id, const std::function<absl::Status(const std::string&)>& clear_output);
  absl::Status BackUp(const std::filesystem::path& to);
  absl::StatusOr<v1::GetUsageResponse> Usage();
  absl::StatusOr<int64_t> LastFailure();

  absl::StatusOr<v1::Job> Get(const std::string& id);
  absl::StatusOr<std::vector<StoredJob>> List(const JobStore::Filter& filter);
  // Fails unless the job has an adapter, and its output folder still holds it: its result if it has
  // succeeded, and otherwise that of its newest checkpoint.
  absl::StatusOr<v1::Job> ForDownload(const std::string& id);
  // Waits up to `timeout` for an event after `sequence`, or for a state other than `state`. Once
  // Run has returned, it fails instead of waiting.
  absl::StatusOr<News> Await(const std::string& id, int64_t sequence, v1::Job::State state,
                             absl::Duration timeout);

  // As JobServer's. Stop ends it too.
  absl::Status Run(const JobRunner& runner, const std::function<bool()>& stop_requested = {});
  void Stop() { stopping_ = true; }

 private:
  struct Running {
    v1::Job job;  // As it started.
    bool alone = false;
    bool had_company = false;
    bool makes_way = false;
    int64_t jobs_ended_before = 0;
    std::atomic<bool> must_stop = false;
    absl::Status over_limit;
    std::deque<v1::JobEvent> backlog;  // While the store cannot be written.
    v1::Usage unsaved;
    std::chrono::steady_clock::time_point began, charged_until, measured_disk;
    std::optional<absl::Status> result;
    std::jthread thread;
  };

  // For each input, where its links lead, and the jobs with an output folder there. The jobs of a
  // sweep have the same inputs.
  using WritersOfInputs =
      std::map<std::string, std::pair<std::filesystem::path, std::vector<StoredJob>>>;

  // Applies `change` to the job, stores it and wakes those who wait. It holds the lock throughout.
  absl::StatusOr<v1::Job> Change(const std::string& id,
                                 const std::function<absl::Status(StoredJob&)>& change);
  absl::Status CheckRoom(const User& user, const v1::JobSpec& spec)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Save(const StoredJob& stored) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Settle(StoredJob& stored, const absl::Status& crash, bool had_company) const;

  // The rest is in running_jobs.cc.
  void RunOne(Running& running, const JobRunner& runner);
  void Report(Running& running, const v1::JobEvent& event);
  void LimitDisk(Running& running, bool has_saved);
  double WeightOf(const v1::Job& job);
  absl::Status Finish(Running& running, bool service_stops);
  absl::Status StartOrPreempt(const JobRunner& runner);
  absl::StatusOr<bool> AwaitsInput(const StoredJob& next, WritersOfInputs& known)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<std::optional<StoredJob>> FirstThatMayRun() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Start(StoredJob next, bool alone, const JobRunner& runner)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void LimitTime() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // With what the job has used since it was last written.
  absl::StatusOr<StoredJob> Charged(Running& running) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status StoreBacklog(Running& running) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const JobLimits limits_;
  const FindUser find_user_;
  std::atomic<bool> stopping_ = false;

  absl::Mutex mutex_;
  JobStore store_ ABSL_GUARDED_BY(mutex_);
  int64_t writes_ ABSL_GUARDED_BY(mutex_) = 0;  // Of states and events.
  bool line_changed_ ABSL_GUARDED_BY(mutex_) = true;
  int64_t jobs_ended_ ABSL_GUARDED_BY(mutex_) = 0;
  // Jobs that found no room beside others, until they have loaded. Each has `jobs_ended_` as it was
  // at the start of that try, and may try again once that has risen.
  std::map<std::string, int64_t> crowded_out_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<std::string, Running> running_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort
