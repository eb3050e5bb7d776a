#pragma once

#include <cstdint>
#include <vector>

namespace cohort {

struct Interval {
  int64_t begin = 0;
  int64_t size = 0;
};

// The part of a matrix that one shard holds: some runs of its rows, and one of its columns.
struct Cut {
  static Cut All(int64_t rows, int64_t columns) {
    return {rows, columns, {{0, rows}}, {0, columns}};
  }

  int64_t own_rows() const {
    int64_t total = 0;
    for (const Interval& run : rows) total += run.size;
    return total;
  }
  bool is_all() const { return own_rows() == whole_rows && columns.size == whole_columns; }

  int64_t whole_rows = 0;
  int64_t whole_columns = 0;
  std::vector<Interval> rows;
  Interval columns;
};

// One of the processes that a model is split over.
struct Shard {
  // Its part of something that is cut into equal ones. With fewer parts than shards, as for
  // key-value heads, neighbours hold the same one.
  Interval PartOf(int64_t whole, int64_t own) const {
    return {index * (whole / own) / count * own, own};
  }
  bool operator==(const Shard&) const = default;

  int index = 0;
  int count = 1;
};

}  // namespace cohort
