#pragma once

#include <future>
#include <thread>

#include "data/overlap.h"
#include "data/prompt_source.h"
#include "learner/leader/reporter.h"
#include "rewards/reward_servers.h"

namespace cohort {

// Goes through the rows that a run will read, on a thread of its own, so that a bad one ends the
// job early and not hours in. It also counts the held-out rows that are training rows.
class RowValidator {
 public:
  struct Rows {
    const PromptSource& training;
    const PromptSource* held_out;  // Or null.
    // The positions in the job's order that the run is sure to read.
    int64_t begin;
    int64_t end;
  };

  // The arguments must outlive the validator.
  RowValidator(const Rows& rows, const v1::JobSpec& spec, const RewardServers& rewards,
               const Reporter& reporter);

  // Reports what was found, once the validator is done. Does not wait.
  absl::Status Poll();
  // The same, but waits if there are few rows.
  absl::Status AwaitIfFew();
  // For the run's end. Waits only where there are few rows.
  absl::Status Finish();

 private:
  absl::Status Run(const std::stop_token& stop);
  std::vector<bool> RowsToRead(const std::stop_token& stop) const;
  // Empty for a bad row that does not matter.
  absl::StatusOr<std::optional<v1::Prompt>> Examine(const PromptSource& source, int64_t row,
                                                    bool is_read) const;
  bool ComparesAll() const;
  void Wait() const;

  const Rows rows_;
  const bool skips_bad_rows_;
  const RewardServers& rewards_;
  const Reporter& reporter_;
  Overlap overlap_;
  std::future<absl::Status> result_;
  std::jthread thread_;
};

}  // namespace cohort
