#include "job/placement/cost_model.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "job/choice_settings.h"
#include "job/lora_options.h"
#include "job/methods.h"
#include "kernels/scratch.h"
#include "model/config/sharding.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// The forward pass, and a backward pass that recomputes the scores.
constexpr double kAttentionPasses = 3.5;
// The share of their specified rates that an H100 sustains.
constexpr double kSustainedFlops = 0.63;
constexpr double kSustainedBandwidth = 0.9;
// The share of a product's time that keeping it saves. Copying its result takes the rest.
constexpr double kSavedByKeeping = 0.75;
constexpr double kNvLinkBandwidth = 18e9;
// Of one lane of PCIe 3, which each generation doubles. An all-reduce through the host gets a part.
constexpr double kLaneBandwidth = 0.985e9;
constexpr double kSustainedPcie = 0.35;

// Dense bfloat16 operations of one multiprocessor in one cycle, accumulating in float32.
double FlopsPerCycle(const v1::GpuReading& gpu) {
  if (gpu.architecture() == 80) return 2048;
  if (gpu.architecture() / 10 == 9) return 4096;
  if (gpu.architecture() / 10 == 10) return 8192;
  return absl::StrContains(gpu.name(), "GeForce") ? 512 : 1024;
}

double Square(double x) { return x * x; }

// Those that one token is multiplied by. DeltaNet reads, corrects and writes its state.
double BodyWeights(const ModelConfig& model) {
  double weights = 0;
  for (const PartShape& part : PartShapes(model)) {
    for (const LinearSite& site : part.sites) weights += site.weights();
    for (const LinearSite& site : part.expert) weights += model.mixture.chosen * site.weights();
    weights +=
        3 * part.state + (part.expert.empty() ? 0 : model.mixture.experts * model.hidden_size);
  }
  return weights;
}

double RecomputedShare(const ModelConfig& model, const MemoryPlan& plan, int64_t tokens) {
  return plan.RecomputedLayers(model, tokens) / static_cast<double>(model.layers.size());
}

std::vector<int> TypicalCompletions(const v1::JobSpec& job, const v1::RowSizes& rows) {
  if (!MethodOf(job).samples) return {static_cast<int>(std::lround(rows.mean_targets()))};
  const auto& forced = job.benchmark().completion_lengths();
  if (!forced.empty()) return {forced.begin(), forced.end()};
  std::vector<int> lengths;
  for (int64_t i = 1; i <= job.num_generations(); ++i) {
    lengths.push_back(std::max<int>(1, job.max_completion_length() * i / job.num_generations()));
  }
  return lengths;
}

}  // namespace

Card NominalCard(const v1::GpuReading& gpu) {
  Card card;
  card.memory_bytes = gpu.has_free_memory_bytes() ? gpu.free_memory_bytes() : gpu.memory_bytes();
  card.hopper = gpu.architecture() / 10 == 9;
  card.flops =
      kSustainedFlops * FlopsPerCycle(gpu) * gpu.multiprocessors() * gpu.max_clock_mhz() * 1e6;
  // Memory moves data on both edges of its clock.
  card.bandwidth =
      kSustainedBandwidth * 2 * gpu.max_memory_clock_mhz() * 1e6 * gpu.memory_bus_bits() / 8;
  if (const v1::LinkReading& link = gpu.link(); link.max_generation() * link.max_width() > 0) {
    card.node_bandwidth =
        std::ldexp(kSustainedPcie * kLaneBandwidth * link.max_width(), link.max_generation() - 3);
  }
  if (gpu.active_nvlinks() > 0) card.node_bandwidth = kNvLinkBandwidth * gpu.active_nvlinks();
  // A split depends mostly on the ratio of the two, so a card that hides them counts as an A100.
  if (card.flops == 0 || card.bandwidth == 0) {
    card.flops = 200e12;
    card.bandwidth = 1.8e12;
  }
  return card;
}

double PromptSaving(const ModelConfig& model, const v1::JobSpec& job, const v1::RowSizes& rows,
                    const MemoryPlan& plan) {
  const std::vector<PrefilledSite> sites = PrefilledSites(PartShapes(model));
  double kept = 0;
  for (const PrefilledSite& site : std::views::take(sites, plan.prompt_sites))
    kept += 1.0 * site.inputs * site.outputs;
  const bool shares_features =
      model.vision && plan.image_feature_bytes > 0 && !ToLoraConfig(job.lora()).TargetsTower();
  const double tower = shares_features ? model.vision->Flops(rows.mean_image_tokens()) : 0;
  const double forward = 1 + RecomputedShare(model, plan, plan.micro_batch_tokens);
  const double passes = (forward + 1) * std::max(job.num_iterations(), 1) + (job.beta() > 0);
  const double flops = 2 * std::max(rows.mean_prompt(), 1.0);  // For each weight.
  return (kSavedByKeeping * forward * kept * flops + tower) /
         (passes * BodyWeights(model) * flops + tower);
}

