#pragma once

#include <string>
#include <vector>

#include "cohort/v1/checkpoint.pb.h"

// Compares a run's identity, as a checkpoint holds it, with that of a job that would resume it.
// Paths may differ, since files move. What a checkpoint of format 1 lacks is not compared.
namespace cohort {

struct Change {
  std::string setting;  // The top-level one that it falls under.
  std::string text;
};

// In the settings that enter the maths.
std::vector<Change> SettingChanges(const v1::JobSpec& before, const v1::JobSpec& now);

// In the training rows.
std::vector<Change> RowChanges(const v1::CheckpointState& before, const v1::CheckpointState& now);

// In the Python code of rewards, tools, an environment or an agent.
std::vector<Change> CodeChanges(const v1::CheckpointState& before, const v1::CheckpointState& now);

// Whether held-out rewards from before can be set against those from now.
bool SameHeldOutMeasure(const v1::CheckpointState& before, const v1::CheckpointState& now);

// The top-level settings that an error's message speaks of.
std::vector<std::string> SettingsNamedIn(const std::string& message);

}  // namespace cohort
