#include "services/jobs/job_queue.h"

#include <google/protobuf/util/time_util.h>

#include "absl/time/clock.h"
#include "runtime/base/hash.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "services/jobs/audience.h"
#include "services/jobs/job_progress.h"
#include "services/jobs/job_state.h"

namespace cohort {
namespace {

using v1::Job;

constexpr int kEventsPerRead = 100;

std::string NewId() { return "job-" + RandomHex(6); }

absl::Status WrongState(const Job& job, absl::string_view verb) {
  const bool ended = job.state() == Job::SUCCEEDED || job.state() == Job::FAILED;
  return absl::FailedPreconditionError(absl::StrCat(
      job.id(), ended ? " has " : " is ", StateName(job.state()), ", so it cannot be ", verb));
}

}  // namespace

// For a job that has stopped short of its end. `crash` is OK if it stopped in good order.
void JobQueue::Settle(StoredJob& stored, const absl::Status& crash, bool had_company) const {
  Job& job = stored.job;
  if (job.state() == Job::PAUSING) return SetState(job, Job::PAUSED);
  if (job.state() == Job::CANCELLING) return SetState(job, Job::CANCELLED);
  // A neighbour may be the cause, so a job has its last try alone.
  if (!crash.ok() && ++stored.crashes >= limits_.crashes && !had_company) {
    return Fail(job, WithContext(crash, absl::StrCat("the service died ", stored.crashes,
                                                     " times before the job's next checkpoint")));
  }
  SetState(job, Job::QUEUED);
  stored.interrupted = true;
}

absl::Status JobQueue::Save(const StoredJob& stored) {
  RETURN_IF_ERROR(store_.Update(stored));
  const Job& job = stored.job;
  if (job.state() == Job::PAUSING || job.state() == Job::CANCELLING)
    running_.at(job.id()).must_stop = true;
  line_changed_ = true;
  if (job.state() == Job::FAILED) {
    LogWarning(job.id(), ": failed: ", ForOperator(job.error()));
  } else {
    LogInfo(job.id(), ": ", StateName(job.state()));
  }
  ++writes_;
  return absl::OkStatus();
}

absl::Status JobQueue::Recover() {
  const absl::MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(std::vector<StoredJob> jobs,
                   store_.List({.states = {Job::RUNNING, Job::PAUSING, Job::CANCELLING}}));
  for (StoredJob& stored : jobs) {
    Settle(stored, absl::AbortedError("the learner was killed. It may have run out of memory."),
           jobs.size() > 1);
    RETURN_IF_ERROR(Save(stored));
  }
  return absl::OkStatus();
}

absl::Status JobQueue::CheckRoom(const User& user, const v1::JobSpec& spec) {
  ASSIGN_OR_RETURN(const std::vector<StoredJob> others, store_.Overlapping(spec.output_dir()));
  for (const StoredJob& other : others) {
    // A finished job's own folder may be taken over, which is how max_steps is raised.
    const std::string& folder = other.job.spec().output_dir();
    if (folder == spec.output_dir() && IsFinished(other.job.state())) continue;
    return absl::AlreadyExistsError(
        absl::StrCat(user.MaySee(other.job.user()) ? other.job.id() : "another user's job",
                     " has the output folder ", folder, ". Choose an output_dir apart from it."));
  }
  if (const double most = user.max_queued_jobs.value_or(limits_.queued_jobs_per_user); most > 0) {
    ASSIGN_OR_RETURN(const int64_t queued, store_.CountQueued(user.name));
    if (queued >= static_cast<int64_t>(most)) {
      return absl::ResourceExhaustedError(absl::StrCat(user.name, " has ", Counted(queued, "job"),
                                                       " queued or paused, and may have no more"));
    }
  }
  ASSIGN_OR_RETURN(const int64_t unfinished, store_.CountUnfinished());
  if (unfinished < limits_.unfinished_jobs) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("the queue is full, with ", unfinished, " unfinished jobs"));
}

absl::StatusOr<Job> JobQueue::Submit(const User& user, const v1::SubmitJobRequest& request,
                                     const Admit& admit) {
  Job job;
  job.set_id(NewId());
  absl::StatusOr<v1::JobSpec> spec = admit(job.id());  // It reads folders, so it goes unlocked.

  const absl::MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(const std::optional<StoredJob> repeat, store_.FindRepeat(user.name, request));
  if (repeat) return repeat->job;
  ASSIGN_OR_RETURN(*job.mutable_spec(), std::move(spec));
  RETURN_IF_ERROR(CheckRoom(user, job.spec()));
  job.set_user(user.name);
  job.set_sweep(request.sweep());
  job.set_weight(request.weight() > 0 ? request.weight() : 1);
  job.set_state(Job::QUEUED);
  job.set_priority(request.priority());
  job.set_request_id(request.request_id());
  *job.mutable_create_time() = TimestampNow();
  RETURN_IF_ERROR(store_.Add(job, request));
  line_changed_ = true;
  LogInfo(job.id(), ": queued");
  return job;
}

absl::StatusOr<v1::JobSpec> JobQueue::Validate(const User& user, const Admit& admit) {
  ASSIGN_OR_RETURN(v1::JobSpec spec, admit(NewId()));
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(CheckRoom(user, spec));
  return spec;
}

absl::StatusOr<Job> JobQueue::Change(const std::string& id,
                                     const std::function<absl::Status(StoredJob&)>& change) {
  const absl::MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(StoredJob stored, store_.Get(id));
  const Job::State before = stored.job.state();
  RETURN_IF_ERROR(change(stored));
  if (stored.job.state() != before) RETURN_IF_ERROR(Save(stored));
  return std::move(stored.job);
}

