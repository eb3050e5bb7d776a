#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "services/jobs/job_store.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

// Every value that format 1 has, as the bytes that it was stored with.
std::vector<std::string> Contents(const fs::path& folder) {
  Database database = Database::Open(folder / "jobs.sqlite").value();
  std::vector<std::string> values;
  for (const auto& [sql, columns] :
       {std::pair("SELECT number, id, request_id, state, priority, output_dir, interrupted, "
                  "crashes, job, request FROM jobs ORDER BY number",
                  10),
        {"SELECT * FROM events ORDER BY job, sequence", 4},
        {"PRAGMA integrity_check", 1},
        {"PRAGMA foreign_key_check", 1}}) {
    EXPECT_OK(database.Run(sql, {}, [&, columns = columns](const Database::Row& row) {
      for (int i = 0; i < columns; ++i) values.emplace_back(row.Bytes(i));
      return true;
    }));
  }
  return values;
}

// The system kills a process at its first write past the limit, so each limit is another moment.
TEST(StoreMigration, KeepsEveryValueWhereverItsProcessIsKilled) {
  const std::string released = ReadFile("tests/services/jobs/store_v1/jobs.sqlite").value();
  const Scratch original;
  original.Write("jobs.sqlite", released);
  const std::vector<std::string> expected = Contents(original.path());
  ASSERT_GT(expected.size(), 60);

  int kills = 0;
  for (rlim_t limit = 0;; limit += 3001) {
    const Scratch scratch;
    scratch.Write("jobs.sqlite", released);
    const pid_t child = ::fork();
    if (child == 0) {
      std::signal(SIGXFSZ, [](int) { ::raise(SIGKILL); });
      const rlimit most = {limit, limit};
      ::setrlimit(RLIMIT_FSIZE, &most);
      const bool opened = JobStore::Open(scratch.path()).ok();
      ::_exit(opened ? 0 : 1);
    }
    int ending = 0;
    ::waitpid(child, &ending, 0);
    const std::vector<StoredJob> jobs = JobStore::Open(scratch.path()).value().List({}).value();
    ASSERT_EQ(jobs.size(), 5);
    EXPECT_EQ(jobs[0].job.user(), "admin");
    EXPECT_EQ(Contents(scratch.path()), expected) << limit;
    if (!WIFSIGNALED(ending)) break;
    ++kills;
  }
  EXPECT_GT(kills, 10);
}

}  // namespace
}  // namespace cohort
