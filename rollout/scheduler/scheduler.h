#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <vector>

namespace cohort {

// Decides which samples decode next, and which cache pages they own. A job's groups are served in
// their order of arrival. A group's prefix is cached once for all its samples. When the cache is
// full the newest samples give their pages up, and are prefilled again later with the tokens that
// they have. A sample of an episode pauses between its turns, and is the first to give its pages
// up.
//
// Jobs share the rows, the pages and the prefills by their weights, and one may use what the others
// leave. A job under its share takes at once from those over theirs, except their last sample. With
// one job, its weight changes nothing. No call costs more for the samples that wait.
//
// In a recurrent model, whatever has pages also has a slot for the state after its last row.
class Scheduler {
 public:
  struct Options {
    int pages = 0;  // Numbered from 1. Page 0 is left for padding.
    int page_tokens = 0;
    int max_rows = 0;
    int prefill_tokens = 0;  // A step starts no further prefill beyond this, so decoding goes on.
    int most_steps = 1;      // How many decode steps one plan may cover.
    int states = 0;          // Numbered from 1. None unless the model is recurrent.
  };

  enum class State { kWaiting, kRunning, kPaused, kFinished };

  struct Sample {
    State state = State::kWaiting;
    int generated = 0;  // Also the index, among its own rows, of the row that decodes next.
    std::vector<int32_t> pages;
    int limit = 0;       // The most that `generated` may become.
    int turn_start = 0;  // What `generated` was when it last resumed.
    int cached = 0;      // The rows that its pages hold, before the plan's prefills.
    int state_slot = 0;
  };

  struct Group {
    uint64_t id = 0;
    int prefix_length = 0;
    bool has_turns = false;
    std::vector<int32_t> prefix_pages;
    std::vector<Sample> samples;
    int prefix_state = 0;
    bool prefix_cached = false;
    uint64_t job = 0;
    int64_t serial = 0;  // In order of arrival.
    int running = 0;
    int finished = 0;
  };

  // Rows to compute and cache before the step decodes.
  struct Prefill {
    const Group* group = nullptr;
    bool cache_prefix = false;  // False if it is cached already.
    std::vector<int> resumed;   // Samples whose rows from `cached` on must be computed.
  };

  struct Row {
    Group* group = nullptr;
    int sample = 0;
  };

  struct Step {
    std::vector<Prefill> prefills;
    std::vector<Row> rows;  // A group's rows are adjacent. Empty only if no sample can run.
    // The rows have pages for this many decode steps, or else for all their remaining tokens.
    int steps = 1;
  };

  explicit Scheduler(const Options& options);

  // Whether one sample can run to its end in an empty cache. Add takes only such groups.
  bool Fits(int prefix_length, int max_tokens) const;
  void Add(uint64_t id, int prefix_length, int max_tokens, int samples, uint64_t job = 0);

  // It is 1 until it is set.
  void SetWeight(uint64_t job, double weight) { jobs_[job].weight = weight; }
  // Forgets a job that has no groups.
  void RemoveJob(uint64_t job) { jobs_.erase(job); }

  // The job's groups of single turns that no plan has had a row of, oldest first.
  std::vector<uint64_t> Unstarted(uint64_t job = 0, size_t most = SIZE_MAX) const;
  // Drops a group, however far it has come.
  void Withdraw(uint64_t id);
  // Takes every page back. The samples are prefilled again when they next run.
  void EvictAll();
  // How much more progress() the jobs here are owed before one of this weight may pause them. If it
  // `evicts` all, it so pays for what must be computed again out of its own share.
  double PriceOfPause(double weight, bool evicts) const;
  // Whether the last plan left a sample waiting for a row or for pages.
  bool is_full() const { return full_ && waiting_ > 0; }
  // About how many more groups of this size could start at once.
  int Room(int samples) const;

  // Adds a group whose samples are all paused.
  void AddEpisodes(uint64_t id, int prefix_length, int samples, uint64_t job = 0);
  // Has a paused sample go on with `length` tokens, up to a limit that Fits. No more than its first
  // `unchanged` rows are as they were.
  void Resume(uint64_t id, int sample, int length, int unchanged, int limit);
  // Ends a paused sample. Returns as Advance does.
  bool Finish(uint64_t id, int sample);

