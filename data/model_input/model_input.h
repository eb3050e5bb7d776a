#pragma once

#include "cohort/v1/prompt.pb.h"
#include "model/policy/row_packer.h"

// From a prompt's message to what the model takes. Sampler and learner both come through here.
namespace cohort {

// Decodes and resizes the images. Uses no device, so it can run ahead on any thread.
absl::StatusOr<ModelPrompt> ToModelPrompt(const v1::Prompt& prompt, const Model& model);

}  // namespace cohort
