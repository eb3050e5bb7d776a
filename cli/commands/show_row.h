#pragma once

#include "data/prompt_source.h"

namespace cohort {

struct ShowOptions {
  std::filesystem::path model_folder;
  std::filesystem::path image_folder;  // Empty saves no images.
  bool json = false;
};

// Prints a row as the model reads it. Under sft, its targets stand between ⟦ and ⟧.
absl::Status ShowRow(const PromptSource& source, const v1::Prompt& prompt,
                     const ShowOptions& options);

}  // namespace cohort
