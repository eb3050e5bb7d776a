// The part of JobQueue that starts jobs, follows them, and ends them.

#include <cmath>

#include "absl/time/clock.h"
#include "job/usage.h"
#include "runtime/base/files.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "services/jobs/job_progress.h"
#include "services/jobs/job_queue.h"
#include "services/jobs/next_in_line.h"

namespace cohort {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kLookInterval = absl::Milliseconds(25);
// For what changes without notice: the users' limits, and the age of events.
constexpr auto kChoresInterval = std::chrono::seconds(1);
constexpr auto kDiskInterval = std::chrono::seconds(10);
constexpr auto kStorePatience = std::chrono::seconds(60);
constexpr size_t kMaxBacklog = 1000;

double SecondsSince(Clock::time_point time) {
  return std::chrono::duration<double>(Clock::now() - time).count();
}

// Outlasts a short fault of the store, such as a full disk.
absl::Status Persist(const std::function<absl::Status()>& write,
                     const std::function<bool()>& stopping) {
  const auto deadline = Clock::now() + kStorePatience;
  absl::Status status = write();
  if (!status.ok()) LogWarning(status.message(), "; trying again");
  while (!status.ok() && !stopping() && Clock::now() < deadline) {
    absl::SleepFor(4 * kLookInterval);
    status = write();
  }
  return status;
}

int64_t FolderBytes(const fs::path& folder) {
  int64_t bytes = 0;
  std::error_code error, gone;
  for (fs::recursive_directory_iterator entry(folder, error); !error && entry != fs::end(entry);
       entry.increment(error)) {
    const uintmax_t size = entry->file_size(gone);
    if (!gone) bytes += static_cast<int64_t>(size);
  }
  return bytes;
}

v1::JobEvent Phase(absl::string_view text) {
  v1::JobEvent event;
  event.set_phase(ToValidUtf8(text));
  return event;
}

}  // namespace

absl::StatusOr<StoredJob> JobQueue::Charged(Running& running) {
  ASSIGN_OR_RETURN(StoredJob stored, store_.Get(running.job.id()));
  running.unsaved.set_run_seconds(running.unsaved.run_seconds() +
                                  SecondsSince(std::exchange(running.charged_until, Clock::now())));
  stored.newly_used = running.unsaved;
  AddUsage(running.unsaved, *stored.job.mutable_usage());
  return stored;
}

absl::Status JobQueue::StoreBacklog(Running& running) {
  for (; !running.backlog.empty(); running.backlog.pop_front()) {
    ASSIGN_OR_RETURN(StoredJob stored, Charged(running));
    Apply(running.backlog.front(), stored);
    RETURN_IF_ERROR(store_.AddEvent(stored, running.backlog.front()));
    running.unsaved.Clear();
    ++writes_;
  }
  return absl::OkStatus();
}

void JobQueue::Report(Running& running, const v1::JobEvent& event) {
  // These also come while a job loads, before it applies a lower save_total_limit.
  if (!event.has_phase() && !event.has_warning() && !event.has_printed())
    LimitDisk(running, event.has_checkpoint());
  const absl::MutexLock lock(&mutex_);
  std::deque<v1::JobEvent>& backlog = running.backlog;
  if (!backlog.empty() && event.has_example()) return;
  backlog.push_back(event);
  // A message with text that is not UTF-8 could not be read back.
  if (event.has_warning()) backlog.back().set_warning(ToValidUtf8(event.warning()));
  if (event.has_phase()) backlog.back().set_phase(ToValidUtf8(event.phase()));
  if (backlog.size() > kMaxBacklog) {
    backlog.pop_front();
    backlog.front().set_warning("the job store could not be written, so some events are missing");
  }
  const bool was_writable = backlog.size() == 1;
  const absl::Status status = StoreBacklog(running);
  if (!status.ok() && was_writable) LogWarning(status.message(), "; events are held back");
}

void JobQueue::LimitDisk(Running& running, bool has_saved) {
  const double most = find_user_(running.job.user()).max_job_gib.value_or(limits_.job_gib);
  if (most == 0 || (!has_saved && Clock::now() - running.measured_disk < kDiskInterval)) return;
  running.measured_disk = Clock::now();
  const int64_t bytes = FolderBytes(running.job.spec().output_dir());
  if (static_cast<double>(bytes) <= std::ldexp(most, 30)) return;
  const absl::MutexLock lock(&mutex_);
  running.over_limit.Update(absl::ResourceExhaustedError(
      absl::StrCat("the job's output takes ", HumanBytes(bytes), ", and may take ", most,
                   " GiB. Lower save_total_limit, or ask the operator for more.")));
  running.must_stop = true;
}

