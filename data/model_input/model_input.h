#pragma once

#include "cohort/v1/job.pb.h"
#include "cohort/v1/prompt.pb.h"
#include "model/policy/row_packer.h"

// From a job's messages to what the model takes. Sampler and learner both come through here.
namespace cohort {

// Downloads the model if need be. Its weights are ready on every stream when this returns.
absl::StatusOr<std::shared_ptr<const Model>> LoadJobModel(const v1::JobSpec& spec,
                                                          at::Device device, ModelCache& cache,
                                                          const std::function<bool()>& cancelled);

LoraConfig ToLoraConfig(const v1::LoraSpec& spec);

// Decodes and resizes the images. Uses no device, so it can run ahead on any thread.
absl::StatusOr<ModelPrompt> ToModelPrompt(const v1::Prompt& prompt, const ModelConfig& config);

}  // namespace cohort
