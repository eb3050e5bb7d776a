#include "job/memory/footprint.h"

#include <algorithm>

#include "job/lora_options.h"
#include "job/memory/decode_shapes.h"
#include "job/methods.h"
#include "rewards/spec/episode_spec.h"
#include "runtime/base/tuning.h"

namespace cohort {
namespace {

constexpr double kFloat = 4;

}  // namespace

Footprint::Footprint(const ModelConfig& model, const v1::JobSpec& job, const v1::RowSizes& rows,
                     const ProcessKind& process, const TeacherShape& teacher)
    : model_(AsLoaded(model, job.load_in_4bit())),
      job_(job),
      rows_(rows),
      process_(process),
      value_(job.dtype() == "float32" || (!process.gpu && job.dtype() != "bfloat16") ? 4 : 2),
      lora_(ToLoraConfig(job.lora())),
      parts_(PartShapes(model)),
      layers_(model.layers.size()),
      hidden_(model.hidden_size),
      queries_(model.num_heads * model.head_dim),
      keys_(model.num_kv_heads * model.head_dim),
      longest_completion_(
          Generates(job) ? std::max(job.max_completion_length(), job.eval().max_completion_length())
                         : 0),
      twins_(process.twins || (!process.gpu && value_ == 2)) {
  if (GetTuning().fold_lora && !model_.quantization) {
    const bool learner = process.learns && lora_.dropout == 0;
    room_ =
        AdapterRoom::For(model, lora_, learner, process.generates && !(learner && takes_turns()));
  }
  for (const LinearSite& site : LinearSites(model)) adapter_ += lora_.Values(site);
  if (!process.learns) return;
  if (teacher.model) teacher_ = std::make_shared<Footprint>(*teacher.model, job, rows, process);
  if (!teacher.adapter) return;
  for (const LinearSite& site : LinearSites(teacher.model.value_or(model))) {
    teacher_adapter_bytes_ +=
        value_ * teacher.adapter->Ranks(site) * (site.inputs + site.outputs()) +
        kFloat * static_cast<double>(teacher.adapter->Values(site));
  }
}

double Footprint::Weights() const {
  double layers = 0, matrices = 0;
  for (const PartShape& part : parts_) {
    layers += part.other_weights + 2 * hidden_;
    for (const LinearSite& site : part.sites) {
      for (const LinearSite::Module& module : site.modules) {
        const double each = model_.quantization ? model_.quantization->BytesPerWeight(
                                                      site.parent + module.name, site.inputs)
                                                : 0;
        matrices += (each > 0 ? each : value_) * site.inputs * module.outputs;
      }
    }
  }
  const double tables = (model_.tied_embeddings ? 1 : 2) * hidden_ * model_.vocab_size;
  const double tower = model_.vision ? model_.vision->Weights() : 0;
  return matrices + value_ * (layers + tables + tower) + (teacher_ ? teacher_->Weights() : 0);
}

double Footprint::Resident() const {
  const bool has_reference = process_.learns && job_.beta() > 0 && job_.lora().has_init_from();
  const int separate = has_reference + (process_.learns && !room_.learner) +
                       (process_.generates && !room_.sampler && !room_.learner);
  const std::vector<LinearSite> sites = LinearSites(model_);
  double factors = 0;
  for (int index = 0; index < std::ssize(sites); ++index) {
    const double inputs = sites[index].inputs, outputs = sites[index].outputs();
    factors +=
        (outputs + room_.Below(index)) * (room_.Before(index) + inputs + room_.After(index)) -
        outputs * inputs;
    if (room_.sampler) factors += room_.Width(index) * inputs;
    factors += separate * lora_.Ranks(sites[index]) * (inputs + outputs);
  }
  // The adapter, its gradient and two moments. A step of several iterations keeps the state before.
  const int flat = process_.learns ? 4 + has_reference + (job_.num_iterations() > 1 ? 3 : 0) : 0;
  return Weights() + teacher_adapter_bytes_ + value_ * factors +
         flat * kFloat * static_cast<double>(adapter_);
}

double Footprint::ImageFeatures(double tokens) const {
  if (!model_.vision) return 0;
  return tokens * model_.vision->features() * hidden_ * value_;
}

double Footprint::Kept(const PartShape& part) const {
  double values = hidden_ * (model_.output_norms ? 3 : 2) + part.kept;
  for (const LinearSite& site : part.sites) values += lora_.Ranks(site) + AdapterRoom::kAlignment;
  return values * value_ + (part.pair_flops > 0 ? model_.num_heads * kFloat : 0);
}

double Footprint::LayerActivations() const {
  double most = 0;
  for (size_t i = 0; i < parts_.size(); i += 2)
    most = std::max(most, Kept(parts_[i]) + Kept(parts_[i + 1]));
  return most;
}

double Footprint::BatchInputs() const {
  constexpr double kIndexesAndLossTerms = 512;
  // The features are held once for each image, and once joined.
  return kIndexesAndLossTerms + 2.0 * model_.ropes.size() * model_.head_dim * kFloat +
         (rows_.largest_image() > 0 ? 2 * ImageFeatures(1) : 0);
}

double Footprint::Dequantized() const {
  if (!model_.quantization) return 0;
  double most = 0;
  for (const PartShape& part : parts_) {
    for (const LinearSite& site : part.sites)
      most = std::max(most, 1.0 * site.inputs * site.outputs());
  }
  // The second term is for the twin, and for quantising while the model loads.
  return most * value_ + 32 * std::min<double>(most, kernels::kQuantizedChunkValues);
}

double Footprint::TwinTemporaries() const {
  return twins_ ? 8 * kFloat *
                      std::max(std::ranges::max(parts_, {}, &PartShape::widest).widest, hidden_)
                : 0;
}

double Footprint::Attention(double tokens, bool training) const {
  if (!process_.gpu || twins_ || value_ == 4 || !kernels::FitsTensorCores(model_.head_dim)) {
    // A block of scores against the longest sequence, whose keys are repeated for each head.
    const double longest = rows_.longest_prompt() + longest_completion_;
    const double scores = kernels::kTwinBlockQueries * model_.num_heads;
    return kFloat * ((training ? 6 : 4) * longest * (scores + queries_) + tokens * 2 * keys_);
  }
  const auto count = static_cast<int64_t>(tokens);
  const double flash_keys = kernels::kMostFlashKeysPerToken * tokens;
  if (!training) return flash_keys * 2 * keys_ * value_;
  // The keys' copies and their gradients, which flash attention first holds for each query head.
  const double flash = flash_keys * (4 * keys_ + 2 * queries_) * value_ +
                       (tokens + kernels::MostFlashPadding(count)) * queries_ * kFloat;
  if (!process_.hopper) return flash;
  const double cudnn = kernels::kMostCudnnKeysPerToken * tokens * 4 * keys_ * value_ +
                       kernels::MostCudnnWorkspaceBytes(count, static_cast<int64_t>(queries_));
  return std::max(flash, cudnn);
}

double Footprint::Loss(double tokens) const {
  const double per_logit = twins_ ? 8 * kFloat : kFloat + value_;
  const double most = kernels::LogitScratchBytes(model_.vocab_size, process_.gpu);
  const double logits = std::min(tokens * model_.vocab_size * per_logit, most * (twins_ ? 1.5 : 1));
  // On a CPU the twin widens the output layer, to float32 and then to float64.
  const double widened = twins_ && !process_.gpu ? 12 * hidden_ * model_.vocab_size : 0;
  return logits + widened + tokens * hidden_ * (2 * value_ + kFloat);
}

double Footprint::Scoring(double tokens) const {
  return std::max(Prefill(tokens), tokens * (BatchInputs() + 3 * hidden_ * value_) + Loss(tokens));
}

double Footprint::Tower() const {
  if (rows_.largest_image() == 0 || !model_.vision) return 0;
  return model_.vision->WorkBytes(rows_.largest_image(), value_, twins_) +
         2 * ImageFeatures(rows_.largest_image());
}

double Footprint::Learning(double tokens, bool recompute) const {
  const double kept = recompute ? hidden_ * value_ : LayerActivations();
  // The backward pass works through one part at a time. Dropout copies a product's input twice.
  double backward = 0;
  for (const PartShape& part : parts_) {
    const double besides = part.pair_flops > 0 ? Attention(tokens, /*training=*/true)
                           : lora_.dropout > 0 ? tokens * value_ * 2 * part.sites.back().inputs
                                               : 0;
    backward = std::max(backward, tokens * value_ * part.backward + besides);
  }
  const double layer =
      tokens * ((recompute ? LayerActivations() : 0) + 3 * hidden_ * value_ + TwinTemporaries()) +
      backward + Dequantized();
  const double held = tokens * (layers_ * kept + 3 * hidden_ * value_ + BatchInputs());
  const double packing = Tower() + tokens * BatchInputs();
  const double teaching = teacher_ ? teacher_->Scoring(tokens) + tokens * BatchInputs() : 0;
  // The step's log-probs under the first policy, the reference and the teacher.
  const double baselines =
      !MethodOf(job_).samples
          ? 0
          : 16.0 * job_.prompts_per_step() * job_.num_generations() * job_.max_completion_length();
  const double optimizer = 2 * kFloat * static_cast<double>(adapter_);
  return baselines + std::max({held + std::max(layer, Loss(tokens)), packing, teaching, optimizer});
}

double Footprint::CachePages(double pages) const {
  double cached = 0;
  for (const PartShape& part : parts_) cached += part.cached;
  return (pages + 1) * kernels::kPageTokens * cached * value_;
}

double Footprint::Prefill(double tokens) const {
  // After a preemption, queries, keys and values are gathered once more.
  const double gathered = value_ * (2 * queries_ + 4 * keys_);
  const double layer =
      tokens * (LayerActivations() + 4 * hidden_ * value_ + gathered + TwinTemporaries()) +
      Attention(tokens, /*training=*/false) + Dequantized();
  return tokens * BatchInputs() + std::max(layer, Tower());
}

double Footprint::DecodeStep(double rows) const {
  // The twin sorts, and sums in float64.
  const double logits = model_.vocab_size * kFloat * (process_.twins ? 20 : 1);
  const double parts =
      process_.gpu ? 2 * kernels::kMostDecodeSplits * (queries_ + model_.num_heads) * kFloat : 0;
  const double layer = LayerActivations() + 4 * hidden_ * value_ + parts + TwinTemporaries();
  return rows * (logits + layer) + Dequantized() + (twins_ ? Attention(1, /*training=*/false) : 0);
}

double Footprint::GraphInputs(double rows) const {
  const auto completion = static_cast<int64_t>(longest_completion_);
  const int pages = PaddedPages(PagesFor(rows_.longest_prompt())) +
                    (HasEpisodes(job_) ? PaddedPages(PagesFor(rows_.longest_prompt() + completion))
                                       : PagesFor(completion));
  return kMostDecodeGraphs * rows * (80 + 4 * pages);
}

}  // namespace cohort