void JobQueue::LimitTime() {
  for (auto& [id, running] : running_) {
    const double most = find_user_(running.job.user()).max_job_hours.value_or(limits_.job_hours);
    if (most == 0 || running.job.usage().run_seconds() + SecondsSince(running.began) < most * 3600)
      continue;
    running.over_limit.Update(absl::ResourceExhaustedError(
        absl::StrCat("the job has run for its ", most,
                     " hours. It can be resumed if the operator allows more.")));
    running.must_stop = true;
  }
}

// A user's weight is divided among their jobs, so that a sweep crowds no one out.
double JobQueue::WeightOf(const v1::Job& job) {
  const absl::MutexLock lock(&mutex_);
  double all = 0;
  for (const auto& [id, other] : running_) {
    if (other.job.user() == job.user()) all += other.job.weight();
  }
  return find_user_(job.user()).weight * job.weight() / all;
}

void JobQueue::RunOne(Running& running, const JobRunner& runner) {
  JobControl control = {.stop_requested = [&] { return running.must_stop || stopping_; },
                        .report = [&](const v1::JobEvent& event) { Report(running, event); },
                        .charge =
                            [&](const v1::Usage& usage) {
                              const absl::MutexLock lock(&mutex_);
                              AddUsage(usage, running.unsaved);
                            },
                        .weight = [&] { return WeightOf(running.job); },
                        .loaded =
                            [&] {
                              const absl::MutexLock lock(&mutex_);
                              line_changed_ |= crowded_out_.erase(running.job.id()) > 0;
                            }};
  absl::Status result = Catching([&] { return runner(running.job, control); });
  if (IsNoRoom(result)) Report(running, Phase(absl::StrCat("waiting: ", result.message())));
  const absl::MutexLock lock(&mutex_);
  running.result = std::move(result);
}