  // Before the next Plan, each row must get a call of Advance for each step, or until it finishes.
  Step Plan();
  // Returns true when the row's whole group has finished, and is gone.
  bool Advance(const Row& row, bool finished);

  bool empty() const { return groups_.empty(); }
  // Whether a Plan would have rows.
  bool has_work() const { return running_ + waiting_ > 0; }
  int running() const { return running_; }
  int64_t preemptions() const { return preemptions_; }
  // The tokens of prompts and samples so far, each counted once.
  int64_t progress() const { return progress_; }
  double cache_use() const { return 1 - static_cast<double>(free_.size()) / options_.pages; }

 private:
  struct Older {
    bool operator()(const Group* a, const Group* b) const { return a->serial < b->serial; }
    bool operator()(const Row& a, const Row& b) const {
      return a.group == b.group ? a.sample < b.sample : (*this)(a.group, b.group);
    }
  };

  // What a job has, or what a sample lacks to run.
  struct Use {
    int rows = 0;
    int pages = 0;
    int states = 0;
  };

  struct Job {
    double weight = 1;
    std::set<Row, Older> waiting, running;
    std::set<Row, Older> idle;  // They have pages, and do not run.
    std::set<Group*, Older> unstarted, with_prefix;
    Use held;
    int busy_pages = 0;  // Of the running samples and their prefixes.
    // The tokens that it has had prefilled, for its weight. No job saves them up while it is away.
    double served = 0;
    bool deferred = false;  // A prefill of its own is left for a later step.
    bool passed = false;    // It starts nothing more in this plan.
  };

  // In scheduler.cc: who has what.
  int PagesFor(int tokens) const {
    return (tokens + options_.page_tokens - 1) / options_.page_tokens;
  }
  static Sample& SampleOf(const Row& row) { return row.group->samples[row.sample]; }
  Group& NewGroup(Group group);
  // Enters a sample in its job's lists and counts, or with a `sign` of -1 takes it out.
  void List(const Row& row, int sign);
  // Every change to a sample's state or pages goes through this.
  template <typename Function>
  void Change(Row row, const Function& change);
  void Take(int count, std::vector<int32_t>& pages);
  void TakeState(int& state);
  void Release(std::vector<int32_t>& pages, int& state);
  void Start(Row row);
  // A sample that runs comes to wait, with its pages.
  void Suspend(Row row);
  void Evict(Row row);
  void ReleasePrefix(Group& group);
  bool End(Row row);
  void GrowRunning();
  int LookAhead(const std::vector<Row>& rows);

  // In shares.cc: who starts, and who gives way.
  Use Lacks(const Row& row) const;
  // The largest part that this is of all rows, pages or states, for the job's weight.
  double ShareOf(const Job& job, const Use& use) const;
  // The share of what its running samples use, with `more`.
  double Load(const Job& job, const Use& more) const;
  // Evicts the newest of the job's idle samples, if it is in a group after `newer` or that is null.
  bool EvictIdle(Job& job, const Row& spared, const Group* newer);
  // Evicts an idle sample, or else from the newest group: a sample, or the prefix once none runs.
  // It leaves `kept` samples running.
  bool EvictNewest(Job& job, const Row& spared, size_t kept);
  // Evicts from the job with the largest share that has something to give.
  bool EvictAny(const Row& spared, size_t kept);
  std::vector<Job*> LargestFirst();
  // The job that must give way to one that claims this load, if any.
  Job* FindGiver(const Job& taker, double claim);
  // Evicts one thing that `row` has the better right to. Returns whether there was one.
  bool EvictFor(Job& job, const Row& row, double claim);
  Job* NextToStart();
  // Returns false if a prefill is left for the next step.
  bool Admit();

  const Options options_;
  std::map<uint64_t, Group> groups_;
  std::map<uint64_t, Job> jobs_;
  std::vector<int32_t> free_, free_states_;
  bool full_ = false;
  int running_ = 0;
  int waiting_ = 0;
  int64_t arrivals_ = 0;
  double clock_ = 0;  // What the last job to start a sample had been served.
  int64_t preemptions_ = 0;
  int64_t progress_ = 0;
};

}  // namespace cohort
