#include "services/jobs/job_store.h"

#include <google/protobuf/util/message_differencer.h>

#include "absl/strings/str_join.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

using Blob = Database::Blob;
using Row = Database::Row;

// `job` is the whole Job message. The columns before it repeat what the queries need.
constexpr const char* kSchema[] = {
    R"(CREATE TABLE jobs (
         number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, request_id TEXT UNIQUE,
         state INTEGER NOT NULL, priority INTEGER NOT NULL, output_dir TEXT NOT NULL,
         interrupted INTEGER NOT NULL DEFAULT 0, crashes INTEGER NOT NULL DEFAULT 0,
         job BLOB NOT NULL, request BLOB NOT NULL))",
    "CREATE INDEX jobs_by_state ON jobs (state)",
    R"(CREATE TABLE events (
         job INTEGER NOT NULL REFERENCES jobs, sequence INTEGER NOT NULL,
         is_example INTEGER NOT NULL, event BLOB NOT NULL, PRIMARY KEY (job, sequence)))",
    "CREATE INDEX examples ON events (job) WHERE is_example",
};

std::string StateIn(const std::vector<v1::Job::State>& states) {
  const std::vector<int> numbers(states.begin(), states.end());
  return states.empty() ? "1" : absl::StrCat("state IN (", absl::StrJoin(numbers, ","), ")");
}

bool Parse(absl::string_view bytes, google::protobuf::Message& message) {
  return message.ParseFromArray(bytes.data(), bytes.size());
}

std::optional<StoredJob> First(std::vector<StoredJob> jobs) {
  if (jobs.empty()) return std::nullopt;
  return std::move(jobs.front());
}

}  // namespace

const std::vector<v1::Job::State>& UnfinishedStates() {
  static const std::vector<v1::Job::State> states = {
      v1::Job::QUEUED, v1::Job::RUNNING, v1::Job::PAUSING, v1::Job::PAUSED, v1::Job::CANCELLING};
  return states;
}

absl::StatusOr<JobStore> JobStore::Open(const fs::path& state_dir) {
  RETURN_IF_ERROR(CreateFolders(state_dir));
  ASSIGN_OR_RETURN(Database database, Database::Open(fs::absolute(state_dir) / "jobs.sqlite"));
  ASSIGN_OR_RETURN(const int64_t version, database.Number("PRAGMA user_version"));
  if (version > kFormatVersion) {
    return absl::FailedPreconditionError(
        absl::StrCat("the job store ", database.file().string(), " has format ", version,
                     ", but this version of Cohort reads only up to ", kFormatVersion, "."));
  }
  if (version == 0) {
    RETURN_IF_ERROR(database.Transaction(Database::Sync::kNow, [&] {
      for (const char* const sql : kSchema) RETURN_IF_ERROR(database.Run(sql));
      return database.Run(absl::StrCat("PRAGMA user_version = ", kFormatVersion));
    }));
  }
  return JobStore(std::move(database));
}

absl::Status JobStore::Damaged() const {
  return absl::DataLossError(
      absl::StrCat("the job store ", database_.file().string(), " holds a damaged record"));
}

absl::Status JobStore::Add(const v1::Job& job, const v1::SubmitJobRequest& request) {
  return database_.Transaction(Database::Sync::kNow, [&] {
    return database_.Run(
        "INSERT INTO jobs (id, request_id, state, priority, output_dir, job, request) "
        "VALUES (?, NULLIF(?, ''), ?, ?, ?, ?, ?)",
        {job.id(), job.request_id(), int64_t{job.state()}, job.priority(), job.spec().output_dir(),
         Blob{job.SerializeAsString()}, Blob{request.SerializeAsString()}});
  });
}

absl::Status JobStore::Write(const StoredJob& stored) {
  return database_.Run(
      "UPDATE jobs SET state = ?, interrupted = ?, crashes = ?, job = ? WHERE number = ?",
      {int64_t{stored.job.state()}, int64_t{stored.interrupted}, stored.crashes,
       Blob{stored.job.SerializeAsString()}, stored.number});
}

absl::Status JobStore::Update(const StoredJob& stored) {
  return database_.Transaction(Database::Sync::kNow, [&] { return Write(stored); });
}

