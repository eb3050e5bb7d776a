#pragma once

#include <rapidcheck.h>

#include <cstdlib>
#include <vector>

namespace cohort {

// Whether a RapidCheck property holds for the same seeded cases on every run.
template <typename Property>
bool Holds(Property property) {
  // RapidCheck reads its settings once, at the first check.
  setenv("RC_PARAMS", "seed=1 max_success=1500", /*overwrite=*/0);
  return rc::check(property);
}

// A number below `count`.
inline int Pick(size_t count) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<int>(0, count));
}

template <typename T>
T OneOf(const std::vector<T>& choices) {
  return choices[Pick(choices.size())];
}

}  // namespace cohort
