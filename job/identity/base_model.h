#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "cohort/v1/checkpoint.pb.h"

// Tells whether a model folder is the one that a run or an adapter began on.
namespace cohort {

absl::StatusOr<v1::ModelText> ReadModelText(const std::filesystem::path& folder);

// What differs, as in "chat template". Empty if nothing does.
std::string ModelTextChange(const v1::ModelText& before, const v1::ModelText& now);

// The same for the model that an adapter was trained on.
absl::StatusOr<std::string> BaseTextChange(const v1::AdapterRecord& record,
                                           const std::filesystem::path& folder);

// The same for all that the record knows. Reads the weights, if the folder has them.
absl::StatusOr<std::string> BaseChange(const v1::AdapterRecord& record,
                                       const std::filesystem::path& folder,
                                       const std::function<bool()>& cancelled);

}  // namespace cohort