absl::Status JobStore::AddEvent(const StoredJob& stored, const v1::JobEvent& event) {
  // A step must not wait for the disk, and the output folder has the lasting record.
  return database_.Transaction(Database::Sync::kLater, [&]() -> absl::Status {
    ASSIGN_OR_RETURN(
        const int64_t last,
        database_.Number("SELECT MAX(sequence) FROM events WHERE job = ?", {stored.number}));
    if (event.has_example()) {
      RETURN_IF_ERROR(database_.Run(
          "DELETE FROM events INDEXED BY examples WHERE job = ? AND is_example", {stored.number}));
    }
    RETURN_IF_ERROR(database_.Run(
        "INSERT INTO events VALUES (?, ?, ?, ?)",
        {stored.number, last + 1, int64_t{event.has_example()}, Blob{event.SerializeAsString()}}));
    return Write(stored);
  });
}

absl::StatusOr<std::vector<StoredJob>> JobStore::Select(
    absl::string_view condition, std::initializer_list<Database::Value> values, int64_t max_bytes) {
  std::vector<StoredJob> jobs;
  bool whole = true;
  const auto read = [&](const Row& row) {
    jobs.push_back({.number = row.Number(0),
                    .interrupted = row.Number(1) != 0,
                    .crashes = static_cast<int>(row.Number(2))});
    whole = Parse(row.Bytes(3), jobs.back().job);
    max_bytes -= row.Bytes(3).size();
    return whole && max_bytes > 0;
  };
  RETURN_IF_ERROR(database_.Run(
      absl::StrCat("SELECT number, interrupted, crashes, job FROM jobs WHERE ", condition), values,
      read));
  if (!whole) return Damaged();
  return jobs;
}

absl::StatusOr<StoredJob> JobStore::Get(const std::string& id) {
  ASSIGN_OR_RETURN(std::vector<StoredJob> jobs, Select("id = ?", {id}));
  if (jobs.empty()) return absl::NotFoundError(absl::StrCat("there is no job \"", id, "\""));
  return std::move(jobs.front());
}

absl::StatusOr<std::optional<StoredJob>> JobStore::FindRepeat(const v1::SubmitJobRequest& request) {
  ASSIGN_OR_RETURN(std::vector<StoredJob> jobs, Select("request_id = ?", {request.request_id()}));
  if (jobs.empty()) return std::nullopt;
  v1::SubmitJobRequest first;
  bool whole = false;
  RETURN_IF_ERROR(
      database_.Run("SELECT request FROM jobs WHERE number = ?", {jobs.front().number},
                    [&](const Row& row) { return whole = Parse(row.Bytes(0), first); }));
  if (!whole) return Damaged();
  if (!google::protobuf::util::MessageDifferencer::Equals(first, request)) {
    return absl::AlreadyExistsError(absl::StrCat("the request id ", request.request_id(), " made ",
                                                 jobs.front().job.id(), ", with other settings"));
  }
  return First(std::move(jobs));
}

absl::StatusOr<std::optional<StoredJob>> JobStore::NextInLine() {
  ASSIGN_OR_RETURN(std::vector<StoredJob> jobs,
                   Select("state = ? ORDER BY interrupted DESC, priority DESC, number LIMIT 1",
                          {int64_t{v1::Job::QUEUED}}));
  return First(std::move(jobs));
}

absl::StatusOr<std::vector<StoredJob>> JobStore::List(const Filter& filter) {
  return Select(StateIn(filter.states) + " AND number < ? ORDER BY number DESC LIMIT ?",
                {filter.before_number, filter.max_jobs}, filter.max_bytes);
}

absl::StatusOr<std::vector<StoredJob>> JobStore::Overlapping(const std::string& folder) {
  return Select("instr(?1, output_dir || '/') = 1 OR instr(output_dir || '/', ?1) = 1",
                {folder + "/"});
}

absl::StatusOr<int64_t> JobStore::CountUnfinished() {
  return database_.Number("SELECT COUNT(*) FROM jobs WHERE " + StateIn(UnfinishedStates()));
}

absl::StatusOr<std::vector<v1::WatchJobResponse>> JobStore::Events(const StoredJob& stored,
                                                                   int64_t after_sequence,
                                                                   int limit) {
  std::vector<v1::WatchJobResponse> events;
  bool whole = true;
  RETURN_IF_ERROR(database_.Run(
      "SELECT sequence, event FROM events WHERE job = ? AND sequence > ? ORDER BY sequence LIMIT ?",
      {stored.number, after_sequence, limit}, [&](const Row& row) {
        events.emplace_back().set_sequence(row.Number(0));
        return whole = Parse(row.Bytes(1), *events.back().mutable_event());
      }));
  if (!whole) return Damaged();
  return events;
}

}  // namespace cohort
