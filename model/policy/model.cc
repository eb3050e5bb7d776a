#include "model/policy/model.h"

#include <ATen/ops/zeros.h>

#include "kernels/split_logits.h"
#include "model/config/sharding.h"
#include "model/lora/base_weights.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

at::Tensor BannedIds(const ModelConfig& config, const Tokenizer& tokenizer) {
  at::Tensor mask = at::zeros({config.vocab_size}, at::kBool);
  bool* const banned = mask.data_ptr<bool>();
  for (int32_t id = 0; id < config.vocab_size; ++id) banned[id] = !tokenizer.Has(id);
  if (!config.vision) return mask;
  const VisionFamily::TokenIds& ids = config.vision->ids();
  std::vector<int32_t> reserved = ids.markers;
  reserved.insert(reserved.end(), {ids.image, ids.video});
  for (const int32_t id : reserved) {
    if (id >= 0 && id < config.vocab_size) banned[id] = true;
  }
  return mask;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Model>> Model::Load(const ModelRequest& request,
                                                         std::function<bool()> cancelled) {
  auto model = std::make_shared<Model>();
  model->folder = request.folder;
  model->options = at::device(request.device).dtype(request.dtype);
  ASSIGN_OR_RETURN(const ModelConfig published, LoadModelConfig(request.folder));
  model->config = ShardOf(AsLoaded(published, request.load_in_4bit), request.shard);
  if (request.random_weights && published.quantization) model->config.quantization = Quantization();
  ASSIGN_OR_RETURN(model->tokenizer, Tokenizer::Load(request.folder));
  if (const auto end = model->tokenizer->eos_id()) model->config.end_token_ids.push_back(*end);
  const Interval own = model->config.OwnIds();
  if (const at::Tensor banned = BannedIds(model->config, *model->tokenizer);
      banned.any().item<bool>()) {
    model->banned = banned.narrow(0, own.begin, own.size).clone().to(request.device);
  }

  ASSIGN_OR_RETURN(WeightSource weights, request.random_weights
                                             ? WeightSource::Random(model->options)
                                             : WeightSource::Open(request.folder, model->options));
  weights.set_cancelled(std::move(cancelled));
  weights.set_shard(request.shard);
  ASSIGN_OR_RETURN(model->decoder,
                   Decoder::Load(model->config, request.room, weights, request.shards));
  // Gemma 3's text is also published without the tower, under the same config.
  if (model->config.vision &&
      (request.random_weights || !model->config.vision->is_gemma() ||
       weights.HasAnyUnder(StoredName(model->config, weights, "model.vision_tower.")))) {
    ASSIGN_OR_RETURN(auto tower, VisionTower::Load(model->config, request.folder, weights));
    model->images = std::make_unique<ImageEncoder>(std::move(tower));
  }
  RETURN_IF_ERROR(CheckAllRead(model->config, weights, request.folder));
  ASSIGN_OR_RETURN(model->fingerprint, FingerprintOf(model->config, weights, request.folder));
  return model;
}

kernels::Samples Model::Sample(const at::Tensor& hidden, const at::Tensor& keys,
                               const at::Tensor& rows, bool narrows) const {
  const at::Tensor logits = kernels::ProjectFloat(hidden, decoder.output_weight());
  const kernels::SamplingOptions sampling = {rows, config.logit_softcap, banned};
  if (config.shard.count == 1) return kernels::Sample(logits, keys, sampling);
  return kernels::SampleSplit(logits, keys, sampling,
                              {decoder.shards(), config.OwnIds().begin, config.vocab_size},
                              narrows);
}

kernels::TokenLogProbs Model::LogProbs(const at::Tensor& hidden, const at::Tensor& targets,
                                       const kernels::LogitOptions& logits, bool with_grad) const {
  const Matrix& weight = decoder.output_weight();
  if (config.shard.count == 1)
    return kernels::FusedLogProbs(hidden, weight, targets, logits, with_grad);
  return kernels::SplitLogProbs(hidden, weight, targets, logits, with_grad,
                                {decoder.shards(), config.OwnIds().begin, config.vocab_size});
}

absl::StatusOr<std::shared_ptr<const Model>> ModelCache::Get(const ModelRequest& request,
                                                             std::function<bool()> cancelled) {
  absl::MutexLock lock(&mutex_);
  const uint64_t files = FilesStamp(request.folder);
  if (model_ == nullptr || request != request_ || files != files_) {
    model_.reset();  // Two models may not fit.
    ASSIGN_OR_RETURN(model_, Model::Load(request, std::move(cancelled)));
    request_ = request;
    files_ = files;
  }
  return model_;
}

void ModelCache::KeepOnly(const ModelRequest& request) {
  absl::MutexLock lock(&mutex_);
  if (request != request_ || FilesStamp(request.folder) != files_) model_.reset();
  if (model_ != nullptr && model_->images != nullptr) model_->images->Reset(0);
}

bool ModelCache::Holds(const ModelRequest& request) {
  absl::MutexLock lock(&mutex_);
  return model_ != nullptr && request == request_ && FilesStamp(request.folder) == files_;
}

}  // namespace cohort
