#pragma once

#include <cstdint>
#include <span>
#include <vector>

// Splits a step's samples over ranks and micro-batches. The cost of work is its count of tokens.
namespace cohort {

struct GroupShape {
  int prefix = 0;            // Computed once for each part of the group.
  std::vector<int> lengths;  // A sample of length 0 needs no computing.
  // The rank whose process sampled it, if any, and the tokens' worth of the prefix that it saves.
  int home = -1;
  int saved_at_home = 0;
};

// Some of one group's samples.
struct Part {
  int group = 0;
  std::vector<int> samples;
};

using Parts = std::vector<Part>;

int64_t CountTokens(std::span<const GroupShape> groups, const Parts& parts);

// Each rank's share, which may be empty, in proportion to its speed. Groups stay whole unless that
// leaves the load uneven, and at home if the step is then shorter.
std::vector<Parts> SpreadOverRanks(std::span<const GroupShape> groups,
                                   std::span<const double> speeds);

// Micro-batches of at most `budget` tokens. A sample that alone exceeds it gets one of its own.
std::vector<Parts> FillMicroBatches(std::span<const GroupShape> groups, const Parts& share,
                                    int budget);

}  // namespace cohort