CostModel::CostModel(const ModelConfig& model, const v1::JobSpec& job, const v1::RowSizes& rows,
                     const Card& card, const Efficiency& efficiency, const TeacherShape& teacher)
    : model_(model),
      job_(job),
      rows_(rows),
      lengths_{rows.mean_prompt() - rows.mean_targets(), rows.mean_image_tokens(),
               TypicalCompletions(job, rows)},
      card_(card),
      efficiency_(efficiency),
      teacher_(teacher),
      samples_(MethodOf(job).samples ? job.num_generations() : 1) {
  value_bytes_ = BytesOf(DtypeOf(job, /*has_bfloat16=*/true));
  flops_ = ShardsOf(job) * card.flops / (value_bytes_ == 4 ? card.float32_slowdown : 1);
  bandwidth_ = ShardsOf(job) * card.bandwidth;

  head_ = 1.0 * model.hidden_size * model.vocab_size;
  recomputed_ = body_ = BodyWeights(model);
  if (job.has_teacher()) {
    const ModelConfig& scorer = teacher.model ? *teacher.model : model;
    teacher_body_ = BodyWeights(scorer);
    teacher_head_ = 1.0 * scorer.hidden_size * scorer.vocab_size;
  }
  const Footprint footprint = Planner(kBoth).footprint();
  for (const PartShape& part : PartShapes(model)) {
    for (const auto* sites : {&part.sites, &part.expert}) {
      for (const LinearSite& site : *sites) {
        for (const LinearSite::Module& module : site.modules) {
          const double each = footprint.BytesPerWeight(site, module),
                       count = 1.0 * site.inputs * module.outputs;
          if (sites == &part.expert) expert_bytes_ += each * count * model.mixture.experts;
          if (sites == &part.sites) dense_bytes_ += each * count;
          if (sites == &part.sites && each < value_bytes_)
            dequantized_bytes_ += value_bytes_ * count;
        }
      }
    }
    state_bytes_ += 4 * part.state;
    pair_flops_ += part.pair_flops;
    // Nothing reads a layer's last product again, but for a norm.
    if (part.type != model.layers[part.layer].feed_forward || model.output_norms) continue;
    if (!part.sites.empty()) recomputed_ -= part.sites.back().weights();
    if (!part.expert.empty()) recomputed_ -= model.mixture.chosen * part.expert.back().weights();
  }
  if (efficiency.count_small_ops) small_ = CountSmallOps(model, ToLoraConfig(job.lora()));
  token_cache_bytes_ = ShardsOf(job) * footprint.CachedToken();
  adapter_ = static_cast<double>(footprint.adapter_values());

  const double weight = samples_ / lengths_.completions.size();
  for (const double length : lengths_.completions) {
    tokens_ += weight * length;
    own_pairs_ += weight * Square(length) / 2;
    longest_ = std::max(longest_, length);
  }
}

// Each shard runs all of the tower.
double CostModel::VisionSeconds() const {
  if (!model_.vision) return 0;
  const double attention = model_.vision->AttentionFlops(lengths_.image);
  const double products = model_.vision->Flops(lengths_.image) - attention;
  // A block moves about twice the bytes that it holds at once.
  const double moved = 2.0 * model_.vision->tower().depth *
                       model_.vision->WorkBytes(lengths_.image, value_bytes_, /*twins=*/false);
  return ShardsOf(job_) * ((products + attention / efficiency_.attention) / flops_ +
                           (efficiency_.count_small_ops ? StreamSeconds(moved) : 0));
}

std::optional<CostModel> CostModel::WithShards(int shards) const {
  if (!CheckSplits(model_, shards).ok() ||
      !CheckSplits(teacher_.model.value_or(model_), shards).ok())
    return std::nullopt;
  v1::JobSpec job = job_;
  job.set_tensor_parallel_size(shards);
  return CostModel(model_, job, rows_, card_, efficiency_, teacher_);
}

CostModel::Role CostModel::LearnerOf(Split split) {
  const bool alone = split.learners * split.shards + split.workers == 1;
  if (split.colocated) return alone ? kInTurn : kColocated;
  return split.workers > 0 ? kLearner : alone ? kBoth : kFirstOfMany;
}

MemoryPlanner CostModel::Planner(Role role, int learners) const {
  const ProcessKind process = {.learns = role != kWorker,
                               .generates = role != kLearner,
                               .colocated = role == kInTurn || role == kColocated,
                               .networked = role != kBoth && role != kInTurn,
                               .hopper = card_.hopper,
                               .learners = learners};
  return {model_, job_, rows_, process, teacher_};
}

