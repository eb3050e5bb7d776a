#include "learner/batch/packing.h"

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

struct SampleId {
  int group, index;
};
using MaybeSample = std::optional<SampleId>;

struct Share {
  int PrefixOf(const GroupShape& group) const {
    return group.prefix - (group.home == rank ? group.saved_at_home : 0);
  }

  // The load after taking a whole group.
  int64_t TokensWith(std::span<const GroupShape> groups, const Part& part) const {
    const GroupShape& group = groups[part.group];
    return tokens + PartTokens(groups, part) - group.prefix + PrefixOf(group);
  }

  void Take(std::span<const GroupShape> groups, const Part& part) {
    tokens = TokensWith(groups, part);
    samples[part.group] = part.samples;
  }

  // The load after giving one sample away and taking another.
  int64_t TokensAfter(std::span<const GroupShape> groups, MaybeSample give,
                      MaybeSample take) const {
    const bool same_group = give && take && give->group == take->group;
    int64_t after = tokens;
    if (give) {
      after -= groups[give->group].lengths[give->index];
      if (!same_group && samples.at(give->group).size() == 1)
        after -= PrefixOf(groups[give->group]);
    }
    if (take) {
      after += groups[take->group].lengths[take->index];
      if (!samples.contains(take->group)) after += PrefixOf(groups[take->group]);
    }
    return after;
  }

  void Trade(std::span<const GroupShape> groups, MaybeSample give, MaybeSample take) {
    tokens = TokensAfter(groups, give, take);
    if (take) samples[take->group].push_back(take->index);
    if (!give) return;
    std::erase(samples[give->group], give->index);
    if (samples[give->group].empty()) samples.erase(give->group);
  }

  std::vector<MaybeSample> List() const {
    std::vector<MaybeSample> list;
    for (const auto& [group, indices] : samples) {
      for (const int index : indices) list.push_back(SampleId{group, index});
    }
    return list;
  }

  double TimeFor(int64_t count) const { return static_cast<double>(count) / speed; }
  double time() const { return TimeFor(tokens); }

  int rank = 0;
  double speed = 1;
  int64_t tokens = 0;
  std::map<int, std::vector<int>> samples;  // By group.
};

// Moves one sample off the busiest rank, or with `swap` trades it for another, if that lowers its
// load without making a second rank as busy.
bool Relieve(std::span<const GroupShape> groups, Share& busiest, std::span<Share> shares,
             bool swap) {
  struct Move {
    std::pair<bool, double> price;  // Whether the total grows, and the longer time after.
    MaybeSample give, take;
    Share* other;
  };
  std::optional<Move> best;
  const std::vector<MaybeSample> own = busiest.List();
  for (Share& other : shares) {
    if (&other == &busiest) continue;
    for (const MaybeSample& take : swap ? other.List() : std::vector<MaybeSample>(1)) {
      for (const MaybeSample& give : own) {
        const int64_t here = busiest.TokensAfter(groups, give, take);
        const int64_t there = other.TokensAfter(groups, take, give);
        const std::pair<bool, double> price(here + there > busiest.tokens + other.tokens,
                                            std::max(busiest.TimeFor(here), other.TimeFor(there)));
        if (price.second >= busiest.time() || (best && best->price <= price)) continue;
        best = {price, give, take, &other};
      }
    }
  }
  if (!best) return false;
  busiest.Trade(groups, best->give, best->take);
  best->other->Trade(groups, best->take, best->give);
  return true;
}

Share& Busiest(std::vector<Share>& shares) {
  return *std::ranges::max_element(shares, {}, &Share::time);
}

double EvenTime(const std::vector<Share>& shares) {
  double tokens = 0, speed = 0;
  for (const Share& share : shares) {
    tokens += static_cast<double>(share.tokens);
    speed += share.speed;
  }
  return tokens / speed;
}

std::vector<Share> EmptyShares(std::span<const double> speeds) {
  std::vector<Share> shares;
  for (const double speed : speeds)
    shares.push_back({static_cast<int>(shares.size()), speed / speeds[0]});
  return shares;
}

// Returns whether the load is then even.
bool EvenOut(std::span<const GroupShape> groups, std::vector<Share>& shares) {
  while (Busiest(shares).time() > kEvenEnough * EvenTime(shares)) {
    Share& busiest = Busiest(shares);
    if (!Relieve(groups, busiest, shares, false) && !Relieve(groups, busiest, shares, true))
      return false;
  }
  return true;
}

