#pragma once

#include "cohort/v1/rollout.pb.h"

namespace cohort {

// Whether a worker's group has the shape that its assignment asked for, and only known ids.
bool IsWellFormed(const v1::Group& group, const v1::Sampling& sampling, int rewards,
                  int vocabulary);

}  // namespace cohort