const MemoryPlan& CostModel::PlanOf(Role role, Split split) const {
  // Their number only decides how many prompts a colocated learner keeps.
  const int learners = role == kColocated ? split.learners : 1;
  const auto [entry, is_new] = plans_.try_emplace({role, learners});
  if (is_new)
    entry->second = Planner(role, learners).Fit(card_.memory_bytes).value_or(MemoryPlan());
  return entry->second;
}

MemoryNeed CostModel::memory() const {
  return {.weights = static_cast<int64_t>(Planner(kBoth).footprint().Weights()),
          .learner = Planner(kLearner).LeastBytes(),
          .worker = Planner(kWorker).LeastBytes(),
          .both = LeastBytes({.shards = ShardsOf(job_), .colocated = true})};
}

int64_t CostModel::LeastBytes(Split split) const {
  return std::max(Planner(LearnerOf(split)).LeastBytes(), Planner(WorkerOf(split)).LeastBytes());
}

absl::Status CostModel::Fits(Split split) const {
  RETURN_IF_ERROR(Planner(LearnerOf(split)).Fit(card_.memory_bytes).status());
  return Planner(WorkerOf(split)).Fit(card_.memory_bytes).status();
}

double CostModel::SumSeconds(double tokens) const {
  const int shards = ShardsOf(job_);
  if (shards == 1) return 0;
  const double bytes = tokens * model_.hidden_size * value_bytes_ * 2 * (shards - 1) / shards;
  return 2.0 * model_.layers.size() * (efficiency_.sum_seconds + bytes / LinkBandwidth(shards));
}

double CostModel::DecodeBytes(double rows) const {
  // If the rows choose evenly.
  const MixtureConfig& mixture = model_.mixture;
  const double used = 1 - std::pow(1 - 1.0 * mixture.chosen / std::max(mixture.experts, 1), rows);
  // For many rows, a quantised matrix is written out and read again.
  const bool dequantizes = efficiency_.count_small_ops && rows > kernels::kUsualQuantizedRows;
  return head_ * value_bytes_ + dense_bytes_ + used * expert_bytes_ +
         (dequantizes ? 2 * dequantized_bytes_ : 0);
}

double CostModel::RolloutSeconds(double groups, Split split) const {
  const double prompt = lengths_.prompt;
  const double prefill = 2 * body_ * prompt / flops_ + VisionSeconds() +
                         pair_flops_ * Square(prompt) / 2 / (flops_ * efficiency_.attention) +
                         StreamSeconds(prompt * small_.forward * value_bytes_);

  // Groups that the cache or the batch cannot hold together take turns.
  const MemoryPlan& memory = PlanOf(WorkerOf(split), split);
  const double cache_tokens = std::max<int64_t>(memory.cache_pages, 1) * kernels::kPageTokens;
  const double turns =
      std::max({1.0, groups * (prompt + tokens_) / cache_tokens,
                groups * job_.num_generations() / std::max<int64_t>(memory.decode_rows, 1)});
  const double decode_steps =
      turns * (efficiency_.batch_stays_full ? tokens_ / job_.num_generations() : longest_);
  const double sampled = groups * tokens_;
  // Logits are written and read in float32.
  const double logit_bytes = efficiency_.count_small_ops ? 4.0 * model_.vocab_size : 0;
  const double weights =
      std::max(StreamSeconds(decode_steps * DecodeBytes(sampled / decode_steps) +
                             sampled * (small_.products * value_bytes_ + logit_bytes)),
               2 * (body_ + head_) * sampled / flops_);
  // A group reads its prompt's keys once for all its samples.
  const double cache = StreamSeconds(
      groups * (prompt * longest_ + own_pairs_) * token_cache_bytes_ + sampled * 2 * state_bytes_);
  const double rest = StreamSeconds(sampled * (small_.decode * value_bytes_ + logit_bytes)) +
                      decode_steps * small_.decode_launches * efficiency_.launch_seconds;
  const double sums =
      SumSeconds(groups * prompt) + decode_steps * SumSeconds(groups * tokens_ / decode_steps);
  return groups * prefill + weights + cache + rest + sums;
}