// Puts each sample on the first rank that has room for it. Empty if one finds none.
std::vector<Share> FirstFit(std::span<const GroupShape> groups, const Parts& whole,
                            std::span<const double> speeds, double room) {
  std::vector<Share> shares = EmptyShares(speeds);
  for (Part part : whole) {
    const std::vector<int>& lengths = groups[part.group].lengths;
    std::ranges::stable_sort(part.samples, std::greater(),
                             [&](int index) { return lengths[index]; });
    for (const int index : part.samples) {
      const SampleId sample{part.group, index};
      const auto share = std::ranges::find_if(shares, [&](const Share& candidate) {
        return candidate.TimeFor(candidate.TokensAfter(groups, {}, sample)) <= room;
      });
      if (share == shares.end()) return {};
      share->Trade(groups, {}, sample);
    }
  }
  return shares;
}

Share& LightestWith(std::span<const GroupShape> groups, const Part& part,
                    std::vector<Share>& shares) {
  return *std::ranges::min_element(shares, {}, [&](const Share& share) {
    return share.TimeFor(share.TokensWith(groups, part));
  });
}

// As if no group had a home.
std::vector<Share> SpreadEvenly(std::vector<GroupShape> groups, const Parts& whole,
                                std::span<const double> speeds) {
  for (GroupShape& group : groups) group.home = -1;
  std::vector<Share> shares = EmptyShares(speeds);
  for (const Part& part : whole) LightestWith(groups, part, shares).Take(groups, part);
  // Where a few long samples leave no trade that helps, a start from tightly filled ranks may.
  for (double room = EvenTime(shares); !EvenOut(groups, shares) && room < Busiest(shares).time();
       room *= 1.01) {
    if (std::vector<Share> filled = FirstFit(groups, whole, speeds, room); !filled.empty()) {
      shares = std::move(filled);
    }
  }
  return shares;
}

// Each group stays at home while that rank's time is within `room`. Most ranks are then a little
// off, so samples move only to the lightest: EvenOut would take a second for 512 ranks.
std::vector<Share> SpreadFromHomes(std::span<const GroupShape> groups, const Parts& whole,
                                   std::span<const double> speeds, double room) {
  std::vector<Share> shares = EmptyShares(speeds);
  Parts rest;
  for (const Part& part : whole) {
    const int home = groups[part.group].home;
    const bool stays =
        home >= 0 && shares[home].TimeFor(shares[home].TokensWith(groups, part)) <= room;
    stays ? shares[home].Take(groups, part) : rest.push_back(part);
  }
  for (const Part& part : rest) LightestWith(groups, part, shares).Take(groups, part);
  for (bool moved = true; moved && Busiest(shares).time() > kEvenEnough * EvenTime(shares);) {
    Share& lightest = *std::ranges::min_element(shares, {}, &Share::time);
    moved = Relieve(groups, Busiest(shares), {&lightest, 1}, /*swap=*/false);
  }
  return shares;
}

}  // namespace

int64_t CountTokens(std::span<const GroupShape> groups, const Parts& parts) {
  int64_t tokens = 0;
  for (const Part& part : parts) tokens += PartTokens(groups, part);
  return tokens;
}

std::vector<Parts> SpreadOverRanks(std::span<const GroupShape> groups,
                                   std::span<const double> speeds) {
  Parts whole;
  for (int group = 0; group < std::ssize(groups); ++group) {
    Part part{group};
    for (int sample = 0; sample < std::ssize(groups[group].lengths); ++sample) {
      if (groups[group].lengths[sample] > 0) part.samples.push_back(sample);
    }
    if (!part.samples.empty()) whole.push_back(std::move(part));
  }
  SortLargestFirst(groups, whole);

  std::vector<Share> shares = SpreadEvenly({groups.begin(), groups.end()}, whole, speeds);
  if (std::ranges::any_of(groups, &GroupShape::saved_at_home)) {
    std::vector<Share> at_home = SpreadFromHomes(groups, whole, speeds, Busiest(shares).time());
    if (Busiest(at_home).time() < Busiest(shares).time()) shares = std::move(at_home);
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
