#pragma once

#include <cstdint>
#include <list>
#include <vector>

namespace cohort {

// Decides which samples decode next, and which cache pages they own. Groups are served in their
// order of arrival. A group's prefix is cached once for all its samples. When the cache is full the
// newest samples give their pages up, and are prefilled again later with the tokens that they have.
// A sample of an episode pauses between its turns, and is the first to give its pages up.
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
    int cached = 0;      // The rows that its pages held when it last began to run.
    int state_slot = 0;
  };

  struct Group {
    uint64_t id = 0;
    int prefix_length = 0;
    bool has_turns = false;
    std::vector<int32_t> prefix_pages;
    std::vector<Sample> samples;
    int prefix_state = 0;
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
  void Add(uint64_t id, int prefix_length, int max_tokens, int samples);

  // The groups of single turns that no plan has had a row of, oldest first.
  std::vector<uint64_t> Unstarted() const;
  // Drops a group, however far it has come.
  void Withdraw(uint64_t id);
  // Takes every page back. The samples are prefilled again when they next run.
  void EvictAll();
  // Whether the last plan left a sample waiting for a row or for pages.
  bool is_full() const { return full_ && active_ > running_; }
  // About how many more groups of this size could start at once.
  int Room(int samples) const;

  // Adds a group whose samples are all paused.
  void AddEpisodes(uint64_t id, int prefix_length, int samples);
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
  bool has_work() const { return active_ > 0; }
  int running() const { return running_; }
  int64_t preemptions() const { return preemptions_; }
  double cache_use() const { return 1 - static_cast<double>(free_.size()) / options_.pages; }

 private:
  int PagesFor(int tokens) const {
    return (tokens + options_.page_tokens - 1) / options_.page_tokens;
  }
  void Take(int count, std::vector<int32_t>& pages);
  void TakeState(int& state);
  void Release(std::vector<int32_t>& pages, int& state);
  Group& Find(uint64_t id);
  bool End(Group& group, Sample& sample);
  // Takes the pages of the newest sample that has some and does not run, unless it is `spared`.
  // With `newer`, only from a group after that one. Returns whether there was one.
  bool EvictIdle(const Sample* spared, const Group* newer);
  void EvictNewest(const Group* spared_group, const Sample* spared);
  void GrowRunning();
  // Returns false if a prefill is left for the next step.
  bool Admit(std::vector<Prefill>& prefills);
  int LookAhead(const std::vector<Row>& rows);

  const Options options_;
  std::list<Group> groups_;
  std::vector<int32_t> free_, free_states_;
  bool full_ = false;
  int running_ = 0;
  int active_ = 0;  // Running or waiting.
  int64_t preemptions_ = 0;
};

}  // namespace cohort
