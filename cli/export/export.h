#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/base/files.h"

namespace cohort {

struct ExportOptions {
  fs::path run;          // An output folder, a checkpoint or a PEFT folder.
  fs::path destination;  // New or empty.
  bool merge = false;
  std::string base;  // If not empty, replaces the base model that the run names.
  bool allow_other_base = false;
  // Of merged weights: bfloat16, float32, or auto for the base's unless that would lose the update.
  std::string dtype = "auto";
  std::function<bool()> cancelled;
};

// Writes an adapter or a merged model, with the tokenizer, chat template and image settings beside
// it. Returns the text that tells how to load it. After a failure the destination holds nothing.
absl::StatusOr<std::string> Export(const ExportOptions& options);

}  // namespace cohort
