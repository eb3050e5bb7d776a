#pragma once

#include <span>

#include "cohort/v1/job_service.pb.h"

// What becomes of the job at the head of the queue, given those that run.
namespace cohort {

struct Contender {
  const v1::Job* job = nullptr;
  bool alone = false;  // It cannot run beside those that now run, or they beside it.
};

enum class NextMove { kStart, kWait, kPreempt };

// Those behind a job that waits wait too, so that a stream of small jobs cannot starve it.
NextMove JudgeNext(const Contender& next, std::span<const Contender> running, int most_jobs);

// Whether `job` reads anything in this output folder, and so must let its job end first.
bool ReadsFrom(const v1::JobSpec& job, const std::string& output_dir);

}  // namespace cohort
