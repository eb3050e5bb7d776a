#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "services/jobs/job_store.h"
#include "services/jobs/options.h"

namespace cohort {

// The life of jobs, from submission to their end. Thread-safe.
//
//   QUEUED -> RUNNING -> SUCCEEDED or FAILED
//                     -> PAUSING -> PAUSED, or CANCELLING -> CANCELLED
//
// Resume queues a job again, and so does the end of the service under a running one.
class JobQueue {
 public:
  // Turns a request's spec into the one that the job with this id runs.
  using Admit = std::function<absl::StatusOr<v1::JobSpec>(const std::string& id)>;

  struct News {
    v1::Job job;
    std::vector<v1::WatchJobResponse> events;  // Empty only if the reader has seen them all.
  };

  JobQueue(JobStore store, const JobLimits& limits) : limits_(limits), store_(std::move(store)) {}

  // Settles the job that the last process left running. Call it first.
  absl::Status Recover();

  absl::StatusOr<v1::Job> Submit(const v1::SubmitJobRequest& request, const Admit& admit);
  absl::StatusOr<v1::JobSpec> Validate(const Admit& admit);
  absl::StatusOr<v1::Job> Cancel(const std::string& id);
  absl::StatusOr<v1::Job> Pause(const std::string& id);
  absl::StatusOr<v1::Job> Resume(const std::string& id);

  absl::StatusOr<v1::Job> Get(const std::string& id);
  absl::StatusOr<std::vector<StoredJob>> List(const JobStore::Filter& filter);
  // Fails unless the job has an adapter, and its output folder still holds it: its result if it has
  // succeeded, and otherwise that of its newest checkpoint.
  absl::StatusOr<v1::Job> ForDownload(const std::string& id);
  // Waits up to `timeout` for an event after `sequence`, or for a state other than `state`. Once
  // Run has returned, it fails instead of waiting.
  absl::StatusOr<News> Await(const std::string& id, int64_t sequence, v1::Job::State state,
                             std::chrono::milliseconds timeout);

  // As JobServer's. Stop ends it too.
  absl::Status Run(const JobRunner& runner, const std::function<bool()>& stop_requested = {});
  void Stop();

 private:
  using Lock = std::unique_lock<std::mutex>;

  // Applies `change` to the job, stores it and wakes those who wait. It holds the lock throughout.
  absl::StatusOr<v1::Job> Change(const std::string& id,
                                 const std::function<absl::Status(StoredJob&)>& change);
  absl::Status RunJobs(const JobRunner& runner, const std::function<bool()>& stopping);
  absl::StatusOr<std::optional<v1::Job>> StartNext();
  void Report(const std::string& id, const v1::JobEvent& event);
  absl::Status Finish(const std::string& id, const absl::Status& result, bool service_stops);

  // These need the lock.
  absl::Status CheckRoom(const v1::JobSpec& spec);
  absl::Status Save(const StoredJob& stored);
  absl::Status StoreBacklog(const std::string& id);
  void Settle(StoredJob& stored, const absl::Status& crash) const;

  const JobLimits limits_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> running_job_must_stop_ = false;

  std::mutex mutex_;  // Guards all that follows.
  std::condition_variable changed_;
  JobStore store_;
  std::deque<v1::JobEvent> backlog_;  // Of the running job, while the store cannot be written.
  bool closed_ = false;
};

}  // namespace cohort
