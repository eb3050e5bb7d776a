#include "rollout/scheduler/scheduler.h"

#include <algorithm>
#include <ranges>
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

void Scheduler::Add(uint64_t id, int prefix_length, int max_tokens, int samples) {
  groups_.push_back(
      {id, prefix_length, false, {}, std::vector(samples, Sample{.limit = max_tokens})});
  active_ += samples;
}

std::vector<uint64_t> Scheduler::Unstarted() const {
  const auto is_new = [](const Sample& sample) {
    return sample.state == State::kWaiting && sample.generated == 0;
  };
  std::vector<uint64_t> ids;
  if (running_ == active_) return ids;
  for (const Group& group : groups_) {
    if (!group.has_turns && std::ranges::all_of(group.samples, is_new)) ids.push_back(group.id);
  }
  return ids;
}

void Scheduler::Withdraw(uint64_t id) {
  Group& group = Find(id);
  for (const Sample& sample : group.samples) {
    running_ -= sample.state == State::kRunning;
    active_ -= sample.state == State::kRunning || sample.state == State::kWaiting;
  }
  for (size_t index = 0; !End(group, group.samples[index]);) ++index;
}

void Scheduler::EvictAll() {
  while (std::ssize(free_) < options_.pages) EvictNewest(nullptr, nullptr);
}

int Scheduler::Room(int samples) const {
  if (active_ > running_ || (running_ > 0 && cache_use() > 0.5)) return 0;
  return std::max((options_.max_rows - running_) / samples, running_ == 0 ? 1 : 0);
}

void Scheduler::AddEpisodes(uint64_t id, int prefix_length, int samples) {
  groups_.push_back({id, prefix_length, true, {}, std::vector(samples, Sample{State::kPaused})});
}

Scheduler::Group& Scheduler::Find(uint64_t id) {
  return *std::ranges::find(groups_, id, &Group::id);
}

void Scheduler::Resume(uint64_t id, int index, int length, int unchanged, int limit) {
  Sample& sample = Find(id).samples[index];
  sample.state = State::kWaiting;
  sample.turn_start = sample.generated = length;
  // A state cannot go back to an earlier row.
  const int kept = std::min({sample.cached, unchanged, length});
  sample.cached = options_.states > 0 && kept < sample.cached ? 0 : kept;
  if (sample.cached == 0) Release(sample.pages, sample.state_slot);
  sample.limit = limit;
  for (; std::ssize(sample.pages) > PagesFor(sample.cached); sample.pages.pop_back())
    free_.push_back(sample.pages.back());
  ++active_;
}

bool Scheduler::Finish(uint64_t id, int index) {
  Group& group = Find(id);
  return End(group, group.samples[index]);
}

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

bool Scheduler::EvictIdle(const Sample* spared, const Group* newer) {
  for (auto group = groups_.rbegin(); group != groups_.rend() && &*group != newer; ++group) {
    for (Sample& sample : std::views::reverse(group->samples)) {
      if (sample.state == State::kRunning || sample.pages.empty() || &sample == spared) continue;
      Release(sample.pages, sample.state_slot);
      sample.cached = 0;
      ++preemptions_;
      return true;
    }
  }
  return false;
}

// Takes pages from an idle sample, or else from the newest group that has any: a sample's, or the
// prefix's once none runs.
void Scheduler::EvictNewest(const Group* spared_group, const Sample* spared) {
  if (EvictIdle(spared, nullptr)) return;
  for (auto group = groups_.rbegin(); group != groups_.rend(); ++group) {
    for (auto sample = group->samples.rbegin(); sample != group->samples.rend(); ++sample) {
      if (sample->state != State::kRunning) continue;
      sample->state = State::kWaiting;
      sample->cached = 0;
      Release(sample->pages, sample->state_slot);
      --running_;
      ++preemptions_;
      return;
    }
    if (!group->prefix_pages.empty() && &*group != spared_group)
      return Release(group->prefix_pages, group->prefix_state);
  }
  COHORT_CHECK(!"a group was added that does not fit");
}

