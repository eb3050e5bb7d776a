#pragma once

#include <climits>
#include <map>
#include <memory>
#include <vector>

#include "cohort/v1/job.pb.h"
#include "cohort/v1/rollout.pb.h"
#include "model/policy/row_packer.h"
#include "rollout/engine/decode_runner.h"
#include "rollout/scheduler/scheduler.h"

namespace cohort {

// Samples groups of completions with continuous batching. It lives on one thread, whose stream it
// uses, and may throw what LibTorch throws.
class Engine {
 public:
  struct Request {
    uint64_t id = 0;
    ModelPrompt prompt;
    v1::Sampling sampling;
    uint64_t random_key = 0;
  };

  // `spec` gives the stop strings and a benchmark's lengths.
  Engine(std::shared_ptr<const Model> model, const LoraConfig& lora, const v1::JobSpec& spec,
         const Scheduler::Options& size, bool pad_batches = false);

  // Samples under way go on under the new adapter, with the cache that they have.
  void SetAdapter(const at::Tensor& flat, int version);

  absl::Status Add(Request request);

  // Gives every running sample one more token. Returns the groups that ended, without text.
  absl::StatusOr<std::vector<v1::Group>> Step();

  const Scheduler& scheduler() const { return scheduler_; }
  int64_t generated_tokens() const { return generated_tokens_; }

 private:
  struct Active {
    Request request;
    int64_t last_position = 0;
    int prefix_version = INT_MAX;  // Of the adapter that the cached prefix was computed under.
    v1::Group result;
  };

  void Prefill(const std::vector<Scheduler::Prefill>& prefills);
  bool Stops(const v1::Sample& sample, int index) const;

  const std::shared_ptr<const Model> model_;
  const std::vector<std::string> stop_strings_;
  const std::vector<int> forced_lengths_;
  AdapterWeights adapter_;
  int version_ = 0;
  const std::vector<kernels::KvPages> cache_;
  Scheduler scheduler_;
  DecodeRunner runner_;
  std::map<uint64_t, Active> active_;
  int64_t generated_tokens_ = 0;
};

}  // namespace cohort
