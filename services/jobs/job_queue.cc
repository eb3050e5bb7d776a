#include "services/jobs/job_queue.h"

#include <google/protobuf/util/time_util.h>

#include <cmath>
#include <thread>

#include "absl/time/clock.h"
#include "runtime/base/hash.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "services/jobs/job_state.h"
#include "services/monitor/measure.h"

namespace cohort {
namespace {

using v1::Job;

constexpr auto kPollInterval = std::chrono::milliseconds(100);
constexpr auto kStorePatience = std::chrono::seconds(60);
constexpr size_t kMaxBacklog = 1000;
constexpr size_t kMaxErrorBytes = 16 << 10;
constexpr int kEventsPerRead = 100;

std::string NewId() { return "job-" + RandomHex(6); }

// TimeUtil::GetCurrentTime counts only whole seconds.
google::protobuf::Timestamp Now() {
  return google::protobuf::util::TimeUtil::NanosecondsToTimestamp(absl::GetCurrentTimeNanos());
}

absl::Status WrongState(const Job& job, absl::string_view verb) {
  const bool ended = job.state() == Job::SUCCEEDED || job.state() == Job::FAILED;
  return absl::FailedPreconditionError(absl::StrCat(
      job.id(), ended ? " has " : " is ", StateName(job.state()), ", so it cannot be ", verb));
}

void SetState(Job& job, Job::State state) {
  job.set_state(state);
  if (IsFinished(state)) *job.mutable_end_time() = Now();
}

void Fail(Job& job, const absl::Status& error) {
  SetState(job, Job::FAILED);
  job.set_error(ToValidUtf8(error.message().substr(0, kMaxErrorBytes)));
  job.set_error_code(error.raw_code());
}

void Apply(const v1::JobEvent& event, StoredJob& stored) {
  Job& job = stored.job;
  if (event.has_checkpoint()) stored.crashes = 0;
  if (event.has_resumed_from() && event.resumed_from() != job.step()) {
    job.set_step(event.resumed_from());
    job.clear_reward();
    job.clear_loss();
  }
  if (!event.has_step()) return;
  job.set_step(event.step().step());
  job.set_total_steps(event.step().total_steps());
  job.clear_reward();
  job.clear_loss();
  if (const auto reward = FindMeasure(event.step(), "reward")) job.set_reward(*reward);
  if (const auto loss = FindMeasure(event.step(), "loss")) job.set_loss(*loss);
}

// Outlasts a short fault of the store, such as a full disk.
absl::Status Persist(const std::function<absl::Status()>& write,
                     const std::function<bool()>& stopping) {
  const auto deadline = std::chrono::steady_clock::now() + kStorePatience;
  absl::Status status = write();
  if (!status.ok()) LogWarning(status.message(), "; trying again");
  while (!status.ok() && !stopping() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(kPollInterval);
    status = write();
  }
  return status;
}

}  // namespace

// For a job that has stopped short of its end. `crash` is OK if it stopped in good order.
void JobQueue::Settle(StoredJob& stored, const absl::Status& crash) const {
  Job& job = stored.job;
  if (job.state() == Job::PAUSING) return SetState(job, Job::PAUSED);
  if (job.state() == Job::CANCELLING) return SetState(job, Job::CANCELLED);
  if (!crash.ok() && ++stored.crashes >= limits_.crashes) {
    return Fail(job, WithContext(crash, absl::StrCat("the service died ", stored.crashes,
                                                     " times before the job's next checkpoint")));
  }
  SetState(job, Job::QUEUED);
  stored.interrupted = true;
}

absl::Status JobQueue::Save(const StoredJob& stored) {
  RETURN_IF_ERROR(store_.Update(stored));
  const Job& job = stored.job;
  if (job.state() == Job::PAUSING || job.state() == Job::CANCELLING) running_job_must_stop_ = true;
  LogInfo(job.id(), ": ", StateName(job.state()),
          job.state() == Job::FAILED ? ": " + job.error() : "");
  changed_.notify_all();
  return absl::OkStatus();
}

absl::Status JobQueue::Recover() {
  const Lock lock(mutex_);
  ASSIGN_OR_RETURN(std::vector<StoredJob> jobs,
                   store_.List({.states = {Job::RUNNING, Job::PAUSING, Job::CANCELLING}}));
  for (StoredJob& stored : jobs) {
    Settle(stored, absl::AbortedError("the learner was killed. It may have run out of memory."));
    RETURN_IF_ERROR(Save(stored));
  }
  return absl::OkStatus();
}

absl::Status JobQueue::CheckRoom(const v1::JobSpec& spec) {
  ASSIGN_OR_RETURN(const std::vector<StoredJob> others, store_.Overlapping(spec.output_dir()));
  for (const StoredJob& other : others) {
    // A finished job's own folder may be taken over, which is how max_steps is raised.
    const std::string& folder = other.job.spec().output_dir();
    if (folder == spec.output_dir() && IsFinished(other.job.state())) continue;
    return absl::AlreadyExistsError(absl::StrCat(other.job.id(), " has the output folder ", folder,
                                                 ". Choose an output_dir apart from it."));
  }
  ASSIGN_OR_RETURN(const int64_t unfinished, store_.CountUnfinished());
  if (unfinished < limits_.unfinished_jobs) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("the queue is full, with ", unfinished, " unfinished jobs"));
}

