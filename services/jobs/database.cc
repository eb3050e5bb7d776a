#include "services/jobs/database.h"

#include <sqlite3.h>

#include "absl/cleanup/cleanup.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// Long enough for a process that was just killed to let go of the file.
constexpr int kLockWaitMs = 2000;

struct Binder {
  // SQLite would take the null pointer of an empty view for NULL.
  static const char* Data(absl::string_view bytes) { return bytes.empty() ? "" : bytes.data(); }

  int operator()(int64_t number) const { return sqlite3_bind_int64(statement, index, number); }
  int operator()(absl::string_view text) const {
    return sqlite3_bind_text(statement, index, Data(text), text.size(), SQLITE_STATIC);
  }
  int operator()(Database::Blob blob) const {
    return sqlite3_bind_blob(statement, index, Data(blob.bytes), blob.bytes.size(), SQLITE_STATIC);
  }

  sqlite3_stmt* statement;
  int index;
};

}  // namespace

int64_t Database::Row::Number(int column) const { return sqlite3_column_int64(statement_, column); }

absl::string_view Database::Row::Bytes(int column) const {
  const auto* const data = static_cast<const char*>(sqlite3_column_blob(statement_, column));
  return {data, static_cast<size_t>(sqlite3_column_bytes(statement_, column))};
}

Database::Database(sqlite3* connection, std::filesystem::path file)
    : connection_(connection, sqlite3_close), file_(std::move(file)) {}

absl::StatusOr<Database> Database::Open(const std::filesystem::path& file) {
  sqlite3* connection = nullptr;
  const int result = sqlite3_open(file.c_str(), &connection);
  Database database(connection, file);
  if (result != SQLITE_OK) return database.Error();
  sqlite3_busy_timeout(connection, kLockWaitMs);
  // Under an exclusive lock the log needs no shared memory, which network file systems lack.
  for (const char* const sql : {"PRAGMA locking_mode = EXCLUSIVE", "PRAGMA journal_mode = WAL",
                                "PRAGMA temp_store = MEMORY", "BEGIN EXCLUSIVE", "COMMIT"}) {
    RETURN_IF_ERROR(database.Run(sql));
  }
  return database;
}

absl::Status Database::Error() const {
  const std::string message =
      absl::StrCat("the job store ", file_.string(), ": ", sqlite3_errmsg(connection_.get()));
  switch (sqlite3_errcode(connection_.get())) {
    case SQLITE_BUSY:
      return Fault(message, ". Another learner is using this --state-dir.");
    case SQLITE_CORRUPT:
    case SQLITE_NOTADB:
      return absl::FailedPreconditionError(
          absl::StrCat(message, ". Restore it, or move it away to start an empty queue."));
    case SQLITE_CANTOPEN:
    case SQLITE_READONLY:
      return absl::FailedPreconditionError(message);
    default:
      return Fault(message);
  }
}

absl::Status Database::Run(absl::string_view sql, std::initializer_list<Value> values,
                           const RowReader& read) {
  sqlite3_stmt* statement = nullptr;
  const absl::Cleanup finalize = [&] { sqlite3_finalize(statement); };
  if (sqlite3_prepare_v2(connection_.get(), sql.data(), sql.size(), &statement, nullptr) != 0) {
    return Error();
  }
  int index = 0;
  for (const Value& value : values) {
    if (std::visit(Binder{statement, ++index}, value) != SQLITE_OK) return Error();
  }
  while (true) {
    const int result = sqlite3_step(statement);
    if (result == SQLITE_DONE) return absl::OkStatus();
    if (result != SQLITE_ROW) return Error();
    if (read && !read(Row(statement))) return absl::OkStatus();
  }
}

absl::StatusOr<int64_t> Database::Number(absl::string_view sql,
                                         std::initializer_list<Value> values) {
  int64_t number = 0;
  RETURN_IF_ERROR(Run(sql, values, [&](const Row& row) {
    number = row.Number(0);
    return false;
  }));
  return number;
}

absl::Status Database::BackUp(const std::filesystem::path& to, const std::function<void()>& pause) {
  constexpr int kPagesAtOnce = 256;
  sqlite3* connection = nullptr;
  int result = sqlite3_open(to.c_str(), &connection);
  Database copy(connection, to);
  if (result != SQLITE_OK) return copy.Error();
  RETURN_IF_ERROR(copy.Run("PRAGMA journal_mode = OFF"));
  RETURN_IF_ERROR(copy.Run("PRAGMA synchronous = OFF"));
  sqlite3_backup* const backup = sqlite3_backup_init(connection, "main", connection_.get(), "main");
  if (backup == nullptr) return copy.Error();
  while ((result = sqlite3_backup_step(backup, kPagesAtOnce)) == SQLITE_OK) pause();
  sqlite3_backup_finish(backup);
  return result == SQLITE_DONE ? absl::OkStatus()
                               : Fault("cannot copy the job store: ", sqlite3_errstr(result));
}

absl::Status Database::Transaction(Sync sync, const std::function<absl::Status()>& body) {
  RETURN_IF_ERROR(Run(sync == Sync::kNow ? "PRAGMA synchronous = FULL"  //
                                         : "PRAGMA synchronous = NORMAL"));
  RETURN_IF_ERROR(Run("BEGIN IMMEDIATE"));
  absl::Status status = body();
  if (status.ok()) status = Run("COMMIT");
  // After some errors SQLite has rolled back already, and this then fails.
  if (!status.ok()) Run("ROLLBACK").IgnoreError();
  return status;
}

}  // namespace cohort
