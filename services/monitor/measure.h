#pragma once

#include <optional>
#include <string>

#include "cohort/v1/event.pb.h"

namespace cohort {

inline std::optional<double> FindMeasure(const v1::Measures& measures, const std::string& name) {
  const auto found = measures.values().find(name);
  return found == measures.values().end() ? std::nullopt : std::optional(found->second);
}

}  // namespace cohort
