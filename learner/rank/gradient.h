#pragma once

#include <functional>
#include <future>
#include <map>
#include <vector>

#include "absl/time/time.h"
#include "cohort/v1/rank.pb.h"
#include "job/memory/memory_plan.h"
#include "learner/rank/loss.h"
#include "model/policy/prompt_cache.h"
#include "runtime/base/thread_pool.h"

namespace cohort {

// One rank's share of a step. It keeps what the later iterations need from the first.
class GradientPass {
 public:
  struct Context {
    const Model& model;
    const v1::JobSpec& spec;
    const AdapterWeights& policy;
    const AdapterWeights* reference;  // Null for the base model.
    const MemoryPlan& plan;
    const Model* teacher = nullptr;  // Null without one. It may be `model`.
    const AdapterWeights* teacher_adapter = nullptr;
    const PromptCache* prompts = nullptr;
  };

  GradientPass(const Context& context, v1::ComputeGradient work);

  // Adds to the flat buffer `gradient`. Waits for the device at the end, and after a micro-batch
  // that kept inputs on the host. Past `pause` it returns early, and the next call goes on.
  absl::StatusOr<v1::LossSums> Run(int iteration, const at::Tensor& gradient,
                                   const std::function<bool()>& interrupted,
                                   absl::Time pause = absl::InfiniteFuture());

 private:
  // What the loss needs of a micro-batch, whichever model computes it.
  struct Targets {
    at::Tensor ids;
    at::Tensor rows;  // Those that predict them.
    at::Tensor dropout_keys;
    LossInput loss;
    bool has_gradient = false;
    bool before_update = false;  // The adapter is still of the version that the work names.
  };
  // A micro-batch's log-probs that no update changes.
  struct Baselines {
    at::Tensor first_pass, reference, teacher;
  };
  struct BatchSums {
    at::Tensor terms;  // Those of LossSums from `loss` to `teacher_kl`, in their order.
    int64_t kept_prompt_tokens = 0;
  };
  // Where an iteration stands.
  struct Progress {
    int next = 0;
    v1::LossSums sums;
    at::Tensor totals;
  };

  absl::Status AwaitPrompts(const v1::MicroBatch& batch);
  // An error in every shard if there is one in any.
  absl::Status Agreed(const absl::Status& own) const;
  Targets TargetsOf(const v1::MicroBatch& batch, int iteration) const;
  // Only the policy's pass replays routing, reads the sampler's products and may have a gradient.
  DecoderInput Pack(RowPacker& packer, bool is_policy, const v1::MicroBatch& batch,
                    const Targets& targets, const std::function<bool()>& interrupted) const;
  kernels::TokenLogProbs LogProbs(const Model& model, const DecoderInput& input,
                                  const Targets& targets, Decoder::Tape* tape) const;
  // Returns nothing if interrupted.
  BatchSums Compute(int index, Targets targets, const at::Tensor& gradient,
                    const std::function<bool()>& interrupted);

  const Context context_;
  const v1::ComputeGradient work_;
  Progress paused_;
  std::vector<Baselines> baselines_;
  std::vector<int> last_use_;  // For each prompt, its last micro-batch.
  std::vector<ModelPrompt> prompts_;
  // Those of the current micro-batch that have images.
  std::map<const v1::TrainingSample*, ModelPrompt> branches_;
  std::vector<std::future<absl::StatusOr<ModelPrompt>>> decoding_;
  ThreadPool image_decoders_;
};

}  // namespace cohort
