#include "learner/batch/episode_stats.h"

#include "absl/strings/ascii.h"

namespace cohort {

std::string EndName(v1::Episode::End end) {
  return absl::AsciiStrToLower(v1::Episode::End_Name(end));
}

void EpisodeStats::Add(const v1::Episode& episode) {
  ++episodes_;
  ++ends_[episode.end()];
  turns_ += episode.turns();
  branches_ += episode.branches_size();
  calls_ += episode.calls();
  failed_calls_ += episode.failed_calls();
  seconds_ += episode.tool_seconds();
  new_tokens_ += static_cast<double>(episode.new_tokens());
  prefilled_tokens_ += static_cast<double>(episode.prefilled_tokens());
}

std::map<std::string, double> EpisodeStats::ToMetrics() const {
  if (episodes_ == 0) return {};
  std::map<std::string, double> metrics = {
      {"episodes/turns", turns_ / episodes_},
      {"episodes/branches", branches_ / episodes_},
      {"episodes/new_tokens", new_tokens_},
      {"episodes/prefilled_tokens", prefilled_tokens_},
      {"tools/call_frequency", calls_ / episodes_},
      {"tools/failure_frequency", calls_ > 0 ? failed_calls_ / calls_ : 0},
      {"tools/seconds", seconds_ / episodes_}};
  using E = v1::Episode;
  for (const E::End end : {E::ANSWER, E::TURN_LIMIT, E::LENGTH_LIMIT, E::FAILURE})
    metrics["episodes/ended/" + EndName(end)] = ends_.contains(end) ? ends_.at(end) / episodes_ : 0;
  return metrics;
}

}  // namespace cohort
