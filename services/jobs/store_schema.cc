#include "services/jobs/store_schema.h"

#include "cohort/v1/job_service.pb.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// `job` is the whole Job message. The columns before it repeat what the queries need. `ended` is in
// seconds since 1970, and 0 unless the job is finished and still has its events.
constexpr const char* kJobs = R"(CREATE TABLE jobs (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, request_id TEXT,
    state INTEGER NOT NULL, priority INTEGER NOT NULL, output_dir TEXT NOT NULL,
    interrupted INTEGER NOT NULL DEFAULT 0, crashes INTEGER NOT NULL DEFAULT 0,
    owner TEXT NOT NULL, sweep TEXT NOT NULL DEFAULT '', ended INTEGER NOT NULL DEFAULT 0,
    job BLOB NOT NULL, request BLOB NOT NULL, UNIQUE (owner, request_id)))";

constexpr const char* kUnchangedSince1[] = {
    R"(CREATE TABLE events (
         job INTEGER NOT NULL REFERENCES jobs, sequence INTEGER NOT NULL,
         is_example INTEGER NOT NULL, event BLOB NOT NULL, PRIMARY KEY (job, sequence)))",
    "CREATE INDEX examples ON events (job) WHERE is_example",
};

constexpr const char* kNewIn2[] = {
    "CREATE INDEX jobs_by_state ON jobs (state)",
    "CREATE INDEX jobs_in_line ON jobs (state, interrupted DESC, priority DESC)",
    "CREATE INDEX jobs_by_owner ON jobs (owner)",
    "CREATE INDEX jobs_by_owner_and_state ON jobs (owner, state)",
    "CREATE INDEX jobs_by_sweep ON jobs (sweep)",
    "CREATE INDEX jobs_by_output ON jobs (output_dir)",
    "CREATE INDEX jobs_by_end ON jobs (ended) WHERE ended > 0",
    "CREATE TABLE usage (owner TEXT PRIMARY KEY, usage BLOB NOT NULL)",
};

// Request ids were unique across the store, which only a new table undoes. The jobs become those of
// the service's own token, and their messages keep their bytes.
absl::Status UpgradeFrom1(Database& database) {
  for (const char* const sql :
       {"PRAGMA legacy_alter_table = ON",  // The events go on naming `jobs`.
        "ALTER TABLE jobs RENAME TO jobs_1", "PRAGMA legacy_alter_table = OFF", kJobs,
        R"(INSERT INTO jobs (number, id, request_id, state, priority, output_dir, interrupted,
                             crashes, owner, job, request)
           SELECT number, id, request_id, state, priority, output_dir, interrupted,
                  crashes, 'admin', job, request FROM jobs_1)",
        "DROP TABLE jobs_1"}) {
    RETURN_IF_ERROR(database.Run(sql));
  }
  std::vector<std::pair<int64_t, int64_t>> ends;
  RETURN_IF_ERROR(database.Run("SELECT number, job FROM jobs", {}, [&](const Database::Row& row) {
    v1::Job job;
    if (job.ParseFromString(std::string(row.Bytes(1))))
      ends.emplace_back(row.Number(0), job.end_time().seconds());
    return true;
  }));
  for (const auto& [number, end] : ends)
    RETURN_IF_ERROR(database.Run("UPDATE jobs SET ended = ? WHERE number = ?", {end, number}));
  return absl::OkStatus();
}

// Jobs had the default of assistant_only_loss written in, where it would now refuse `text` rows.
absl::Status UpgradeFrom2(Database& database) {
  std::vector<std::pair<int64_t, std::string>> jobs;
  RETURN_IF_ERROR(database.Run("SELECT number, job FROM jobs", {}, [&](const Database::Row& row) {
    v1::Job job;
    if (!job.ParseFromString(std::string(row.Bytes(1))) || !job.spec().assistant_only_loss())
      return true;
    job.mutable_spec()->clear_assistant_only_loss();
    jobs.emplace_back(row.Number(0), job.SerializeAsString());
    return true;
  }));
  for (const auto& [number, job] : jobs) {
    RETURN_IF_ERROR(
        database.Run("UPDATE jobs SET job = ? WHERE number = ?", {Database::Blob{job}, number}));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status UpgradeStore(Database& database) {
  ASSIGN_OR_RETURN(const int64_t version, database.Number("PRAGMA user_version"));
  if (version == kStoreFormat) return absl::OkStatus();
  if (version > kStoreFormat) {
    return absl::FailedPreconditionError(
        absl::StrCat("the job store ", database.file().string(), " has format ", version,
                     ", but this version of Cohort reads only up to ", kStoreFormat, "."));
  }
  return database.Transaction(Database::Sync::kNow, [&] {
    if (version == 1) {
      RETURN_IF_ERROR(UpgradeFrom1(database));
    } else if (version == 0) {
      RETURN_IF_ERROR(database.Run(kJobs));
      for (const char* const sql : kUnchangedSince1) RETURN_IF_ERROR(database.Run(sql));
    }
    if (version < 2) {
      for (const char* const sql : kNewIn2) RETURN_IF_ERROR(database.Run(sql));
    }
    RETURN_IF_ERROR(UpgradeFrom2(database));
    return database.Run(absl::StrCat("PRAGMA user_version = ", kStoreFormat));
  });
}

}  // namespace cohort