absl::Status JobQueue::Finish(Running& running, bool service_stops) {
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(StoreBacklog(running));
  ASSIGN_OR_RETURN(StoredJob stored, Charged(running));
  const absl::Status& result = *running.result;
  const bool stopped = absl::IsCancelled(result) && (stopping_ || running.must_stop);
  const bool goes_on = stored.job.state() == v1::Job::RUNNING;
  if (result.ok()) {
    SetState(stored.job, v1::Job::SUCCEEDED);
  } else if (stopped && goes_on && !running.over_limit.ok()) {
    Fail(stored.job, running.over_limit);
  } else if (stopped || IsNoRoom(result)) {
    Settle(stored, absl::OkStatus(), running.had_company);
    stored.interrupted &= stopping_;  // Otherwise it would go before the job that it made way for.
  } else if (absl::IsAborted(result)) {
    Settle(stored, service_stops ? absl::OkStatus() : result, running.had_company);
  } else {
    Fail(stored.job, result);
  }
  if (IsNoRoom(result)) stored.job.set_attempts(stored.job.attempts() - 1);
  RETURN_IF_ERROR(Save(stored));
  if (IsNoRoom(result)) {
    crowded_out_[stored.job.id()] = running.jobs_ended_before;
  } else {
    crowded_out_.erase(stored.job.id());
    ++jobs_ended_;
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> JobQueue::AwaitsInput(const StoredJob& next, WritersOfInputs& known) {
  for (const std::string& input : InputsOf(next.job.spec())) {
    const auto [entry, is_new] = known.try_emplace(input);
    auto& [path, writers] = entry->second;
    if (is_new) {
      path = FollowLinks(input);
      ASSIGN_OR_RETURN(writers, store_.Overlapping(path));
    }
    for (const StoredJob& other : writers) {
      if (IsYetToWrite(other.job, /*is_earlier=*/other.number < next.number, path)) return true;
    }
  }
  return false;
}

// A job is passed over while its user has their fill, or while it needs an earlier job's output.
absl::StatusOr<std::optional<StoredJob>> JobQueue::FirstThatMayRun() {
  std::map<std::string, int> counts;
  std::vector<std::string> full;
  for (const auto& [id, running] : running_) {
    const std::string& user = running.job.user();
    const double most = find_user_(user).max_running_jobs.value_or(limits_.running_jobs_per_user);
    if (most > 0 && ++counts[user] >= most) full.push_back(user);
  }
  std::optional<StoredJob> first;
  absl::StatusOr<bool> awaits = false;
  WritersOfInputs known;
  RETURN_IF_ERROR(store_.VisitLine(full, [&](StoredJob next) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    awaits = AwaitsInput(next, known);
    if (awaits.ok() && !*awaits) first = std::move(next);
    return awaits.ok() && !first;
  }));
  RETURN_IF_ERROR(awaits.status());
  return first;
}

absl::Status JobQueue::Start(StoredJob next, bool alone, const JobRunner& runner) {
  v1::Job& job = next.job;
  SetState(job, v1::Job::RUNNING);
  job.set_attempts(job.attempts() + 1);
  if (!job.has_start_time()) *job.mutable_start_time() = TimestampNow();
  next.interrupted = false;
  RETURN_IF_ERROR(Save(next));
  Running& running = running_[job.id()];
  running.job = std::move(job);
  running.alone = alone;
  running.jobs_ended_before = jobs_ended_;
  running.began = running.charged_until = Clock::now();
  for (auto& [id, other] : running_) other.had_company |= running_.size() > 1;
  running.thread = std::jthread([this, &running, &runner] { RunOne(running, runner); });
  return absl::OkStatus();
}

absl::Status JobQueue::StartOrPreempt(const JobRunner& runner) {
  const absl::MutexLock lock(&mutex_);
  if (!line_changed_) return absl::OkStatus();
  // No job may take the room that is being made, or that a job is trying for again.
  const auto holds_line = [&](const auto& entry) ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return entry.second.makes_way || crowded_out_.contains(entry.first);
  };
  ASSIGN_OR_RETURN(std::optional<StoredJob> next, FirstThatMayRun());
  if (next) {
    std::vector<Contender> others;
    for (const auto& [id, running] : running_) others.push_back({&running.job, running.alone});
    const bool last_try = next->crashes > 0 && next->crashes + 1 >= limits_.crashes;
    const auto crowded = crowded_out_.find(next->job.id());
    const bool alone =
        last_try || (crowded != crowded_out_.end() && crowded->second == jobs_ended_);
    const NextMove move = JudgeNext({&next->job, alone}, others, limits_.concurrent_jobs);
    if (move == NextMove::kStart && std::ranges::none_of(running_, holds_line))
      return Start(*std::move(next), last_try, runner);
    for (auto& [id, running] : running_) {
      if (move != NextMove::kPreempt || running.must_stop.exchange(true)) continue;
      running.makes_way = true;
      running.backlog.push_back(Phase("making way for a job of higher priority"));
    }
  }
  line_changed_ = false;
  return absl::OkStatus();
}

absl::Status JobQueue::Run(const JobRunner& runner, const std::function<bool()>& stop_requested) {
  absl::Status status;
  bool asked = false;
  const auto is_asked_to_stop = [&] {
    asked |= (stop_requested && stop_requested()) || (stopping_ && status.ok());
    return asked;
  };
  const auto has_ended = [](const auto& entry) { return entry.second.result.has_value(); };
  const auto has_work = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return (stopping_ ? running_.empty() : line_changed_) ||
           std::ranges::any_of(running_, has_ended);
  };
  Clock::time_point chores;
  const absl::MutexLock lock(&mutex_);
  while (!stopping_ || !running_.empty()) {
    if (Clock::now() - chores > kChoresInterval) {
      chores = Clock::now();
      line_changed_ = true;
      const auto kept = static_cast<int64_t>(limits_.event_days * 24 * 3600);
      // It is tried again in a moment.
      if (limits_.event_days > 0) store_.ExpireEvents(std::time(nullptr) - kept).IgnoreError();
    }
    LimitTime();
    const auto ended = std::ranges::find_if(running_, has_ended);
    const bool one_ended = ended != running_.end();
    mutex_.Unlock();
    if (is_asked_to_stop()) stopping_ = true;
    if (one_ended) {
      Running& running = ended->second;
      running.thread.join();
      status.Update(Persist([&] { return Finish(running, asked); }, is_asked_to_stop));
      if (absl::IsAborted(*running.result)) status.Update(*running.result);
    } else if (!stopping_) {
      status.Update(Persist([&] { return StartOrPreempt(runner); }, is_asked_to_stop));
    }
    if (!status.ok()) stopping_ = true;
    mutex_.Lock();
    if (one_ended) running_.erase(ended);
    mutex_.AwaitWithTimeout(absl::Condition(&has_work), kLookInterval);
  }
  closed_ = true;
  return status;
}

}  // namespace cohort
