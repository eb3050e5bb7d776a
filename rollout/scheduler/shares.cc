// Which samples start, and which give way to them. Between jobs this is dominant resource fairness
// (Ghodsi et al., 2011) with preemption: the job whose share would be least starts the next sample.

#include <algorithm>
#include <ranges>

#include "rollout/scheduler/scheduler.h"
#include "runtime/base/status.h"

namespace cohort {

Scheduler::Use Scheduler::Lacks(const Row& row) const {
  const Sample& sample = SampleOf(row);
  const int prefix = row.group->prefix_pages.empty() ? PagesFor(row.group->prefix_length) : 0;
  const int own = PagesFor(sample.generated + 1) - static_cast<int>(sample.pages.size());
  return {.rows = sample.state != State::kRunning,
          .pages = prefix + std::max(own, 0),
          .states = options_.states > 0 ? (prefix > 0) + (sample.state_slot == 0) : 0};
}

double Scheduler::ShareOf(const Job& job, const Use& use) const {
  const auto part = [](int count, int all) { return count / std::max<double>(all, 1); };
  return std::max({part(use.rows, options_.max_rows), part(use.pages, options_.pages),
                   part(use.states, options_.states)}) /
         job.weight;
}

double Scheduler::Load(const Job& job, const Use& more) const {
  return ShareOf(job,
                 {static_cast<int>(job.running.size()) + more.rows, job.busy_pages + more.pages});
}

std::vector<Scheduler::Job*> Scheduler::LargestFirst() {
  std::vector<Job*> jobs;
  for (auto& [id, job] : jobs_) jobs.push_back(&job);
  std::ranges::stable_sort(jobs, std::greater(), [this](const Job* job) {
    return std::max(Load(*job, {}), ShareOf(*job, job->held));
  });
  return jobs;
}

bool Scheduler::EvictIdle(Job& job, const Row& spared, const Group* newer) {
  for (const Row& row : std::views::reverse(job.idle)) {
    if (newer != nullptr && row.group->serial <= newer->serial) break;
    if (row.group == spared.group && row.sample == spared.sample) continue;
    Evict(row);
    return true;
  }
  return false;
}

bool Scheduler::EvictNewest(Job& job, const Row& spared, size_t kept) {
  if (EvictIdle(job, spared, nullptr)) return true;
  const Row* const last = job.running.size() > kept ? &*job.running.rbegin() : nullptr;
  for (Group* const group : std::views::reverse(job.with_prefix)) {
    if (last != nullptr && group->serial <= last->group->serial) break;
    if (group->running > 0 || group == spared.group) continue;
    ReleasePrefix(*group);
    return true;
  }
  if (last == nullptr) return false;
  Evict(*last);
  return true;
}

bool Scheduler::EvictAny(const Row& spared, size_t kept) {
  return std::ranges::any_of(LargestFirst(),
                             [&](Job* job) { return EvictNewest(*job, spared, kept); });
}

void Scheduler::EvictAll() {
  for (auto& [id, job] : jobs_) {
    while (EvictNewest(job, {}, /*kept=*/0)) continue;
  }
}

double Scheduler::PriceOfPause(double weight, bool evicts) const {
  // Enough for like jobs to end their samples together, and so go on in one batch.
  constexpr double kSteps = 16;
  double busy = 0;
  for (const auto& [id, job] : jobs_)
    busy += job.running.empty() && job.waiting.empty() ? 0 : job.weight;
  const double lost = evicts ? cache_use() * options_.pages * options_.page_tokens : 0;
  return std::max(lost, kSteps * running_) * busy / weight;
}

// The giver's load is taken before it gives, and the taker's after. So the giver's claim to have
// the same back is the larger one, and nothing goes back and forth.
Scheduler::Job* Scheduler::FindGiver(const Job& taker, double claim) {
  Job* giver = nullptr;
  for (auto& [id, job] : jobs_) {
    if (&job == &taker || job.running.size() < 2 || Load(job, {}) <= claim) continue;
    giver = &job;
    claim = Load(job, {});
  }
  return giver;
}

bool Scheduler::EvictFor(Job& job, const Row& row, double claim) {
  if (job.running.empty()) return EvictAny(row, /*kept=*/1);
  const Use lacks = Lacks(row);
  const double held = ShareOf(
      job, {.pages = job.held.pages + lacks.pages, .states = job.held.states + lacks.states});
  for (Job* const other : LargestFirst()) {
    if (ShareOf(*other, other->held) > held && EvictNewest(*other, row, /*kept=*/SIZE_MAX))
      return true;
  }
  if (EvictIdle(job, row, /*newer=*/row.group)) return true;
  Job* const giver = FindGiver(job, claim);
  if (giver == nullptr) return false;
  giver->passed = true;
  return EvictNewest(*giver, row, /*kept=*/1);
}

// Those without a row come first, and take turns if there is not room for them all.
Scheduler::Job* Scheduler::NextToStart() {
  const auto place = [this](const Job& job) {
    const bool runs = !job.running.empty();
    return std::pair(runs, runs ? Load(job, Lacks(*job.waiting.begin())) : job.served);
  };
  Job* next = nullptr;
  for (auto& [id, job] : jobs_) {
    if (job.passed || job.waiting.empty()) continue;
    if (next == nullptr || place(job) < place(*next)) next = &job;
  }
  return next;
}

bool Scheduler::Admit() {
  std::vector<const Job*> owed;  // Before those that have been served more.
  for (auto& [id, job] : jobs_) {
    if (std::exchange(job.deferred, false)) owed.push_back(&job);
    job.passed = false;
  }
  bool settled = true;
  int budget = options_.prefill_tokens;
  const Group* prefilled = nullptr;
  while (Job* const job = NextToStart()) {
    const Row row = *job->waiting.begin();
    const Group& group = *row.group;
    const Sample& sample = SampleOf(row);
    const Use lacks = Lacks(row);
    const double claim = job->running.empty() ? 0 : Load(*job, lacks);
    if (running_ == options_.max_rows && FindGiver(*job, claim) == nullptr) break;

    const bool resumes = sample.generated > sample.cached;
    const bool needs_prefill =
        resumes || (group.prefix_length > 0 && !group.prefix_cached && group.running == 0);
    const auto goes_first = [&](const Job* other) {
      return !other->passed && !other->waiting.empty() && other->served < job->served;
    };
    if (needs_prefill && (budget <= 0 || std::ranges::any_of(owed, goes_first))) {
      job->deferred = job->passed = true;
      settled = false;
      continue;
    }

    // A spare page for each running sample keeps it from being evicted at once.
    const auto lacks_room = [&] {
      return std::ssize(free_) < lacks.pages + running_ || std::ssize(free_states_) < lacks.states;
    };
    while (lacks_room() && EvictFor(*job, row, claim)) continue;
    // No other job may use up what this one waits for.
    if (lacks_room()) {
      COHORT_CHECK(running_ > 0);  // Or a group was added that does not fit.
      break;
    }
    if (running_ == options_.max_rows) {
      Job& giver = *FindGiver(*job, claim);
      giver.passed = true;
      Suspend(*giver.running.rbegin());
    }

    // A GPU's attention also gathers the rows that are cached.
    int tokens = resumes ? sample.generated : 0;
    if (needs_prefill && std::exchange(prefilled, &group) != &group) tokens += group.prefix_length;
    budget -= tokens;
    if (needs_prefill || job->running.empty()) {
      clock_ = std::max(clock_, job->served);
      job->served = clock_ + (1 + tokens) / job->weight;
    }
    Start(row);
  }
  return settled;
}

}  // namespace cohort
