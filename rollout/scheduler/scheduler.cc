#include "rollout/scheduler/scheduler.h"

#include <algorithm>
#include <utility>

#include "runtime/base/status.h"

namespace cohort {

Scheduler::Scheduler(const Options& options) : options_(options) {
  for (int page = options.pages; page >= 1; --page) free_.push_back(page);
  for (int slot = options.states; slot >= 1; --slot) free_states_.push_back(slot);
}

bool Scheduler::Fits(int prefix_length, int max_tokens) const {
  return PagesFor(prefix_length) + PagesFor(max_tokens) <= options_.pages;
}

void Scheduler::List(const Row& row, int sign) {
  Group& group = *row.group;
  Job& job = jobs_.at(group.job);
  const Sample& sample = SampleOf(row);
  const auto enter = [&](std::set<Row, Older>& list) {
    sign > 0 ? void(list.insert(row)) : void(list.erase(row));
  };
  const int pages = static_cast<int>(sample.pages.size());
  job.held.pages += sign * pages;
  job.held.states += sign * (sample.state_slot != 0);
  if (sample.state == State::kRunning) {
    enter(job.running);
    running_ += sign;
    const bool is_only = group.running == (sign > 0 ? 0 : 1);
    group.running += sign;
    job.busy_pages += sign * (pages + (is_only ? PagesFor(group.prefix_length) : 0));
    return;
  }
  if (pages > 0) enter(job.idle);
  if (sample.state != State::kWaiting) return;
  enter(job.waiting);
  waiting_ += sign;
}

template <typename Function>
void Scheduler::Change(Row row, const Function& change) {
  List(row, -1);
  change(SampleOf(row));
  List(row, 1);
}

Scheduler::Group& Scheduler::NewGroup(Group group) {
  group.serial = ++arrivals_;
  jobs_.try_emplace(group.job);
  const auto [place, is_new] = groups_.try_emplace(group.id);
  COHORT_CHECK(is_new);
  return place->second = std::move(group);
}

void Scheduler::Add(uint64_t id, int prefix_length, int max_tokens, int samples, uint64_t job) {
  Group& group = NewGroup({.id = id,
                           .prefix_length = prefix_length,
                           .samples = std::vector(samples, Sample{.limit = max_tokens}),
                           .job = job});
  jobs_.at(job).unstarted.insert(&group);
  for (int index = 0; index < samples; ++index) List({&group, index}, 1);
}

std::vector<uint64_t> Scheduler::Unstarted(uint64_t job, size_t most) const {
  std::vector<uint64_t> ids;
  if (!jobs_.contains(job)) return ids;
  for (const Group* group : jobs_.at(job).unstarted) {
    if (ids.size() == most) break;
    ids.push_back(group->id);
  }
  return ids;
}

void Scheduler::Withdraw(uint64_t id) {
  Group& group = groups_.at(id);
  for (int index = 0; !End({&group, index});) ++index;
}

int Scheduler::Room(int samples) const {
  if (waiting_ > 0 || (running_ > 0 && cache_use() > 0.5)) return 0;
  return std::max((options_.max_rows - running_) / samples, running_ == 0 ? 1 : 0);
}

void Scheduler::AddEpisodes(uint64_t id, int prefix_length, int samples, uint64_t job) {
  NewGroup({.id = id,
            .prefix_length = prefix_length,
            .has_turns = true,
            .samples = std::vector(samples, Sample{State::kPaused}),
            .job = job});
}

void Scheduler::Resume(uint64_t id, int index, int length, int unchanged, int limit) {
  Change({&groups_.at(id), index}, [&](Sample& sample) {
    progress_ += std::max(length - unchanged, 0);
    sample.state = State::kWaiting;
    sample.turn_start = sample.generated = length;
    // A state cannot go back to an earlier row.
    const int kept = std::min({sample.cached, unchanged, length});
    sample.cached = options_.states > 0 && kept < sample.cached ? 0 : kept;
    if (sample.cached == 0) Release(sample.pages, sample.state_slot);
    sample.limit = limit;
    for (; std::ssize(sample.pages) > PagesFor(sample.cached); sample.pages.pop_back())
      free_.push_back(sample.pages.back());
  });
}

bool Scheduler::Finish(uint64_t id, int index) { return End({&groups_.at(id), index}); }

void Scheduler::Take(int count, std::vector<int32_t>& pages) {
  pages.insert(pages.end(), free_.rbegin(), free_.rbegin() + count);
  free_.resize(free_.size() - count);
}

void Scheduler::TakeState(int& state) {
  if (options_.states == 0 || state != 0) return;
  state = free_states_.back();
  free_states_.pop_back();
}

void Scheduler::Release(std::vector<int32_t>& pages, int& state) {
  if (state != 0) free_states_.push_back(std::exchange(state, 0));
  free_.insert(free_.end(), pages.rbegin(), pages.rend());
  pages.clear();
}

void Scheduler::Start(Row row) {
  Group& group = *row.group;
  Job& job = jobs_.at(group.job);
  if (job.unstarted.erase(&group) > 0) progress_ += group.prefix_length;
  if (group.prefix_pages.empty() && group.prefix_length > 0) {
    Take(PagesFor(group.prefix_length), group.prefix_pages);
    TakeState(group.prefix_state);
    job.with_prefix.insert(&group);
    job.held.pages += PagesFor(group.prefix_length);
    job.held.states += group.prefix_state != 0;
  }
  const int pages = Lacks(row).pages;
  Change(row, [&](Sample& sample) {
    Take(pages, sample.pages);
    TakeState(sample.state_slot);
    sample.state = State::kRunning;
  });
}

void Scheduler::Suspend(Row row) {
  Change(row, [](Sample& sample) { sample.state = State::kWaiting; });
}

void Scheduler::Evict(Row row) {
  Change(row, [this](Sample& sample) {
    if (sample.state == State::kRunning) sample.state = State::kWaiting;
    sample.cached = 0;
    Release(sample.pages, sample.state_slot);
  });
  ++preemptions_;
}

void Scheduler::ReleasePrefix(Group& group) {
  Job& job = jobs_.at(group.job);
  job.with_prefix.erase(&group);
  job.held.pages -= static_cast<int>(group.prefix_pages.size());
  job.held.states -= group.prefix_state != 0;
  group.prefix_cached = false;
  Release(group.prefix_pages, group.prefix_state);
}

void Scheduler::GrowRunning() {
  for (auto& [id, job] : jobs_) {
    // Evictions change the list.
    for (const Row& row : std::vector(job.running.begin(), job.running.end())) {
      while (SampleOf(row).state == State::kRunning && Lacks(row).pages > 0) {
        if (free_.empty()) {
          COHORT_CHECK(EvictAny({}, /*kept=*/1) || EvictAny({}, /*kept=*/0));
        } else {
          Change(row, [this](Sample& sample) { Take(1, sample.pages); });
        }
      }
    }
  }
}

// Takes the pages for further steps, as far as that evicts nothing.
int Scheduler::LookAhead(const std::vector<Row>& rows) {
  int steps = 1;
  for (const auto& [group, index] : rows) {
    // Steps past the end of a turn would spoil the state that the next goes on from.
    if (group->has_turns && options_.states > 0) return 1;
    // A sample that ends goes on to the plan's last step, so short ones look only a little ahead.
    const Sample& sample = group->samples[index];
    steps = std::max(steps, std::min(1 + (sample.generated - sample.turn_start) / 4,
                                     sample.limit - sample.generated));
  }
  const auto missing = [&](const Row& row) {
    const Sample& sample = SampleOf(row);
    const int tokens = std::min(sample.generated + steps, sample.limit);
    return std::max(PagesFor(tokens) - static_cast<int>(sample.pages.size()), 0);
  };
  for (steps = std::min(steps, options_.most_steps); steps > 1; --steps) {
    int64_t pages = 0;
    for (const Row& row : rows) pages += missing(row);
    if (pages <= std::ssize(free_)) break;
  }
  for (const Row& row : rows) {
    if (const int pages = missing(row); pages > 0)
      Change(row, [&](Sample& sample) { Take(pages, sample.pages); });
  }
  return steps;
}

Scheduler::Step Scheduler::Plan() {
  Step step;
  GrowRunning();
  const bool settled = Admit();
  for (const auto& [id, job] : jobs_)
    step.rows.insert(step.rows.end(), job.running.begin(), job.running.end());
  for (const auto& [group, index] : step.rows) {
    const bool cache_prefix =
        !std::exchange(group->prefix_cached, true) && group->prefix_length > 0;
    const bool resumes = group->samples[index].generated > group->samples[index].cached;
    if (!cache_prefix && !resumes) continue;
    if (step.prefills.empty() || step.prefills.back().group != group)
      step.prefills.push_back({group, cache_prefix});
    if (resumes) step.prefills.back().resumed.push_back(index);
  }
  full_ = settled && waiting_ > 0;
  if (settled) step.steps = LookAhead(step.rows);
  return step;
}

bool Scheduler::Advance(const Row& row, bool finished) {
  ++progress_;
  SampleOf(row).cached = ++SampleOf(row).generated;
  if (!finished) return false;
  if (!row.group->has_turns) return End(row);
  Change(row, [this](Sample& sample) {
    sample.state = State::kPaused;
    // A plan's steps past the limit write over the last row.
    if (options_.states == 0) sample.cached = std::min(sample.generated, sample.limit - 1);
  });
  return false;
}

bool Scheduler::End(Row row) {
  Group& group = *row.group;
  Change(row, [&](Sample& sample) {
    group.finished += std::exchange(sample.state, State::kFinished) != State::kFinished;
    Release(sample.pages, sample.state_slot);
  });
  if (group.finished < std::ssize(group.samples)) return false;
  ReleasePrefix(group);
  jobs_.at(group.job).unstarted.erase(&group);
  groups_.erase(uint64_t{group.id});
  return true;
}

}  // namespace cohort
