#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <variant>

#include "absl/status/statusor.h"

struct sqlite3;
struct sqlite3_stmt;

namespace cohort {

// One connection to an SQLite file. Not thread-safe.
class Database {
 public:
  struct Blob {
    absl::string_view bytes;
  };
  using Value = std::variant<int64_t, absl::string_view, Blob>;

  class Row {
   public:
    explicit Row(sqlite3_stmt* statement) : statement_(statement) {}
    int64_t Number(int column) const;
    absl::string_view Bytes(int column) const;

   private:
    sqlite3_stmt* statement_;
  };
  // Returns whether to go on to the next row.
  using RowReader = std::function<bool(const Row&)>;

  // Creates the file if need be, and locks it against other processes for as long as it is open.
  static absl::StatusOr<Database> Open(const std::filesystem::path& file);

  // Runs one statement, with `values` for its ? marks.
  absl::Status Run(absl::string_view sql, std::initializer_list<Value> values = {},
                   const RowReader& read = {});
  // The first column of the first row, or 0 if there is none.
  absl::StatusOr<int64_t> Number(absl::string_view sql, std::initializer_list<Value> values = {});

  // Any commit outlives the process. One that is not synced may be lost with the machine.
  enum class Sync { kNow, kLater };
  absl::Status Transaction(Sync sync, const std::function<absl::Status()>& body);

  // Copies the database to a new file, a few pages at a time. After each it calls `pause`, during
  // which this connection may be used. The copy has those changes too.
  absl::Status BackUp(const std::filesystem::path& to, const std::function<void()>& pause);

  const std::filesystem::path& file() const { return file_; }

 private:
  Database(sqlite3* connection, std::filesystem::path file);
  absl::Status Error() const;

  std::unique_ptr<sqlite3, int (*)(sqlite3*)> connection_;
  std::filesystem::path file_;
};

}  // namespace cohort
