#pragma once

#include <cstdint>
#include <list>
#include <vector>

namespace cohort {

// Decides which samples decode next, and which cache pages they own. Groups are served in their
// order of arrival. A group's prefix is cached once for all its samples. When the cache is full the
// newest samples give their pages up, and are prefilled again later with the tokens that they have.
class Scheduler {
 public:
  struct Options {
    int pages = 0;  // Numbered from 1. Page 0 is left for padding.
    int page_tokens = 0;
    int max_rows = 0;
    int prefill_tokens = 0;  // A step starts no further prefill beyond this, so decoding goes on.
    int most_steps = 1;      // How many decode steps one plan may cover.
  };

  enum class State { kWaiting, kRunning, kFinished };

  struct Sample {
    State state = State::kWaiting;
    int generated = 0;  // Also the index, among its own rows, of the row that decodes next.
    std::vector<int32_t> pages;
  };

  struct Group {
    uint64_t id = 0;
    int prefix_length = 0;
    int max_tokens = 0;
    std::vector<int32_t> prefix_pages;
    std::vector<Sample> samples;
  };

  // Rows to compute and cache before the step decodes.
  struct Prefill {
    const Group* group = nullptr;
    bool cache_prefix = false;  // False if it is cached already.
    std::vector<int> resumed;   // Samples whose generated rows must be cached again.
  };

  struct Row {
    Group* group = nullptr;
    int sample = 0;
  };

  struct Step {
    std::vector<Prefill> prefills;
    std::vector<Row> rows;  // A group's rows are adjacent. Empty only if no group is left.
    // The rows have pages for this many decode steps, or else for all their remaining tokens.
    int steps = 1;
  };

  explicit Scheduler(const Options& options);

  // Whether one sample can run to its end in an empty cache. Add takes only such groups.
  bool Fits(int prefix_length, int max_tokens) const;
  void Add(uint64_t id, int prefix_length, int max_tokens, int samples);

  // Before the next Plan, each row must get a call of Advance for each step, or until it finishes.
  Step Plan();
  // Returns true when the row's whole group has finished, and is gone.
  bool Advance(const Row& row, bool finished);

  bool empty() const { return groups_.empty(); }
  int running() const { return running_; }
  int64_t preemptions() const { return preemptions_; }
  double cache_use() const { return 1 - static_cast<double>(free_.size()) / options_.pages; }

 private:
  int PagesFor(int tokens) const {
    return (tokens + options_.page_tokens - 1) / options_.page_tokens;
  }
  void Take(int count, std::vector<int32_t>& pages);
  void Release(std::vector<int32_t>& pages);
  void EvictNewest();
  void GrowRunning();
  // Returns false if a prefill is left for the next step.
  bool Admit(std::vector<Prefill>& prefills);
  int LookAhead(const std::vector<Row>& rows);

  const Options options_;
  std::list<Group> groups_;
  std::vector<int32_t> free_;
  int running_ = 0;
  int64_t preemptions_ = 0;
};

}  // namespace cohort
