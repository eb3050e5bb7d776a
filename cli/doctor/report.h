#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "services/checks/forecast.h"

namespace cohort {

// What `cohort doctor` prints.
struct DoctorReport {
  std::string ToText() const;
  std::string ToJson() const;

  v1::MachineReadings machine;
  std::vector<Check> checks;
  std::optional<Forecast> forecast;
};

// Takes the readings out of a file that holds what ToJson gave.
absl::StatusOr<v1::MachineReadings> LoadReadings(const std::filesystem::path& file);

}  // namespace cohort
