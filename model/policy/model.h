#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/logits.h"
#include "model/decoder/decoder.h"
#include "model/policy/image_encoder.h"
#include "text/tokenizer.h"

namespace cohort {

struct ModelRequest {
  fs::path folder;
  at::Device device = at::kCPU;
  at::ScalarType dtype = at::kFloat;
  bool random_weights = false;
  bool load_in_4bit = false;
  AdapterRoom room;
  Shard shard;
  // Whenever the model runs, this must have that shard's place.
  std::shared_ptr<const ShardGroup> shards = std::make_shared<ShardGroup>();

  bool operator==(const ModelRequest&) const = default;
};

// A base model on a device, with all that sampler and learner must agree on. It never changes.
struct Model {
  static absl::StatusOr<std::shared_ptr<const Model>> Load(const ModelRequest& request,
                                                           std::function<bool()> cancelled = {});

  at::Device device() const { return options.device(); }
  kernels::LogitOptions Logits(double temperature) const {
    return {static_cast<float>(temperature), config.logit_softcap, banned};
  }
  // As in kernels/logits.h, from the decoder's result. `narrows` says that a row has top_k or
  // top_p.
  kernels::Samples Sample(const at::Tensor& hidden, const at::Tensor& keys, const at::Tensor& rows,
                          bool narrows) const;
  kernels::TokenLogProbs LogProbs(const at::Tensor& hidden, const at::Tensor& targets,
                                  const kernels::LogitOptions& logits, bool with_grad) const;

  fs::path folder;
  ModelConfig config;  // Its end ids include the tokenizer's.
  at::TensorOptions options;
  std::shared_ptr<const Tokenizer> tokenizer;
  Decoder decoder;
  std::unique_ptr<ImageEncoder> images;  // Null for a text model.
  at::Tensor banned;                     // [own ids] bool. Undefined if no id is banned.
  uint64_t fingerprint = 0;              // Of the weights, the config and the tokenizer.
};

// Keeps the last model loaded, for the next job and for a worker in the learner's process.
class ModelCache {
 public:
  // Loads again if a file in the folder has changed. Thread-safe.
  absl::StatusOr<std::shared_ptr<const Model>> Get(const ModelRequest& request,
                                                   std::function<bool()> cancelled);
  // Whether Get would return the kept model.
  bool Holds(const ModelRequest& request);
  // Frees the kept model unless it would, and else its image features.
  void KeepOnly(const ModelRequest& request);

 private:
  absl::Mutex mutex_;
  ModelRequest request_ ABSL_GUARDED_BY(mutex_);
  uint64_t files_ ABSL_GUARDED_BY(mutex_) = 0;
  std::shared_ptr<const Model> model_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort
