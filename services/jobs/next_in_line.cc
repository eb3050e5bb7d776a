#include "services/jobs/next_in_line.h"

#include <algorithm>

#include "job/methods.h"
#include "learner/output/ownership.h"
#include "runtime/base/path_policy.h"
#include "services/jobs/job_state.h"

namespace cohort {
namespace {

// The processes refuse the jobs that differ in ways which only loading shows.
bool MayShare(const v1::JobSpec& a, const v1::JobSpec& b) {
  return CanShare(a) && CanShare(b) && a.model() == b.model();
}

}  // namespace

NextMove JudgeNext(const Contender& next, std::span<const Contender> running, int most_jobs) {
  const bool shares = std::ranges::all_of(running, [&](const Contender& other) {
    return !next.alone && !other.alone && MayShare(next.job->spec(), other.job->spec());
  });
  if (shares) return std::ssize(running) < most_jobs ? NextMove::kStart : NextMove::kWait;
  const bool outranks = std::ranges::all_of(running, [&](const Contender& other) {
    return next.job->priority() > other.job->priority();
  });
  return outranks ? NextMove::kPreempt : NextMove::kWait;
}

std::vector<std::string> InputsOf(const v1::JobSpec& job) {
  std::vector<std::string> inputs = {job.model(), job.lora().init_from(), job.chat_template(),
                                     job.teacher().model(), job.teacher().adapter()};
  inputs.insert(inputs.end(), job.dataset().path().begin(), job.dataset().path().end());
  inputs.insert(inputs.end(), job.eval().path().begin(), job.eval().path().end());
  std::erase_if(inputs, [](const std::string& path) { return !path.starts_with('/'); });
  return inputs;
}

bool IsYetToWrite(const v1::Job& other, bool is_earlier, const std::filesystem::path& input) {
  const fs::path output = other.spec().output_dir();
  if (IsFinished(other.state()) || !IsWithin(input, output)) return false;
  if (other.state() == v1::Job::QUEUED) return is_earlier;
  // People pause a run to try something else from one of its checkpoints.
  return other.state() != v1::Job::PAUSED ||
         (is_earlier && !IsWithin(input, output / kCheckpointsFolder));
}

}  // namespace cohort
