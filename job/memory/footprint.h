#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "cohort/v1/job.pb.h"
#include "cohort/v1/prompt.pb.h"
#include "model/config/adapter_room.h"

namespace cohort {

// What a process is there for, and what it runs on.
struct ProcessKind {
  bool learns = true;
  bool generates = true;
  bool colocated = false;  // It does both in turn, whatever max_staleness allows.
  bool networked = false;  // It holds NCCL communicators.
  bool gpu = true;
  bool hopper = false;
  bool twins = false;  // --kernels reference
  int learners = 1;    // The copies of the model that share each step.
  // What jobs that were there first may have settled.
  bool has_room = true;
  std::optional<bool> in_turns;
};

// What a job's teacher adds to a learner.
struct TeacherShape {
  std::optional<ModelConfig> model;  // Unset where it shares the job's base weights.
  std::optional<LoraConfig> adapter;
};

// Upper bounds, in bytes, on the tensors of each part of a job. They follow the code of the
// decoder, the tower, the loss and the engine; tests/gpu_host holds them against what that code
// allocates.
class Footprint {
 public:
  // `job` has its defaults filled in. A dtype of "auto" counts as the device's. Under tensor
  // parallelism, all is of one shard.
  Footprint(const ModelConfig& whole, const v1::JobSpec& job, const v1::RowSizes& rows,
            const ProcessKind& process, const TeacherShape& teacher = {});

  const AdapterRoom& room() const { return room_; }
  bool takes_turns() const {
    return process_.learns && process_.generates &&
           process_.in_turns.value_or(process_.colocated || job_.max_staleness() == 0);
  }
  int64_t adapter_values() const { return adapter_; }

  // As published, without the room for adapters. With a teacher's own.
  double Weights() const;
  // Of one weight of a module, as it is held.
  double BytesPerWeight(const LinearSite& site, const LinearSite::Module& module) const;
  // The spare columns and rows around them.
  double Room() const;
  // What stays for the whole job: the weights with their room, the adapters and the optimizer.
  double Resident() const;

  // The tower's results.
  double ImageFeatures(double tokens) const;
  // A PromptCache, with the first `sites` of prefilled_sites().
  double PromptProducts(double tokens, int64_t sites) const;
  const std::vector<PrefilledSite>& prefilled_sites() const { return prefilled_sites_; }

  // One micro-batch, or the optimizer's step after it. The last `kept_layers` are never recomputed.
  enum class Activations { kKept, kRecomputed, kOffloaded };
  double Learning(double tokens, Activations activations, int kept_layers = 0) const;
  // What a micro-batch that is offloaded keeps on the host.
  double Offloaded(double tokens) const { return tokens * layers_ * hidden_ * value_; }

  double CachedToken() const;
  double CachePages(double pages) const;
  double States(double slots) const;
  double Prefill(double tokens) const;
  double DecodeStep(double rows) const;
  // The inputs of all captured graphs.
  double GraphInputs(double rows) const;
  // Adapters that have arrived and are not yet in use. In turns, the learner's own is read.
  double ArrivingAdapters() const {
    return takes_turns() ? 0 : 2 * 4 * static_cast<double>(adapter_);
  }

 private:
  // For each token: what one part keeps for the backward pass, and the most that a layer does.
  double Kept(const PartShape& part) const;
  double LayerActivations() const;
  // The same as the second, with what a part needs only while it runs.
  double LayerForward() const;
  double Backward(const PartShape& part, double tokens) const;
  // DeltaNet's temporaries, and the states after the prompts in one of its layers.
  double DeltaScratch(bool training) const;
  double PromptStates(double tokens) const;
  double BatchInputs() const;
  // The values of one quantised matrix, while a product reads them.
  double Dequantized() const;
  double TwinTemporaries() const;

  double Attention(double tokens, bool training) const;
  double TensorCoreAttention(double tokens, bool training) const;
  double Loss(double tokens) const;
  // A teacher's pass over a micro-batch.
  double Scoring(double tokens) const;
  double Tower() const;

  ModelConfig model_;
  v1::JobSpec job_;
  v1::RowSizes rows_;
  ProcessKind process_;
  AdapterRoom room_;
  double value_;  // The bytes of one weight or activation.
  LoraConfig lora_;
  std::vector<PartShape> parts_;
  std::vector<PrefilledSite> prefilled_sites_;
  double layers_, hidden_;
  int64_t ids_;                    // Of the vocabulary.
  double queries_ = 0, keys_ = 0;  // In the layer that has the most.
  int64_t cudnn_queries_ = 0;      // Likewise, among those whose heads fit tensor cores.
  double state_ = 0;               // The bytes of one in one layer.
  bool on_tensor_cores_ = true;    // Whether all layers' heads are.
  double longest_completion_;
  int64_t adapter_ = 0;
  bool twins_;                                // Whether the row-wise ops run as their twins.
  std::shared_ptr<const Footprint> teacher_;  // Null unless the teacher has weights of its own.
  double teacher_adapter_bytes_ = 0;
};

}  // namespace cohort
