#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cohort/v1/job_service.pb.h"
#include "services/jobs/database.h"

namespace cohort {

struct StoredJob {
  int64_t number = 0;  // Rises with each submission.
  v1::Job job;
  // The service ended while the job ran, so that it goes before any other.
  bool interrupted = false;
  // How often the service has died under the job since its last checkpoint.
  int crashes = 0;
  // Writing the job adds this to its owner's totals.
  v1::Usage newly_used;
};

// Jobs and their events in an SQLite file. Not thread-safe.
class JobStore {
 public:
  struct Filter {
    std::vector<v1::Job::State> states;  // Empty means all.
    int64_t before_number = std::numeric_limits<int64_t>::max();
    int64_t max_jobs = std::numeric_limits<int64_t>::max();
    int64_t max_bytes = std::numeric_limits<int64_t>::max();  // The last job may exceed it.
    std::string user, sweep;                                  // Empty means all.
  };

  static absl::StatusOr<JobStore> Open(const std::filesystem::path& state_dir);

  // These two are on disk when they return.
  absl::Status Add(const v1::Job& job, const v1::SubmitJobRequest& request);
  absl::Status Update(const StoredJob& stored);
  // Appends the event and updates the job, or does neither. Only a job's last example is kept.
  absl::Status AddEvent(const StoredJob& stored, const v1::JobEvent& event);

  absl::Status Delete(const StoredJob& stored);
  // Deletes the events of a few jobs that ended before this many seconds since 1970.
  absl::Status ExpireEvents(int64_t before);
  absl::Status BackUp(const std::filesystem::path& to, const std::function<void()>& pause) {
    return database_.BackUp(to, pause);
  }

  absl::StatusOr<StoredJob> Get(const std::string& id);
  // The job that this request made, if any. Another request under the same id is an error.
  absl::StatusOr<std::optional<StoredJob>> FindRepeat(const std::string& user,
                                                      const v1::SubmitJobRequest& request);
  // Shows `visit` the queued jobs in their order, but for those of `but_users`, while it returns
  // true.
  using Visitor = std::function<bool(StoredJob)>;
  absl::Status VisitLine(const std::vector<std::string>& but_users, const Visitor& visit);
  // Newest first.
  absl::StatusOr<std::vector<StoredJob>> List(const Filter& filter);
  // The jobs whose output folder is `folder`, holds it or lies in it.
  absl::StatusOr<std::vector<StoredJob>> Overlapping(const std::string& folder);
  absl::StatusOr<int64_t> CountUnfinished();
  absl::StatusOr<int64_t> CountQueued(const std::string& user);
  // When the latest of the failed jobs ended, in seconds since 1970, or 0.
  absl::StatusOr<int64_t> LastFailure();
  absl::StatusOr<v1::GetUsageResponse> Usage();
  absl::StatusOr<std::vector<v1::WatchJobResponse>> Events(const StoredJob& stored,
                                                           int64_t after_sequence, int limit);

 private:
  explicit JobStore(Database database) : database_(std::move(database)) {}

  absl::Status Write(const StoredJob& stored);
  absl::Status Visit(absl::string_view condition, std::initializer_list<Database::Value> values,
                     const Visitor& visit);
  absl::StatusOr<std::vector<StoredJob>> Select(
      absl::string_view condition, std::initializer_list<Database::Value> values,
      int64_t max_bytes = std::numeric_limits<int64_t>::max());
  absl::Status Damaged() const;

  Database database_;
};

// Every state that is not finished.
const std::vector<v1::Job::State>& UnfinishedStates();

}  // namespace cohort
