#pragma once

#include <string>

#include "cohort/v1/checkpoint.pb.h"
#include "learner/batch/metrics.h"

namespace cohort {

// Takes in the metrics of a step, and the highest reward of its completions.
void FollowStep(const Metrics& step, double highest_reward, v1::Trend& trend);

// How much of the way the reward has come, from the first step's to the highest of any completion.
double Progress(const v1::Trend& trend);
// Past this much, the task is being learned.
inline constexpr double kLearning = 0.25;

// Why the adapter of this step of the run is untrained or of no use. Empty if nothing says so.
std::string WarningOnAdapter(const v1::CheckpointState& state, int step);

}  // namespace cohort
