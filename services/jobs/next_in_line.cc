#include "services/jobs/next_in_line.h"

#include <algorithm>

#include "job/methods.h"
#include "runtime/base/path_policy.h"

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

bool ReadsFrom(const v1::JobSpec& job, const std::string& output_dir) {
  std::vector<std::string> inputs = {job.model(), job.lora().init_from(), job.chat_template(),
                                     job.teacher().model(), job.teacher().adapter()};
  inputs.insert(inputs.end(), job.dataset().path().begin(), job.dataset().path().end());
  inputs.insert(inputs.end(), job.eval().path().begin(), job.eval().path().end());
  const PathPolicy output({output_dir});
  return std::ranges::any_of(inputs, [&](const std::string& path) {
    return path.starts_with('/') && output.Check(path).ok();
  });
}

}  // namespace cohort