absl::StatusOr<Job> JobQueue::Submit(const v1::SubmitJobRequest& request, const Admit& admit) {
  Job job;
  job.set_id(NewId());
  absl::StatusOr<v1::JobSpec> spec = admit(job.id());  // It reads folders, so it goes unlocked.

  const Lock lock(mutex_);
  ASSIGN_OR_RETURN(const std::optional<StoredJob> repeat, store_.FindRepeat(request));
  if (repeat) return repeat->job;
  ASSIGN_OR_RETURN(*job.mutable_spec(), std::move(spec));
  RETURN_IF_ERROR(CheckRoom(job.spec()));
  job.set_state(Job::QUEUED);
  job.set_priority(request.priority());
  job.set_request_id(request.request_id());
  *job.mutable_create_time() = Now();
  RETURN_IF_ERROR(store_.Add(job, request));
  LogInfo(job.id(), ": queued");
  changed_.notify_all();
  return job;
}

absl::StatusOr<v1::JobSpec> JobQueue::Validate(const Admit& admit) {
  ASSIGN_OR_RETURN(v1::JobSpec spec, admit(NewId()));
  const Lock lock(mutex_);
  RETURN_IF_ERROR(CheckRoom(spec));
  return spec;
}

absl::StatusOr<Job> JobQueue::Change(const std::string& id,
                                     const std::function<absl::Status(StoredJob&)>& change) {
  const Lock lock(mutex_);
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
  return Change(id, [this](StoredJob& stored) {
    Job& job = stored.job;
    const Job::State state = job.state();
    if (state == Job::QUEUED || state == Job::RUNNING) return absl::OkStatus();
    if (state == Job::SUCCEEDED || state == Job::CANCELLING) return WrongState(job, "resumed");
    if (state == Job::PAUSING) {
      SetState(job, Job::RUNNING);  // It still stops, and then starts again at once.
      return absl::OkStatus();
    }
    if (IsFinished(state)) RETURN_IF_ERROR(CheckRoom(job.spec()));
    SetState(job, Job::QUEUED);
    job.clear_end_time();
    job.clear_error();
    job.clear_error_code();
    stored.interrupted = false;
    stored.crashes = 0;
    return absl::OkStatus();
  });
}

absl::StatusOr<Job> JobQueue::Get(const std::string& id) {
  const Lock lock(mutex_);
  ASSIGN_OR_RETURN(StoredJob stored, store_.Get(id));
  return std::move(stored.job);
}

absl::StatusOr<std::vector<StoredJob>> JobQueue::List(const JobStore::Filter& filter) {
  const Lock lock(mutex_);
  return store_.List(filter);
}

absl::StatusOr<Job> JobQueue::ForDownload(const std::string& id) {
  const Lock lock(mutex_);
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
                                               Job::State state,
                                               std::chrono::milliseconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  Lock lock(mutex_);
  while (true) {
    ASSIGN_OR_RETURN(StoredJob stored, store_.Get(id));
    ASSIGN_OR_RETURN(auto events, store_.Events(stored, sequence, kEventsPerRead));
    const bool fresh = !events.empty() || stored.job.state() != state;
    if (!fresh && closed_) return Fault("the service is stopping");
    if (fresh || changed_.wait_until(lock, deadline) == std::cv_status::timeout) {
      return News{std::move(stored.job), std::move(events)};
    }
  }
}

