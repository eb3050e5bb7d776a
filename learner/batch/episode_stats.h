#pragma once

#include <map>
#include <string>

#include "cohort/v1/rollout.pb.h"

namespace cohort {

// As logs and metrics spell it: "answer", "turn_limit", "length_limit" or "failure".
std::string EndName(v1::Episode::End end);

class EpisodeStats {
 public:
  void Add(const v1::Episode& episode);
  // Empty without an episode.
  std::map<std::string, double> ToMetrics() const;

 private:
  double episodes_ = 0, turns_ = 0, branches_ = 0, calls_ = 0, failed_calls_ = 0, seconds_ = 0;
  double new_tokens_ = 0, prefilled_tokens_ = 0;
  std::map<v1::Episode::End, double> ends_;
};

}  // namespace cohort
