#pragma once

#include <atomic>
#include <deque>
#include <future>
#include <optional>
#include <set>

#include "data/prompt_source.h"
#include "data/row_scan.h"
#include "learner/leader/reporter.h"
#include "rewards/reward_servers.h"
#include "runtime/base/thread_pool.h"

namespace cohort {

// Reads prompts in the job's order, a step ahead of need, and deals with bad rows as the job says.
class PromptLoader {
 public:
  struct Item {
    int64_t position = 0;
    v1::Prompt prompt;
  };

  // The arguments must outlive the loader.
  PromptLoader(const PromptSource& source, const v1::JobSpec& spec, const RewardServers& rewards,
               const Reporter& reporter);
  ~PromptLoader() { closing_ = true; }

  // Reads on from `position`, up to `end`.
  void Seek(int64_t position, int64_t end = INT64_MAX);
  // Empty at the end. Fails if a whole epoch's rows are bad.
  absl::StatusOr<std::optional<Item>> Next();
  // Widens `sizes` to the rows that memory is planned for: on a GPU all of them, and on a CPU those
  // of the job's first step. The plan decides how sums are rounded, so it must not depend on where
  // a run resumes. Fails if one of the next step's rows is bad.
  absl::Status Measure(bool gpu, v1::RowSizes& sizes);

 private:
  absl::StatusOr<std::optional<Item>> Read();
  absl::StatusOr<v1::Prompt> Prepare(int64_t row) const;
  absl::StatusOr<RowScan> ScanFirstStep() const;
  void ReadAhead();

  const PromptSource& source_;
  const v1::JobSpec& spec_;
  const RewardServers& rewards_;
  const Reporter& reporter_;
  int64_t position_ = 0;  // Of the first of `reading_`.
  int64_t end_ = 0;
  int64_t bad_in_a_row_ = 0;
  std::set<int64_t> named_;  // Bad rows that a warning has named.
  std::deque<Item> peeked_;
  std::deque<std::future<absl::StatusOr<v1::Prompt>>> reading_;
  int64_t largest_bytes_ = 0;  // Of the prompts so far.
  std::atomic<bool> closing_ = false;
  ThreadPool readers_;
};

// What a job stops with when it does not skip bad rows.
absl::Status BadRowError(const absl::Status& reason);

}  // namespace cohort