void Scheduler::GrowRunning() {
  for (Group& group : groups_) {
    for (Sample& sample : group.samples) {
      while (sample.state == State::kRunning &&
             std::ssize(sample.pages) < PagesFor(sample.generated + 1)) {
        if (free_.empty()) {
          EvictNewest(nullptr, nullptr);
        } else {
          Take(1, sample.pages);
        }
      }
    }
  }
}

bool Scheduler::Admit(std::vector<Prefill>& prefills) {
  int budget = options_.prefill_tokens;
  for (Group& group : groups_) {
    for (int index = 0; index < std::ssize(group.samples); ++index) {
      Sample& sample = group.samples[index];
      if (sample.state != State::kWaiting) continue;
      if (running_ == options_.max_rows) return true;
      const int prefix_pages = group.prefix_pages.empty() ? PagesFor(group.prefix_length) : 0;
      const int own_pages = PagesFor(sample.generated + 1) - static_cast<int>(sample.pages.size());
      const bool needs_prefill = prefix_pages > 0 || sample.generated > sample.cached;
      if (needs_prefill && budget <= 0) return false;
      const int states = options_.states > 0 ? (prefix_pages > 0) + (sample.state_slot == 0) : 0;
      // A spare page for each running sample keeps it from being evicted at once.
      const auto lacks_room = [&] {
        return std::ssize(free_) < prefix_pages + own_pages + running_ ||
               std::ssize(free_states_) < states;
      };
      while (running_ == 0 && lacks_room()) EvictNewest(&group, &sample);
      while (lacks_room()) {
        if (!EvictIdle(nullptr, /*newer=*/&group)) return true;
      }

      if (needs_prefill && (prefills.empty() || prefills.back().group != &group)) {
        prefills.push_back({&group, /*cache_prefix=*/prefix_pages > 0});
        budget -= group.prefix_length;
      }
      if (sample.generated > sample.cached) {
        prefills.back().resumed.push_back(index);
        budget -= sample.generated;  // Attention also gathers the rows that are cached.
      }
      Take(prefix_pages, group.prefix_pages);
      Take(own_pages, sample.pages);
      if (prefix_pages > 0) TakeState(group.prefix_state);
      TakeState(sample.state_slot);
      sample.state = State::kRunning;
      ++running_;
    }
  }
  return true;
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
    const Sample& sample = row.group->samples[row.sample];
    const int tokens = std::min(sample.generated + steps, sample.limit);
    return std::max(PagesFor(tokens) - static_cast<int>(sample.pages.size()), 0);
  };
  for (steps = std::min(steps, options_.most_steps); steps > 1; --steps) {
    int64_t pages = 0;
    for (const Row& row : rows) pages += missing(row);
    if (pages <= std::ssize(free_)) break;
  }
  for (const Row& row : rows) Take(missing(row), row.group->samples[row.sample].pages);
  return steps;
}

Scheduler::Step Scheduler::Plan() {
  Step step;
  GrowRunning();
  const bool settled = Admit(step.prefills);
  for (Group& group : groups_) {
    for (int index = 0; index < std::ssize(group.samples); ++index) {
      if (group.samples[index].state == State::kRunning) step.rows.push_back({&group, index});
    }
  }
  full_ = settled && active_ > running_;
  if (settled) step.steps = LookAhead(step.rows);
  return step;
}

bool Scheduler::Advance(const Row& row, bool finished) {
  Group& group = *row.group;
  Sample& sample = group.samples[row.sample];
  ++sample.generated;
  if (!finished) return false;
  --running_;
  --active_;
  if (!group.has_turns) return End(group, sample);
  sample.state = State::kPaused;
  // A plan's steps past the limit write over the last row.
  sample.cached =
      options_.states > 0 ? sample.generated : std::min(sample.generated, sample.limit - 1);
  return false;
}

bool Scheduler::End(Group& group, Sample& sample) {
  sample.state = State::kFinished;
  Release(sample.pages, sample.state_slot);
  const auto is_finished = [](const Sample& other) { return other.state == State::kFinished; };
  if (!std::ranges::all_of(group.samples, is_finished)) return false;
  Release(group.prefix_pages, group.prefix_state);
  groups_.erase(std::ranges::find(groups_, group.id, &Group::id));
  return true;
}

}  // namespace cohort
