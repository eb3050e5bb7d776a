#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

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

// The files and folders of this machine that a job reads.
std::vector<std::string> InputsOf(const v1::JobSpec& job);

// Whether a job that reads `input`, which has no links, must let `other` end first. `is_earlier`
// says that `other` was submitted before it.
bool IsYetToWrite(const v1::Job& other, bool is_earlier, const std::filesystem::path& input);

}  // namespace cohort