absl::StatusOr<Job> JobQueue::Cancel(const std::string& id) {
  return Change(id, [](StoredJob& stored) {
    Job& job = stored.job;
    const Job::State state = job.state();
    if (state == Job::SUCCEEDED || state == Job::FAILED) return WrongState(job, "cancelled");
    if (state == Job::QUEUED || state == Job::PAUSED) SetState(job, Job::CANCELLED);
    if (state == Job::RUNNING || state == Job::PAUSING) SetState(job, Job::CANCELLING);
    return absl::OkStatus();
  });
}

absl::StatusOr<Job> JobQueue::Pause(const std::string& id) {
  return Change(id, [](StoredJob& stored) {
    Job& job = stored.job;
    const Job::State state = job.state();
    if (IsFinished(state) || state == Job::CANCELLING) return WrongState(job, "paused");
    if (state == Job::QUEUED) SetState(job, Job::PAUSED);
    if (state == Job::RUNNING) SetState(job, Job::PAUSING);
    return absl::OkStatus();
  });
}

absl::StatusOr<Job> JobQueue::Resume(const std::string& id) {
  return Change(id, [this](StoredJob& stored) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Job& job = stored.job;
    const Job::State state = job.state();
    if (state == Job::QUEUED || state == Job::RUNNING) return absl::OkStatus();
    if (state == Job::SUCCEEDED || state == Job::CANCELLING) return WrongState(job, "resumed");
    if (state == Job::PAUSING) {
      SetState(job, Job::RUNNING);  // It still stops, and then starts again at once.
      return absl::OkStatus();
    }
    if (IsFinished(state)) RETURN_IF_ERROR(CheckRoom(find_user_(job.user()), job.spec()));
    SetState(job, Job::QUEUED);
    job.clear_end_time();
    job.clear_error();
    job.clear_error_code();
    stored.interrupted = false;
    stored.crashes = 0;
    return absl::OkStatus();
  });
}

absl::StatusOr<Job> JobQueue::Delete(
    const std::string& id, const std::function<absl::Status(const std::string&)>& clear_output) {
  const absl::MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(const StoredJob stored, store_.Get(id));
  const Job& job = stored.job;
  if (!IsFinished(job.state())) return WrongState(job, "deleted. Cancel it first.");
  if (clear_output) {
    ASSIGN_OR_RETURN(const auto sharing, store_.Overlapping(job.spec().output_dir()));
    if (sharing.size() > 1) {
      return absl::FailedPreconditionError(
          "another job has the same output folder, so only the last of them can delete it");
    }
    RETURN_IF_ERROR(clear_output(job.spec().output_dir()));
  }
  RETURN_IF_ERROR(store_.Delete(stored));
  LogInfo(id, ": deleted");
  return job;
}

absl::Status JobQueue::BackUp(const std::filesystem::path& to) {
  const absl::MutexLock lock(&mutex_);
  return store_.BackUp(to, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    mutex_.Unlock();
    absl::SleepFor(absl::Milliseconds(1));
    mutex_.Lock();
  });
}

absl::StatusOr<v1::GetUsageResponse> JobQueue::Usage() {
  const absl::MutexLock lock(&mutex_);
  return store_.Usage();
}

absl::StatusOr<int64_t> JobQueue::LastFailure() {
  const absl::MutexLock lock(&mutex_);
  return store_.LastFailure();
}

absl::StatusOr<Job> JobQueue::Get(const std::string& id) {
  const absl::MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(StoredJob stored, store_.Get(id));
  return std::move(stored.job);
}

absl::StatusOr<std::vector<StoredJob>> JobQueue::List(const JobStore::Filter& filter) {
  const absl::MutexLock lock(&mutex_);
  return store_.List(filter);
}

absl::StatusOr<Job> JobQueue::ForDownload(const std::string& id) {
  const absl::MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(const StoredJob stored, store_.Get(id));
  const Job& job = stored.job;
  const bool succeeded = job.state() == Job::SUCCEEDED;
  if (!succeeded && job.step() == 0) {
    return absl::FailedPreconditionError(absl::StrCat(id, " has no adapter, since its state is ",
                                                      StateName(job.state()),
                                                      " and it has taken no step"));
  }
  ASSIGN_OR_RETURN(const auto others, store_.Overlapping(job.spec().output_dir()));
  for (const StoredJob& other : others) {
    const bool later = other.job.id() != id && IsFinished(job.state()) &&
                       (!IsFinished(other.job.state()) || other.job.end_time() > job.end_time());
    if (!later || (succeeded ? other.job.state() != Job::SUCCEEDED : other.job.step() == 0))
      continue;
    return absl::FailedPreconditionError(
        absl::StrCat(other.job.id(), " has since replaced the adapter in that output folder"));
  }
  return job;
}

absl::StatusOr<JobQueue::News> JobQueue::Await(const std::string& id, int64_t sequence,
                                               Job::State state, absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  const absl::MutexLock lock(&mutex_);
  while (true) {
    ASSIGN_OR_RETURN(StoredJob stored, store_.Get(id));
    ASSIGN_OR_RETURN(auto events, store_.Events(stored, sequence, kEventsPerRead));
    const bool fresh = !events.empty() || stored.job.state() != state;
    if (!fresh && closed_) return Fault("the service is stopping");
    const auto written = [this, before = writes_]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return closed_ || writes_ != before;
    };
    if (fresh || absl::Now() >= deadline ||
        !mutex_.AwaitWithTimeout(absl::Condition(&written), deadline - absl::Now())) {
      return News{std::move(stored.job), std::move(events)};
    }
  }
}

}  // namespace cohort
