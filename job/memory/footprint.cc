#include "job/memory/footprint.h"

#include <algorithm>
#include <ranges>

#include "job/choice_settings.h"
#include "job/lora_options.h"
#include "job/memory/decode_shapes.h"
#include "job/methods.h"
#include "kernels/fp8.h"
#include "model/config/sharding.h"
#include "rewards/spec/episode_spec.h"

namespace cohort {
namespace {

constexpr double kFloat = 4;

}  // namespace

Footprint::Footprint(const ModelConfig& whole, const v1::JobSpec& job, const v1::RowSizes& rows,
                     const ProcessKind& process, const TeacherShape& teacher)
    : model_(ShardOf(AsLoaded(whole, job.load_in_4bit()), {0, ShardsOf(job)})),
      job_(job),
      rows_(rows),
      process_(process),
      value_(BytesOf(DtypeOf(job, process.gpu))),
      lora_(ToLoraConfig(job.lora())),
      parts_(PartShapes(model_)),
      prefilled_sites_(PrefilledSites(parts_)),
      layers_(whole.layers.size()),
      hidden_(whole.hidden_size),
      ids_(whole.vocab_size / ShardsOf(job) + (model_.whole ? 16 : 0)),
      longest_completion_(
          Generates(job) ? std::max(job.max_completion_length(), job.eval().max_completion_length())
                         : 0),
      twins_(process.twins) {
  const ModelConfig& model = model_;
  for (const PartShape& part : parts_) {
    state_ = std::max(state_, kFloat * part.state);
    if (part.pair_flops == 0) continue;
    const int dim = model.HeadDim(part.layer);
    queries_ = std::max<double>(queries_, model.num_heads * dim);
    keys_ = std::max<double>(keys_, model.KvHeads(part.layer) * dim);
    on_tensor_cores_ &= kernels::FitsTensorCores(dim);
    if (kernels::FitsTensorCores(dim))
      cudnn_queries_ = std::max<int64_t>(cudnn_queries_, int64_t{model.num_heads} * dim);
  }
  // A CPU's kernels pack the weights, and add the adapter's term without a room.
  if (process.has_room && !model_.quantization && (process.gpu || process.twins)) {
    const bool learner = process.learns && lora_.dropout == 0;
    room_ =
        AdapterRoom::For(model, lora_, learner, process.generates && !(learner && takes_turns()));
  }
  for (const LinearSite& site : AdaptableSites(whole)) adapter_ += lora_.Values(site);
  if (!process.learns) return;
  if (teacher.model) teacher_ = std::make_shared<Footprint>(*teacher.model, job, rows, process);
  if (!teacher.adapter) return;
  for (const LinearSite& site : AdaptableSites(teacher.model.value_or(whole))) {
    teacher_adapter_bytes_ +=
        value_ * teacher.adapter->Ranks(site) * (site.inputs + site.outputs()) +
        kFloat * static_cast<double>(teacher.adapter->Values(site));
  }
}

double Footprint::BytesPerWeight(const LinearSite& site, const LinearSite::Module& module) const {
  if (!model_.quantization) return value_;
  const double each = model_.quantization->BytesPerWeight(site.parent + module.name, site.inputs);
  return each > 0 ? each : value_;
}

double Footprint::Weights() const {
  double layers = 0, matrices = 0;
  const auto add = [&](const std::vector<LinearSite>& sites, double copies) {
    for (const LinearSite& site : sites) {
      for (const LinearSite::Module& module : site.modules)
        matrices += copies * BytesPerWeight(site, module) * site.inputs * module.outputs;
    }
  };
  for (const PartShape& part : parts_) {
    layers += part.other_weights + 2 * hidden_;
    add(part.sites, 1);
    add(part.expert, model_.mixture.experts);
  }
  const double tables = (model_.tied_embeddings ? 1 : 2) * hidden_ * ids_;
  const double tower = model_.vision ? model_.vision->Weights() : 0;
  return matrices + value_ * (layers + tables + tower) + (teacher_ ? teacher_->Weights() : 0);
}

double Footprint::Room() const {
  const std::vector<LinearSite> sites = LinearSites(model_);
  double values = 0;
  for (int index = 0; index < std::ssize(sites); ++index) {
    const double inputs = sites[index].inputs, outputs = sites[index].outputs();
    values += (outputs + room_.Below(index)) * (room_.Before(index) + inputs + room_.After(index)) -
              outputs * inputs;
  }
  return value_ * values;
}

double Footprint::Resident() const {
  const bool has_reference = process_.learns && job_.beta() > 0 && job_.lora().has_init_from();
  const int separate = has_reference + (process_.learns && !room_.learner) +
                       (process_.generates && !room_.sampler && !room_.learner);
  const std::vector<LinearSite> sites = LinearSites(model_);
  double factors = 0;
  for (int index = 0; index < std::ssize(sites); ++index) {
    const double inputs = sites[index].inputs, outputs = sites[index].outputs();
    if (room_.sampler) factors += room_.Width(index) * inputs;
    factors += separate * AdapterRoom::Used(lora_.Ranks(sites[index])) * (inputs + outputs);
  }
  for (const LinearSite& site :
       model_.vision ? model_.vision->Sites() : std::vector<LinearSite>()) {
    factors += 1.0 * (has_reference + process_.learns + process_.generates) * lora_.Ranks(site) *
               (site.inputs + site.outputs());
  }
  // The adapter, its gradient and two moments. A step of several iterations keeps the state before.
  const int flat = process_.learns ? 4 + has_reference + (job_.num_iterations() > 1 ? 3 : 0) : 0;
  return Weights() + Room() + teacher_adapter_bytes_ + value_ * factors +
         flat * kFloat * static_cast<double>(adapter_);
}

double Footprint::ImageFeatures(double tokens) const {
  if (!model_.vision) return 0;
  return tokens * model_.vision->features() * hidden_ * value_;
}

double Footprint::PromptProducts(double tokens, int64_t sites) const {
  double outputs = 0;
  for (const PrefilledSite& site : std::views::take(prefilled_sites_, sites))
    outputs += site.outputs;
  return tokens * outputs * value_;
}

double Footprint::Kept(const PartShape& part) const {
  double values = hidden_ * (model_.output_norms ? 3 : 2) + part.kept;
  for (const LinearSite& site : part.sites) values += lora_.Ranks(site) + AdapterRoom::kAlignment;
  return values * value_ + (part.pair_flops > 0 ? model_.num_heads * kFloat : 0) +
         kFloat * part.state / (kernels::kLeastDeltaSteps * kernels::kDeltaChunk);
}

double Footprint::LayerActivations() const {
  std::vector<double> layers(model_.layers.size());
  for (const PartShape& part : parts_) layers[part.layer] += Kept(part);
  return std::ranges::max(layers);
}

double Footprint::LayerForward() const {
  return LayerActivations() + value_ * std::ranges::max(parts_, {}, &PartShape::forward).forward;
}

double Footprint::DeltaScratch(bool training) const {
  if (!model_.is_recurrent()) return 0;
  const DeltaNetConfig& delta = model_.delta_net;
  const bool fused =
      process_.gpu && !twins_ && value_ == 2 &&
      kernels::FitsDeltaKernels(delta.value_heads, delta.key_dim, delta.value_dim, delta.history);
  const double chunks = kernels::DeltaSlabChunks(process_.gpu, fused);
  const double row =
      delta.value_heads * std::max({delta.key_dim, delta.value_dim, kernels::kDeltaChunk});
  if (fused) {
    const double runs = chunks / kernels::kLeastDeltaSteps;
    return chunks * value_ * kernels::kDeltaChunk * row * (training ? 13.6 : 4.6) +
           runs * state_ * (training ? 2.1 : 1.1);
  }
  return chunks *
         (kFloat * kernels::kDeltaChunk * row * (training ? 38 : 22) + state_ * (training ? 4 : 2));
}

double Footprint::PromptStates(double tokens) const {
  // Some of a group's samples may join a micro-batch apart from the others.
  return state_ *
         (std::min(tokens / 2, MethodOf(job_).samples ? 2.0 * job_.prompts_per_step() : 0) + 1);
}

double Footprint::BatchInputs() const {
  constexpr double kIndexesAndLossTerms = 512;
  // Where layers share them: two layers' keys and values, and their gradients.
  const bool shares = model_.layers.back().kv_layer.has_value();
  // The features are held once for each image, and once joined.
  return kIndexesAndLossTerms + 2.0 * model_.ropes.size() * queries_ / model_.num_heads * kFloat +
         (rows_.largest_image() > 0 ? 2 * ImageFeatures(1) : 0) + model_.RoutingBytes() +
         (shares ? 4 * keys_ * (value_ + kFloat) : 0) +
         (model_.layer_input_size > 0 ? hidden_ * value_ : 0);
}

double Footprint::Dequantized() const {
  if (!model_.quantization) return 0;
  double most = 0;
  for (const PartShape& part : parts_) {
    for (const auto* sites : {&part.sites, &part.expert}) {
      for (const LinearSite& site : *sites) {
        const double room = AdapterRoom::Aligned(lora_.Ranks(site));
        most = std::max(most, site.weights() + room * std::max(site.inputs, site.outputs()));
      }
    }
  }
  // The second term is for the twin, and for quantising while the model loads.
  const double largest = model_.mixture.experts > 0 ? kernels::kQuantizedChunkValues : most;
  return most * value_ + 32 * std::min<double>(largest, kernels::kQuantizedChunkValues);
}

double Footprint::TwinTemporaries() const {
  return twins_ ? 8 * kFloat *
                      std::max(std::ranges::max(parts_, {}, &PartShape::widest).widest, hidden_)
                : 0;
}

double Footprint::Attention(double tokens, bool training) const {
  // A block of queries, the keys of the longest sequence, and their scores.
  const double longest = rows_.longest_prompt() + longest_completion_;
  const bool has_spans = rows_.largest_image() > 0 && model_.vision && model_.vision->is_gemma();
  const double block = std::max(kernels::kTwinBlockQueries, has_spans ? rows_.largest_image() : 0);
  const double twin =
      kFloat *
      ((training ? 6 : 4) * (block * queries_ + longest * (block * model_.num_heads + keys_)) +
       tokens * 2 * keys_);
  const double spans = has_spans ? twin + tokens * queries_ * value_ : 0;
  // A CPU's backward pass sums the queries' gradients in float32.
  if (!process_.gpu && !twins_) return spans + (training ? tokens * queries_ * kFloat : 0);
  if (twins_ || value_ == 4 || !kernels::FitsTensorCores(model_.head_dim))
    return std::max(twin, spans);
  return std::max(TensorCoreAttention(tokens, training) + spans, on_tensor_cores_ ? 0 : twin);
}

double Footprint::TensorCoreAttention(double tokens, bool training) const {
  const auto count = static_cast<int64_t>(tokens);
  const int64_t copied = kernels::kMostCopiedKeysPerToken * count;
  // With two passes there are no copies, but a second output, or a second set of gradients.
  if (!training) return std::max(copied * 2 * keys_, tokens * queries_) * value_;
  const double both = copied * 4 * keys_ * value_;
  // Flash attention first holds the keys' gradients for each query head.
  const double flash = both + copied * 2 * queries_ * value_ +
                       (tokens + kernels::MostFlashPadding(count)) * queries_ * kFloat;
  if (!process_.hopper) return flash;
  return std::max(flash, both + tokens * queries_ * value_ +
                             kernels::CudnnWorkspaceBound(count, copied, cudnn_queries_));
}

double Footprint::Loss(double tokens) const {
  const double per_logit = twins_ ? 8 * kFloat : kFloat + value_;
  const double most = kernels::LogitScratchBytes(ids_, process_.gpu);
  const double logits = std::min(tokens * ids_ * per_logit, most * (twins_ ? 1.5 : 1));
  // On a CPU the twin widens the output layer, to float32 and then to float64.
  const double widened = twins_ && !process_.gpu ? 12 * hidden_ * ids_ : 0;
  const double split = model_.whole ? 3 * kFloat * kernels::kSplitProductRows * hidden_ : 0;
  return std::max(logits + widened, split) + tokens * hidden_ * (2 * value_ + kFloat);
}

double Footprint::Scoring(double tokens) const {
  return std::max(Prefill(tokens) + PromptStates(tokens),
                  tokens * (BatchInputs() + 3 * hidden_ * value_) + Loss(tokens));
}

double Footprint::Tower() const {
  if (rows_.largest_image() == 0 || !model_.vision) return 0;
  return model_.vision->WorkBytes(rows_.largest_image(), value_, twins_) +
         2 * ImageFeatures(rows_.largest_image());
}

double Footprint::Backward(const PartShape& part, double tokens) const {
  // Dropout copies a product's input twice, at its whole width.
  const double dropout =
      lora_.dropout > 0 && !part.sites.empty()
          ? (2 * model_.shard.count + model_.shard.count / 2) * part.sites.back().inputs
          : 0;
  const double besides = part.pair_flops > 0 ? Attention(tokens, /*training=*/true)
                         : part.state > 0 ? DeltaScratch(/*training=*/true) + PromptStates(tokens)
                                          : tokens * value_ * dropout;
  double parts = 0;  // Of the sums in LoRA's own kernels.
  for (const LinearSite& site : part.sites) {
    if (!process_.gpu || !kernels::FitsLowRankKernels(lora_.rank)) continue;
    parts =
        std::max<double>(parts, kernels::LowRankScratchBytes(tokens, site.outputs(), lora_.rank));
  }
  return tokens * value_ * std::max(part.backward, part.forward) + std::max(besides, parts);
}

double Footprint::Learning(double tokens, Activations activations, int kept_layers) const {
  // The backward pass works through one part at a time, and has freed what the later ones kept.
  const int recomputed = activations == Activations::kKept ? 0 : layers_ - kept_layers;
  double again = 0, all_kept = 0, working = 0, working_again = 0;
  for (const PartShape& part : parts_) {
    const double own = tokens * Kept(part) + (part.state > 0 ? PromptStates(tokens) : 0);
    const bool is_mixer = part.type == model_.layers[part.layer].mixer;
    again = (is_mixer ? 0 : again) + own;
    if (part.layer < recomputed) {
      working_again = std::max(working_again, again + Backward(part, tokens));
    } else {
      all_kept += own;
      working = std::max(working, Backward(part, tokens));
    }
  }
  const double layer = std::max(all_kept + working, working_again) +
                       tokens * (3 * hidden_ * value_ + TwinTemporaries()) + Dequantized();
  const double inputs =
      activations == Activations::kRecomputed ? Offloaded(tokens) * recomputed / layers_ : 0;
  const double held = inputs + tokens * (3 * hidden_ * value_ + BatchInputs());
  double packing = Tower() + tokens * BatchInputs();
  if (lora_.TargetsTower() && model_.vision)
    packing +=
        model_.vision->BackwardBytes(rows_.largest_image(), value_) + tokens * hidden_ * value_;
  const double teaching = teacher_ ? teacher_->Scoring(tokens) + tokens * BatchInputs() : 0;
  // The step's log-probs under the first policy, the reference and the teacher.
  const double baselines =
      !MethodOf(job_).samples
          ? 0
          : 16.0 * job_.prompts_per_step() * job_.num_generations() * job_.max_completion_length();
  const double optimizer =
      2 * kFloat * static_cast<double>(std::min(adapter_, kernels::kOptimizerValues));
  return baselines +
         std::max({held + std::max(layer, all_kept + Loss(tokens)), packing, teaching, optimizer});
}

double Footprint::CachedToken() const {
  double bytes = 0;
  for (const PartShape& part : parts_) {
    const int dim = model_.HeadDim(part.layer);
    if (part.cached == 0) continue;
    bytes += part.cached * (HasFp8Cache(job_) ? kernels::Fp8HeadBytes(dim) / (2.0 * dim) : value_);
  }
  return bytes;
}

double Footprint::CachePages(double pages) const {
  return (pages + 1) * kernels::kPageTokens * CachedToken();
}

double Footprint::States(double slots) const {
  double values = 0;
  for (const PartShape& part : parts_) values += part.state;
  return (slots + 1) * values * kFloat;
}

double Footprint::Prefill(double tokens) const {
  // After a preemption, queries, keys and values are gathered once more.
  // FP8's codes are widened on the way, and their twin tries every step at once.
  const double widened = !HasFp8Cache(job_) ? 0 : (twins_ ? 12 : 3) * kFloat * keys_;
  const double gathered = value_ * (2 * queries_ + 4 * keys_) + widened;
  const double layer =
      tokens * (LayerForward() + 4 * hidden_ * value_ + gathered + TwinTemporaries()) +
      std::max(Attention(tokens, /*training=*/false), DeltaScratch(/*training=*/false)) +
      Dequantized();
  return tokens * BatchInputs() + std::max(layer, Tower());
}

double Footprint::DecodeStep(double rows) const {
  // The twin sorts, and sums in float64.
  const bool narrows = job_.top_k() > 0 || job_.top_p() < 1 || job_.eval().top_k() > 0 ||
                       (job_.has_eval() && job_.eval().top_p() < 1);
  const int copies = model_.whole ? (narrows ? 14 : 6) : process_.twins ? 20 : 1;
  const double logits = (ids_ + (model_.whole ? 8192 : 0)) * kFloat * copies;
  const double parts =
      process_.gpu ? 2 * kernels::kMostDecodeSplits * (queries_ + model_.num_heads) * kFloat : 0;
  const double layer =
      LayerForward() + 4 * hidden_ * value_ + parts + TwinTemporaries() + 2 * model_.RoutingBytes();
  return rows * (logits + layer) + Dequantized() +
         (twins_ ? Attention(1, /*training=*/false) + 3 * state_ : 0);
}

double Footprint::GraphInputs(double rows) const {
  const auto completion = static_cast<int64_t>(longest_completion_);
  const int pages = PaddedPages(PagesFor(rows_.longest_prompt())) +
                    (HasEpisodes(job_) ? PaddedPages(PagesFor(rows_.longest_prompt() + completion))
                                       : PagesFor(completion));
  return kMostDecodeGraphs * rows * (88 + 4 * (pages + model_.num_heads) + model_.RoutingBytes());
}

}  // namespace cohort
