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
};

// Jobs and their events in an SQLite file. Not thread-safe.
class JobStore {
 public:
  static constexpr int kFormatVersion = 1;

  struct Filter {
    std::vector<v1::Job::State> states;  // Empty means all.
    int64_t before_number = std::numeric_limits<int64_t>::max();
    int64_t max_jobs = std::numeric_limits<int64_t>::max();
    int64_t max_bytes = std::numeric_limits<int64_t>::max();  // The last job may exceed it.
  };

  static absl::StatusOr<JobStore> Open(const std::filesystem::path& state_dir);

  // These two are on disk when they return.
  absl::Status Add(const v1::Job& job, const v1::SubmitJobRequest& request);
  absl::Status Update(const StoredJob& stored);
  // Appends the event and updates the job, or does neither. Only a job's last example is kept.
  absl::Status AddEvent(const StoredJob& stored, const v1::JobEvent& event);

  absl::StatusOr<StoredJob> Get(const std::string& id);
  // The job that this request made, if any. Another request under the same id is an error.
  absl::StatusOr<std::optional<StoredJob>> FindRepeat(const v1::SubmitJobRequest& request);
  absl::StatusOr<std::optional<StoredJob>> NextInLine();
  // Newest first.
  absl::StatusOr<std::vector<StoredJob>> List(const Filter& filter);
  // The jobs whose output folder is `folder`, holds it or lies in it.
  absl::StatusOr<std::vector<StoredJob>> Overlapping(const std::string& folder);
  absl::StatusOr<int64_t> CountUnfinished();
  absl::StatusOr<std::vector<v1::WatchJobResponse>> Events(const StoredJob& stored,
                                                           int64_t after_sequence, int limit);

 private:
  explicit JobStore(Database database) : database_(std::move(database)) {}

  absl::Status Write(const StoredJob& stored);
  absl::StatusOr<std::vector<StoredJob>> Select(
      absl::string_view condition, std::initializer_list<Database::Value> values,
      int64_t max_bytes = std::numeric_limits<int64_t>::max());
  absl::Status Damaged() const;

  Database database_;
};

// Every state that is not finished.
const std::vector<v1::Job::State>& UnfinishedStates();

}  // namespace cohort
