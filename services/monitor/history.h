#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "cohort/v1/event.pb.h"
#include "runtime/base/json_fwd.h"

namespace cohort {

// A curve in bounded memory. Each point is the mean of a run of values, and the runs double in
// length whenever the points run out.
class Series {
 public:
  static constexpr size_t kMaxPoints = 400;

  // Ignores a value that is not finite, or whose step is not past the last.
  void Add(int step, double value);
  // {"steps": [...], "values": [...], "last": the newest value, "sum": that of all values}
  Json ToJson() const;

 private:
  struct Point {
    double steps = 0;  // Both are sums.
    double values = 0;
    int64_t count = 0;
  };

  std::vector<Point> points_;
  int64_t run_length_ = 1;
  int last_step_ = -1;
  double last_value_ = 0;
};

// What the page shows of one job. Its size does not grow with the job's length.
class History {
 public:
  static constexpr size_t kMaxSeries = 160;
  static constexpr size_t kMaxExamples = 12;
  static constexpr size_t kMaxWarnings = 10;

  // Takes steps, evaluations, examples and warnings, and ignores other events.
  void Record(const v1::JobEvent& event);
  // Takes metrics.jsonl and eval.jsonl up to `last_step`, skipping lines that cannot be read.
  void Load(const std::filesystem::path& output_dir, int last_step);

  Json ToJson() const;

  bool empty() const { return steps_.empty() && evaluations_.empty(); }
  int step() const { return step_; }
  int total_steps() const { return total_steps_; }

 private:
  void AddExample(const v1::Example& example);

  int step_ = 0;
  int total_steps_ = 0;
  std::map<std::string, Series> steps_, evaluations_;
  // Spread over the job: one of every `example_stride_`, and then the newest.
  std::vector<v1::Example> examples_;
  std::optional<v1::Example> newest_example_;
  v1::Examples worst_held_out_;  // Of the last evaluation.
  int64_t examples_seen_ = 0;
  int64_t example_stride_ = 1;
  std::deque<std::string> warnings_;
};

}  // namespace cohort
