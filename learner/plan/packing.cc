#include "learner/plan/packing.h"

#include <algorithm>
#include <functional>
#include <map>
#include <optional>

namespace cohort {
namespace {

// Below this excess over the mean, repeating another prompt would cost more than it saves.
constexpr double kEvenEnough = 1.02;

int64_t PartTokens(std::span<const GroupShape> groups, const Part& part) {
  int64_t tokens = groups[part.group].prefix;
  for (const int sample : part.samples) tokens += groups[part.group].lengths[sample];
  return tokens;
}

void SortLargestFirst(std::span<const GroupShape> groups, Parts& parts) {
  std::ranges::stable_sort(parts, std::greater(),
                           [&](const Part& part) { return PartTokens(groups, part); });
}

struct Share {
  int64_t tokens = 0;
  std::map<int, std::vector<int>> samples;  // By group.
};

// Moves one sample off the busiest rank, if that lowers its load without making another as busy.
bool Relieve(std::span<const GroupShape> groups, Share& busiest, std::vector<Share>& shares) {
  struct Move {
    std::pair<bool, int64_t> price;  // Whether a prefix is repeated, and the higher load after.
    int group, sample;
    Share* target;
    int64_t removed, added;
  };
  std::optional<Move> best;
  for (Share& target : shares) {
    for (const auto& [group, samples] : busiest.samples) {
      const int prefix_removed = samples.size() == 1 ? groups[group].prefix : 0;
      const int prefix_added = target.samples.contains(group) ? 0 : groups[group].prefix;
      for (const int sample : samples) {
        const int64_t removed = groups[group].lengths[sample] + prefix_removed;
        const int64_t added = groups[group].lengths[sample] + prefix_added;
        const int64_t peak = std::max(busiest.tokens - removed, target.tokens + added);
        const Move move{{added > removed, peak}, group, sample, &target, removed, added};
        if (peak < busiest.tokens && (!best || move.price < best->price)) best = move;
      }
    }
  }
  if (!best) return false;
  std::erase(busiest.samples[best->group], best->sample);
  if (busiest.samples[best->group].empty()) busiest.samples.erase(best->group);
  busiest.tokens -= best->removed;
  best->target->samples[best->group].push_back(best->sample);
  best->target->tokens += best->added;
  return true;
}

}  // namespace

int64_t CountTokens(std::span<const GroupShape> groups, const Parts& parts) {
  int64_t tokens = 0;
  for (const Part& part : parts) tokens += PartTokens(groups, part);
  return tokens;
}

std::vector<Parts> SpreadOverRanks(std::span<const GroupShape> groups, int ranks) {
  Parts whole;
  for (int group = 0; group < std::ssize(groups); ++group) {
    Part part{group};
    for (int sample = 0; sample < std::ssize(groups[group].lengths); ++sample) {
      if (groups[group].lengths[sample] > 0) part.samples.push_back(sample);
    }
    if (!part.samples.empty()) whole.push_back(std::move(part));
  }
  SortLargestFirst(groups, whole);

  std::vector<Share> shares(ranks);
  for (const Part& part : whole) {
    Share& lightest = *std::ranges::min_element(shares, {}, &Share::tokens);
    lightest.tokens += PartTokens(groups, part);
    lightest.samples[part.group] = part.samples;
  }
  while (true) {
    double total = 0;
    for (const Share& share : shares) total += static_cast<double>(share.tokens);
    Share& busiest = *std::ranges::max_element(shares, {}, &Share::tokens);
    if (static_cast<double>(busiest.tokens) <= kEvenEnough * total / ranks) break;
    if (!Relieve(groups, busiest, shares)) break;
  }

  std::vector<Parts> spread;
  for (Share& share : shares) {
    Parts& parts = spread.emplace_back();
    for (auto& [group, samples] : share.samples) parts.push_back({group, std::move(samples)});
  }
  return spread;
}

std::vector<Parts> FillMicroBatches(std::span<const GroupShape> groups, const Parts& share,
                                    int budget) {
  Parts pieces;
  for (const Part& part : share) {
    int64_t tokens = budget;  // So that the first sample opens a piece.
    for (const int sample : part.samples) {
      const int length = groups[part.group].lengths[sample];
      if (tokens + length > budget) {
        pieces.push_back({part.group});
        tokens = groups[part.group].prefix;
      }
      pieces.back().samples.push_back(sample);
      tokens += length;
    }
  }
  SortLargestFirst(groups, pieces);

  std::vector<Parts> batches;
  std::vector<int64_t> loads;
  for (Part& piece : pieces) {
    const int64_t tokens = PartTokens(groups, piece);
    const auto has_room = [&](int64_t load) { return load + tokens <= budget; };
    const size_t index = std::ranges::find_if(loads, has_room) - loads.begin();
    batches.resize(std::max(batches.size(), index + 1));
    loads.resize(batches.size());
    batches[index].push_back(std::move(piece));
    loads[index] += tokens;
  }
  return batches;
}

}  // namespace cohort