absl::StatusOr<std::optional<Job>> JobQueue::StartNext() {
  Lock lock(mutex_);
  ASSIGN_OR_RETURN(std::optional<StoredJob> next, store_.NextInLine());
  if (!next) {
    changed_.wait_for(lock, kPollInterval);
    return std::nullopt;
  }
  Job& job = next->job;
  SetState(job, Job::RUNNING);
  job.set_attempts(job.attempts() + 1);
  if (!job.has_start_time()) *job.mutable_start_time() = Now();
  next->interrupted = false;
  running_job_must_stop_ = false;
  RETURN_IF_ERROR(Save(*next));
  return std::move(job);
}

absl::Status JobQueue::StoreBacklog(const std::string& id) {
  for (; !backlog_.empty(); backlog_.pop_front()) {
    ASSIGN_OR_RETURN(StoredJob stored, store_.Get(id));
    Apply(backlog_.front(), stored);
    RETURN_IF_ERROR(store_.AddEvent(stored, backlog_.front()));
    changed_.notify_all();
  }
  return absl::OkStatus();
}

void JobQueue::Report(const std::string& id, const v1::JobEvent& event) {
  const Lock lock(mutex_);
  if (!backlog_.empty() && event.has_example()) return;
  backlog_.push_back(event);
  // A message with text that is not UTF-8 could not be read back.
  if (event.has_warning()) backlog_.back().set_warning(ToValidUtf8(event.warning()));
  if (event.has_phase()) backlog_.back().set_phase(ToValidUtf8(event.phase()));
  if (backlog_.size() > kMaxBacklog) {
    backlog_.pop_front();
    backlog_.front().set_warning("the job store could not be written, so some events are missing");
  }
  const bool was_writable = backlog_.size() == 1;
  const absl::Status status = StoreBacklog(id);
  if (!status.ok() && was_writable) LogWarning(status.message(), "; events are held back");
}

absl::Status JobQueue::Finish(const std::string& id, const absl::Status& result,
                              bool service_stops) {
  const Lock lock(mutex_);
  RETURN_IF_ERROR(StoreBacklog(id));
  ASSIGN_OR_RETURN(StoredJob stored, store_.Get(id));
  if (result.ok()) {
    SetState(stored.job, Job::SUCCEEDED);
  } else if (absl::IsCancelled(result) && (service_stops || running_job_must_stop_)) {
    Settle(stored, absl::OkStatus());
  } else if (absl::IsAborted(result)) {
    Settle(stored, service_stops ? absl::OkStatus() : result);
  } else {
    Fail(stored.job, result);
  }
  return Save(stored);
}

absl::Status JobQueue::RunJobs(const JobRunner& runner, const std::function<bool()>& stopping) {
  while (!stopping()) {
    absl::StatusOr<std::optional<Job>> next;
    RETURN_IF_ERROR(Persist([&] { return (next = StartNext()).status(); }, stopping));
    if (!next->has_value()) continue;
    const Job& job = **next;
    JobControl control = {.stop_requested = [&] { return running_job_must_stop_ || stopping(); },
                          .report = [&](const v1::JobEvent& event) { Report(job.id(), event); }};
    absl::Status result = Catching([&] { return runner(job.id(), job.spec(), control); });
    RETURN_IF_ERROR(Persist([&] { return Finish(job.id(), result, stopping()); }, stopping));
    if (absl::IsAborted(result)) return result;
  }
  return absl::OkStatus();
}

absl::Status JobQueue::Run(const JobRunner& runner, const std::function<bool()>& stop_requested) {
  absl::Status status = RunJobs(runner, [&] {
    if (stop_requested && stop_requested()) stopping_ = true;
    return stopping_.load();
  });
  const Lock lock(mutex_);
  closed_ = true;
  changed_.notify_all();
  return status;
}

void JobQueue::Stop() {
  stopping_ = true;
  changed_.notify_all();
}

}  // namespace cohort