double CostModel::LearnSeconds(Split split) const {
  // The busiest rank's share. A group that is split by sample repeats its prompt.
  const double prompt = lengths_.prompt;
  const double groups = std::ceil(job_.prompts_per_step() * samples_ / split.learners) / samples_;
  const double prompts = std::ceil(groups), completion = groups * tokens_;
  const double tokens = prompts * prompt + completion;

  const MemoryPlan& memory = PlanOf(LearnerOf(split), split);
  const double recomputed = RecomputedShare(
      model_, memory, std::min(memory.micro_batch_tokens, static_cast<int64_t>(tokens)));
  // Frozen weights need no gradient, so the backward pass costs one forward pass.
  const double iterations = std::max(1, job_.num_iterations());
  const double reference = job_.beta() > 0 ? 1 : 0;
  const double extra = iterations * recomputed + reference;
  const double passes = 2 * iterations + extra;

  const double scored = completion * (2 * iterations + reference);
  const double body = body_ * (2 * iterations + reference) + recomputed_ * iterations * recomputed;
  const double towers = ToLoraConfig(job_.lora()).TargetsTower() ? 4 * iterations : 1;
  // A learner that sampled a prompt itself has some of its work already.
  const bool has_sampled = split.workers == 0 && (split.colocated || split.learners == 1);
  const double saved = efficiency_.count_small_ops && has_sampled && MethodOf(job_).samples
                           ? PromptSaving(model_, job_, rows_, memory)
                           : 0;
  const double dense =
      (1 - saved) * prompts * (2 * body * prompt / flops_ + towers * VisionSeconds()) +
      2 * ((body + teacher_head_) * completion + head_ * scored + teacher_body_ * tokens) / flops_;
  const double pairs = prompts * Square(prompt) / 2 + completion * prompt + groups * own_pairs_;
  const double attention = pair_flops_ * pairs * (kAttentionPasses * iterations + extra);
  double seconds = dense + attention / (flops_ * efficiency_.attention) +
                   (passes + job_.has_teacher()) * SumSeconds(tokens);
  if (!efficiency_.count_small_ops) return seconds;

  const double forwards = iterations + extra + job_.has_teacher();
  const double micro_batches =
      tokens / std::max<double>(std::min<double>(memory.micro_batch_tokens, tokens), 1);
  const double launches =
      micro_batches * (forwards * small_.forward_launches + iterations * small_.backward_launches);
  // Small micro-batches wait for the experts' weights, and quantised ones are written out.
  const double experts =
      std::max(passes * micro_batches * StreamSeconds(expert_bytes_) - dense, 0.0);
  seconds += experts + launches * efficiency_.launch_seconds +
             StreamSeconds(tokens * (forwards * small_.forward + iterations * small_.backward) *
                               value_bytes_ +
                           scored / 2 * model_.vocab_size * (4 + value_bytes_) +
                           passes * micro_batches * dequantized_bytes_);
  return std::max(seconds, launches * efficiency_.host_seconds);
}

double CostModel::LinkBandwidth(int gpus) const {
  return gpus <= card_.gpus_per_node ? card_.node_bandwidth
                                     : std::min(card_.node_bandwidth, card_.network_bandwidth);
}

Prediction CostModel::Predict(Split split) const {
  const int ranks = split.learners * split.shards;
  const double adapter_bytes = 4 * adapter_;
  const bool shared = split.workers == 0;
  Prediction result;
  result.all_reduce = std::max(1, job_.num_iterations()) *
                      (adapter_bytes * 2 * (ranks - 1) / ranks / LinkBandwidth(ranks) +
                       (ranks - 1) * efficiency_.message_seconds);
  result.learn = LearnSeconds(split) + result.all_reduce;
  result.step = result.learn;
  if (!MethodOf(job_).samples) return result;
  if (split.colocated) {
    const int copies = split.learners + split.workers;
    result.rollout = RolloutSeconds(std::ceil(1.0 * job_.prompts_per_step() / copies), split);
    result.step += result.rollout;
    return result;
  }
  // Each rank sends to its own workers in turn.
  result.sync = std::ceil(1.0 * split.workers / ranks) * adapter_bytes /
                    LinkBandwidth(ranks + split.workers * split.shards) +
                split.workers * efficiency_.message_seconds;

  // max_staleness + 1 steps are under way at once. Decoding several together reads the weights
  // once for all of them, but each then takes longer to come round.
  const int under_way = job_.max_staleness() + 1;
  const int most_together = std::min(64, shared ? std::max(1, under_way - 1) : under_way);
  const double learner = result.learn + result.sync;
  result.step = std::numeric_limits<double>::infinity();
  for (int together = 1; together <= most_together; ++together) {
    const double groups =
        std::ceil(1.0 * together * job_.prompts_per_step() / std::max(1, split.workers));
    const double latency = RolloutSeconds(groups, split), rollout = latency / together;
    const double step =
        shared ? rollout + learner : std::max({learner, rollout, (latency + learner) / under_way});
    if (step < result.step) {
      result.step = step;
      result.rollout = rollout;
    }
  }
  return result;
}

}  // namespace cohort
