#include "job/memory/footprint.h"

#include <algorithm>

#include "job/lora_options.h"
#include "job/memory/decode_shapes.h"
#include "runtime/base/tuning.h"

namespace cohort {
namespace {

constexpr double kFloat = 4;

double TowerValues(const VisionConfig& vision, double text_width) {
  const double width = vision.hidden_size, inner = vision.intermediate_size;
  const double joined = width * vision.merge_size * vision.merge_size;
  const double patch = 3.0 * vision.temporal_patch_size * vision.patch_size * vision.patch_size;
  return vision.depth * (4 * width * width + 2 * width * inner + 9 * width + inner) +
         (1.0 + vision.deepstack_blocks.size()) * joined * (joined + text_width + 4) +
         width * (patch + 2.0 * vision.num_position_embeddings);
}

}  // namespace

Footprint::Footprint(const ModelConfig& model, const v1::JobSpec& job, const v1::RowSizes& rows,
                     const ProcessKind& process)
    : model_(model),
      job_(job),
      rows_(rows),
      process_(process),
      value_(job.dtype() == "float32" || (!process.gpu && job.dtype() != "bfloat16") ? 4 : 2),
      layers_(model.layers.size()),
      hidden_(model.hidden_size),
      queries_(model.num_heads * model.head_dim),
      keys_(model.num_kv_heads * model.head_dim),
      inner_(model.intermediate_size),
      longest_completion_(
          std::max(job.max_completion_length(), job.eval().max_completion_length())),
      twins_(process.twins || (!process.gpu && value_ == 2)) {
  const LoraConfig lora = ToLoraConfig(job.lora());
  if (GetTuning().fold_lora) {
    const bool learner = process.learns && lora.dropout == 0;
    room_ =
        AdapterRoom::For(model, lora, learner, process.generates && !(learner && takes_turns()));
  }
  for (const ProjectionShape& shape : ProjectionShapes(model, lora)) {
    adapter_ += std::ssize(model.layers) * shape.lora_values;
  }
}

double Footprint::Weights() const {
  const double layer = hidden_ * (2 * queries_ + 2 * keys_ + 3 * inner_ + 4) + queries_ + 2 * keys_;
  const double tables = (model_.tied_embeddings ? 1 : 2) * hidden_ * model_.vocab_size;
  const double tower = model_.vision ? TowerValues(*model_.vision, hidden_) : 0;
  return value_ * (layers_ * layer + tables + tower);
}

double Footprint::Resident() const {
  const bool has_reference = process_.learns && job_.beta() > 0 && job_.lora().has_init_from();
  const int separate = has_reference + (process_.learns && !room_.learner) +
                       (process_.generates && !room_.sampler && !room_.learner);
  const auto shapes = ProjectionShapes(model_, ToLoraConfig(job_.lora()));
  double factors = 0;
  for (int index = 0; index < kProjections; ++index) {
    const auto projection = static_cast<Projection>(index);
    const double inputs = shapes[index].inputs, outputs = shapes[index].outputs;
    factors += (outputs + room_.Below(projection)) *
                   (room_.Before(projection) + inputs + room_.After(projection)) -
               outputs * inputs;
    if (room_.sampler) factors += room_.width[index] * inputs;
    factors += separate * shapes[index].ranks * (inputs + outputs);
  }
  // The adapter, its gradient and two moments. A step of several iterations keeps the state before.
  const int flat = process_.learns ? 4 + has_reference + (job_.num_iterations() > 1 ? 3 : 0) : 0;
  return Weights() + value_ * layers_ * factors + flat * kFloat * static_cast<double>(adapter_);
}

double Footprint::ImageFeatures(double tokens) const {
  if (!model_.vision) return 0;
  return tokens * (1.0 + model_.vision->deepstack_blocks.size()) * hidden_ * value_;
}

double Footprint::LayerActivations() const {
  double low_rank = 0;
  for (const ProjectionShape& shape : ProjectionShapes(model_, ToLoraConfig(job_.lora()))) {
    low_rank += shape.ranks + AdapterRoom::kAlignment;
  }
  const double values = hidden_ * (model_.output_norms ? 6 : 4) +
                        (queries_ + 2 * keys_) * (model_.qk_norm ? 2 : 1) + queries_ + 3 * inner_ +
                        low_rank;
  return values * value_ + model_.num_heads * kFloat;
}

double Footprint::BatchInputs() const {
  constexpr double kIndexesAndLossTerms = 512;
  // The features are held once for each image, and once joined.
  return kIndexesAndLossTerms + 2.0 * model_.ropes.size() * model_.head_dim * kFloat +
         (rows_.largest_image() > 0 ? 2 * ImageFeatures(1) : 0);
}

double Footprint::TwinTemporaries() const {
  return twins_ ? kFloat * std::max({10 * inner_, 8 * queries_, 8 * hidden_}) : 0;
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

double Footprint::Tower() const {
  if (rows_.largest_image() == 0 || !model_.vision) return 0;
  const VisionConfig& vision = *model_.vision;
  const double patches = 1.0 * rows_.largest_image() * vision.merge_size * vision.merge_size;
  const double width = vision.hidden_size, pixels = 3.0 * vision.patch_size * vision.patch_size;
  const double embedding = pixels * (2 + 2 * kFloat + 3 * value_) + width * (value_ + 2 * kFloat);
  const double block =
      value_ * (10 * width + vision.intermediate_size) + (twins_ ? 8 * width * kFloat : 0);
  return patches * std::max(embedding, block) + 2 * ImageFeatures(rows_.largest_image());
}

double Footprint::Learning(double tokens, bool recompute) const {
  const double kept = recompute ? hidden_ * value_ : LayerActivations();
  // The backward pass works through the MLP, and then through attention.
  const double mlp = tokens * value_ * (job_.lora().lora_dropout() > 0 ? 5 : 3) * inner_;
  const double attention =
      tokens * value_ * (2 * (queries_ + 2 * keys_) + queries_) + Attention(tokens, true);
  const double layer =
      tokens * ((recompute ? LayerActivations() : 0) + 3 * hidden_ * value_ + TwinTemporaries()) +
      std::max(mlp, attention);
  const double held = tokens * (layers_ * kept + 3 * hidden_ * value_ + BatchInputs());
  const double packing = Tower() + tokens * BatchInputs();
  // The step's log-probs under the first policy and under the reference.
  const double baselines =
      12.0 * job_.prompts_per_step() * job_.num_generations() * job_.max_completion_length();
  const double optimizer = 2 * kFloat * static_cast<double>(adapter_);
  return baselines + std::max({held + std::max(layer, Loss(tokens)), packing, optimizer});
}

double Footprint::CachePages(double pages) const {
  return (pages + 1) * kernels::kPageTokens * 2 * layers_ * keys_ * value_;
}

double Footprint::Prefill(double tokens) const {
  // After a preemption, queries, keys and values are gathered once more.
  const double gathered = value_ * (2 * queries_ + 4 * keys_);
  const double layer =
      tokens * (LayerActivations() + 4 * hidden_ * value_ + gathered + TwinTemporaries()) +
      Attention(tokens, /*training=*/false);
  return tokens * BatchInputs() + std::max(layer, Tower());
}

double Footprint::DecodeStep(double rows) const {
  // The twin sorts, and sums in float64.
  const double logits = model_.vocab_size * kFloat * (process_.twins ? 20 : 1);
  const double parts =
      process_.gpu ? 2 * kernels::kMostDecodeSplits * (queries_ + model_.num_heads) * kFloat : 0;
  const double layer = LayerActivations() + 4 * hidden_ * value_ + parts + TwinTemporaries();
  return rows * (logits + layer) + (twins_ ? Attention(1, /*training=*/false) : 0);
}

double Footprint::GraphInputs(double rows) const {
  const int pages = PaddedPages(PagesFor(rows_.longest_prompt())) +
                    PagesFor(static_cast<int64_t>(longest_completion_));
  return kMostDecodeGraphs * rows * (64 + 4 * pages);
}

}  // namespace cohort
