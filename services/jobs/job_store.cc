#include "services/jobs/job_store.h"

#include <fcntl.h>
#include <google/protobuf/util/message_differencer.h>

#include "absl/strings/str_join.h"
#include "job/usage.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "services/jobs/job_state.h"
#include "services/jobs/store_schema.h"

namespace cohort {
namespace {

using Blob = Database::Blob;
using Row = Database::Row;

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
  const fs::path file = fs::absolute(state_dir) / "jobs.sqlite";
  // It holds every user's jobs. SQLite gives its log the file's permissions.
  if (!IsTaken(file)) RETURN_IF_ERROR(File::Open(file, O_WRONLY | O_CREAT, 0600).status());
  ASSIGN_OR_RETURN(Database database, Database::Open(file));
  RETURN_IF_ERROR(UpgradeStore(database));
  return JobStore(std::move(database));
}

absl::Status JobStore::Damaged() const {
  return absl::DataLossError(
      absl::StrCat("the job store ", database_.file().string(), " holds a damaged record"));
}

absl::Status JobStore::Add(const v1::Job& job, const v1::SubmitJobRequest& request) {
  return database_.Transaction(Database::Sync::kNow, [&] {
    return database_.Run(
        "INSERT INTO jobs (id, request_id, state, priority, output_dir, owner, sweep, job, "
        "request) "
        "VALUES (?, NULLIF(?, ''), ?, ?, ?, ?, ?, ?, ?)",
        {job.id(), job.request_id(), int64_t{job.state()}, job.priority(), job.spec().output_dir(),
         job.user(), job.sweep(), Blob{job.SerializeAsString()},
         Blob{request.SerializeAsString()}});
  });
}

absl::Status JobStore::Write(const StoredJob& stored) {
  const v1::Job& job = stored.job;
  RETURN_IF_ERROR(
      database_.Run("UPDATE jobs SET state = ?, interrupted = ?, crashes = ?, ended = ?, job = ? "
                    "WHERE number = ?",
                    {int64_t{job.state()}, int64_t{stored.interrupted}, stored.crashes,
                     job.end_time().seconds(), Blob{job.SerializeAsString()}, stored.number}));
  if (stored.newly_used.ByteSizeLong() == 0) return absl::OkStatus();
  v1::Usage total;
  RETURN_IF_ERROR(database_.Run("SELECT usage FROM usage WHERE owner = ?", {job.user()},
                                [&](const Row& row) { return Parse(row.Bytes(0), total); }));
  AddUsage(stored.newly_used, total);
  return database_.Run("REPLACE INTO usage VALUES (?, ?)",
                       {job.user(), Blob{total.SerializeAsString()}});
}

absl::Status JobStore::Delete(const StoredJob& stored) {
  return database_.Transaction(Database::Sync::kNow, [&] {
    RETURN_IF_ERROR(database_.Run("DELETE FROM events WHERE job = ?", {stored.number}));
    return database_.Run("DELETE FROM jobs WHERE number = ?", {stored.number});
  });
}

absl::Status JobStore::ExpireEvents(int64_t before) {
  ASSIGN_OR_RETURN(const auto jobs, Select("ended > 0 AND ended < ? LIMIT 20", {before}));
  if (jobs.empty()) return absl::OkStatus();
  v1::JobEvent note;
  note.set_phase("this job's events have expired. Its output folder has the steps.");
  return database_.Transaction(Database::Sync::kLater, [&] {
    for (const StoredJob& stored : jobs) {
      // The note takes the last one's place, so that the sequence goes on if the job is resumed.
      RETURN_IF_ERROR(
          database_.Run("DELETE FROM events WHERE job = ?1 AND sequence < "
                        "(SELECT MAX(sequence) FROM events WHERE job = ?1)",
                        {stored.number}));
      RETURN_IF_ERROR(database_.Run("UPDATE events SET is_example = 0, event = ? WHERE job = ?",
                                    {Blob{note.SerializeAsString()}, stored.number}));
      RETURN_IF_ERROR(database_.Run("UPDATE jobs SET ended = 0 WHERE number = ?", {stored.number}));
    }
    return absl::OkStatus();
  });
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

absl::Status JobStore::Visit(absl::string_view condition,
                             std::initializer_list<Database::Value> values, const Visitor& visit) {
  bool whole = true;
  const auto read = [&](const Row& row) {
    StoredJob stored = {.number = row.Number(0),
                        .interrupted = row.Number(1) != 0,
                        .crashes = static_cast<int>(row.Number(2))};
    whole = Parse(row.Bytes(3), stored.job);
    // Format 1 had neither.
    stored.job.set_user(std::string(row.Bytes(4)));
    if (stored.job.weight() == 0) stored.job.set_weight(1);
    return whole && visit(std::move(stored));
  };
  RETURN_IF_ERROR(database_.Run(
      absl::StrCat("SELECT number, interrupted, crashes, job, owner FROM jobs WHERE ", condition),
      values, read));
  return whole ? absl::OkStatus() : Damaged();
}

absl::StatusOr<std::vector<StoredJob>> JobStore::Select(
    absl::string_view condition, std::initializer_list<Database::Value> values, int64_t max_bytes) {
  std::vector<StoredJob> jobs;
  RETURN_IF_ERROR(Visit(condition, values, [&](StoredJob stored) {
    max_bytes -= static_cast<int64_t>(jobs.emplace_back(std::move(stored)).job.ByteSizeLong());
    return max_bytes > 0;
  }));
  return jobs;
}

absl::StatusOr<StoredJob> JobStore::Get(const std::string& id) {
  ASSIGN_OR_RETURN(std::vector<StoredJob> jobs, Select("id = ?", {id}));
  if (jobs.empty()) return NoSuchJob(id);
  return std::move(jobs.front());
}

absl::StatusOr<std::optional<StoredJob>> JobStore::FindRepeat(const std::string& user,
                                                              const v1::SubmitJobRequest& request) {
  ASSIGN_OR_RETURN(std::vector<StoredJob> jobs,
                   Select("owner = ? AND request_id = ?", {user, request.request_id()}));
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

absl::Status JobStore::VisitLine(const std::vector<std::string>& but_users, const Visitor& visit) {
  return Visit(
      "state = ? AND instr(?, '/' || owner || '/') = 0 "
      "ORDER BY interrupted DESC, priority DESC, number",
      {int64_t{v1::Job::QUEUED}, absl::StrCat("/", absl::StrJoin(but_users, "/"), "/")}, visit);
}

absl::StatusOr<std::vector<StoredJob>> JobStore::List(const Filter& filter) {
  // With a +, SQLite takes the index of the sweep, which has far fewer jobs.
  const char* const plus = filter.sweep.empty() ? "" : "+";
  return Select(absl::StrCat(plus, StateIn(filter.states),
                             filter.user.empty() ? "" : absl::StrCat(" AND ", plus, "owner = ?1"),
                             filter.sweep.empty() ? "" : " AND sweep = ?2",
                             " AND number < ?3 ORDER BY number DESC LIMIT ?4"),
                {filter.user, filter.sweep, filter.before_number, filter.max_jobs},
                filter.max_bytes);
}

absl::StatusOr<std::vector<StoredJob>> JobStore::Overlapping(const std::string& folder) {
  // "0" is the character after "/".
  ASSIGN_OR_RETURN(std::vector<StoredJob> jobs,
                   Select("output_dir > ? AND output_dir < ?", {folder + "/", folder + "0"}));
  for (fs::path above = folder; above.has_filename(); above = above.parent_path()) {
    ASSIGN_OR_RETURN(auto same, Select("output_dir = ?", {above.native()}));
    std::ranges::move(same, std::back_inserter(jobs));
  }
  return jobs;
}

absl::StatusOr<int64_t> JobStore::CountQueued(const std::string& user) {
  return database_.Number("SELECT COUNT(*) FROM jobs WHERE owner = ? AND " +
                              StateIn({v1::Job::QUEUED, v1::Job::PAUSED}),
                          {user});
}

absl::StatusOr<int64_t> JobStore::LastFailure() {
  return database_.Number("SELECT MAX(ended) FROM jobs WHERE " + StateIn({v1::Job::FAILED}));
}

absl::StatusOr<v1::GetUsageResponse> JobStore::Usage() {
  v1::GetUsageResponse all;
  bool whole = true;
  RETURN_IF_ERROR(database_.Run("SELECT owner, usage FROM usage", {}, [&](const Row& row) {
    return whole = Parse(row.Bytes(1), (*all.mutable_users())[std::string(row.Bytes(0))]);
  }));
  if (!whole) return Damaged();
  return all;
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
