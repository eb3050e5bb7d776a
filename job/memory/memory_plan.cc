#include "job/memory/memory_plan.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <ranges>

#include "job/choice_settings.h"
#include "job/memory/decode_shapes.h"
#include "job/methods.h"
#include "kernels/fp8.h"
#include "rewards/spec/episode_spec.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

constexpr int64_t kMiB = 1 << 20;

// These five are estimates, which no card has confirmed.
constexpr int64_t kLibraryBytes = 512 * kMiB;
constexpr int64_t kLearnerNcclBytes = 640 * kMiB;
constexpr int64_t kWorkerNcclBytes = 256 * kMiB;
constexpr int64_t kShardNcclBytes = 512 * kMiB;
constexpr int64_t kFurtherLinkBytes = 128 * kMiB;

// Of what the first job could grow into, at most this is left for those that may join it.
constexpr double kShareForOthers = 0.3;

// cuBLAS's workspace for each stream, and the unused ends of the allocator's segments.
constexpr double kAllocatorBytes = 256 * kMiB;
// Tensors that come and go leave gaps.
constexpr double kWithGaps = 1.15;

// Beyond these sizes, matrix products get no faster.
int64_t PlentyOfTokens(const ProcessKind& process) { return process.gpu ? 16384 : 2048; }
constexpr int64_t kPlentyOfCpuRows = 64;
constexpr int64_t kRowsForEvaluation = 64;
// With fewer inputs, an H100 computes a product as fast as it copies the result out and back.
constexpr int kFewestInputsToKeep = 1024;

std::optional<MemoryPlan> EngineAmong(const std::vector<MemoryPlan>& plans) {
  const auto found =
      std::ranges::find_if(plans, [](const MemoryPlan& plan) { return plan.decode_rows > 0; });
  return found == plans.end() ? std::nullopt : std::optional(*found);
}

ProcessKind ForJob(ProcessKind process, const v1::JobSpec& job, const Sharing& sharing) {
  process.generates &= Generates(job);
  process.has_room &= sharing.others.empty();
  if (const auto engine = EngineAmong(sharing.others)) process.in_turns = engine->takes_turns;
  return process;
}

// What episodes add to the rows: longer prompts, and images of any size.
v1::RowSizes WithEpisodes(v1::RowSizes rows, const v1::JobSpec& job, const ModelConfig& model) {
  if (!HasEpisodes(job) || !Generates(job)) return rows;
  int prompt = rows.longest_prompt();
  if (HasOpenPrompts(job)) prompt = std::max(prompt, LongestEpisodePrompt(job, prompt));
  if (model.max_positions > 0) prompt = std::min(prompt, model.max_positions);
  // The part that a group shares may end anywhere in a page.
  rows.set_longest_prompt(prompt + kernels::kPageTokens);
  if (!model.vision) return rows;
  const int all =
      prompt + std::max(job.max_completion_length(), job.eval().max_completion_length());
  const int64_t image =
      job.has_max_pixels() ? model.vision->MostTokens({0, job.max_pixels()}) : all;
  rows.set_largest_image(std::max<int64_t>(rows.largest_image(), std::min<int64_t>(image, all)));
  rows.set_most_image_tokens(all);
  return rows;
}

// Of those that a learner computes. Under sft, a row's size includes its answers.
int64_t LongestLearnedCompletion(const v1::JobSpec& job) {
  if (!MethodOf(job).samples) return 0;
  return std::max(job.max_completion_length(),
                  HasHeldOutLoss(job) ? job.eval().max_completion_length() : 0);
}

int64_t StepTokens(const v1::JobSpec& job, const v1::RowSizes& rows) {
  const int64_t tokens =
      job.prompts_per_step() *
      (rows.longest_prompt() + job.num_generations() * LongestLearnedCompletion(job));
  // A batch of held-out rows may be larger, or one with several sequences for a row or an episode.
  return HasHeldOutLoss(job) || HasEpisodes(job)
             ? std::max<int64_t>(tokens, job.micro_batch_tokens())
             : tokens;
}

absl::Status CheckFp8Heads(const ModelConfig& model) {
  for (const PartShape& part : PartShapes(model)) {
    const int dim = model.HeadDim(part.layer);
    if (part.cached == 0 || dim % kernels::kFp8HeadMultiple == 0) continue;
    return InputError("kv_cache_dtype is fp8, which needs heads whose size is a multiple of ",
                      kernels::kFp8HeadMultiple, ", but this model's have ", dim, ". Remove it.");
  }
  return absl::OkStatus();
}

}  // namespace

int64_t BytesBesideTensors(const ProcessKind& process, int shards) {
  if (!process.gpu) return 0;
  const int64_t nccl = process.learns ? kLearnerNcclBytes : kWorkerNcclBytes;
  return kGpuContextBytes + kLibraryBytes + (process.networked ? nccl : 0) +
         (shards > 1 ? kShardNcclBytes : 0);
}

int64_t ShortestKeptPrefix(const ProcessKind& process) { return process.gpu ? 512 : 32; }

void MemoryParts::Add(const MemoryParts& other) {
  own += other.own;
  using Parts = MemoryParts;
  for (const auto part : {&Parts::weights, &Parts::image_features, &Parts::learning, &Parts::cache,
                          &Parts::sampling, &Parts::graphs})
    this->*part = std::max(this->*part, other.*part);
}

double MemoryParts::Total(bool in_turns) const {
  const double generating = cache + sampling;
  return own + weights + image_features + graphs +
         (in_turns ? std::max(learning, generating) : learning + generating);
}

int MemoryPlan::RecomputedLayers(const ModelConfig& model, int64_t tokens) const {
  if (tokens <= most_kept_tokens) return 0;
  const auto kept =
      std::ranges::count_if(partly_kept_tokens, [&](int64_t most) { return tokens <= most; });
  return static_cast<int>(std::ssize(model.layers) - kept);
}

MemoryPlanner::MemoryPlanner(const ModelConfig& model, const v1::JobSpec& job,
                             const v1::RowSizes& rows, const ProcessKind& process,
                             const TeacherShape& teacher, bool trains, Sharing sharing)
    : model_(model),
      job_(job),
      given_rows_(rows),
      rows_(WithEpisodes(rows, job, model)),
      sharing_(std::move(sharing)),
      engine_(EngineAmong(sharing_.others)),
      process_(ForJob(process, job, sharing_)),
      teacher_(teacher),
      trains_((trains || HasHeldOutLoss(job)) && process.learns),
      footprint_(model, job, rows_, process_, teacher),
      longest_sample_(rows_.longest_prompt() + LongestLearnedCompletion(job)),
      step_tokens_(StepTokens(job, rows_)),
      longest_completion_(
          std::max(job.max_completion_length(), job.eval().max_completion_length())),
      groups_(int64_t{job.prompts_per_step()} *
              (footprint_.takes_turns() ? 1 : job.max_staleness() + 1)) {}

MemoryPlan MemoryPlanner::Least() const {
  MemoryPlan plan{.room = footprint_.room(),
                  .takes_turns = engine_ ? engine_->takes_turns : footprint_.takes_turns(),
                  .fp8_cache = HasFp8Cache(job_),
                  .joined = !sharing_.others.empty(),
                  .most_jobs = sharing_.most_jobs};
  if (plan.joined) {
    plan.room = sharing_.others[0].room;
    plan.image_feature_bytes = sharing_.others[0].image_feature_bytes;
  }
  if (trains_) {
    plan.offloads = process_.gpu && !plan.joined;
    plan.micro_batch_tokens = std::max(job_.micro_batch_tokens(), 1);
    if (job_.has_gradient_checkpointing() && !job_.gradient_checkpointing()) {
      plan.most_kept_tokens = LargestMicroBatch(plan);
    }
  }
  if (process_.generates && engine_) {
    plan.decode_rows = engine_->decode_rows;
    plan.cache_pages = engine_->cache_pages;
    plan.prefill_tokens = engine_->prefill_tokens;
  } else if (process_.generates) {
    plan.decode_rows = std::max(job_.max_decode_batch(), 1);
    plan.cache_pages = job_.kv_cache_tokens() > 0
                           ? PagesFor(job_.kv_cache_tokens())
                           : PagesFor(rows_.longest_prompt()) + PagesFor(longest_completion_);
    plan.prefill_tokens = 1;
  }
  return plan;
}

// One for each row, and one for each of their groups' prompts.
int64_t MemoryPlanner::StateSlots(const MemoryPlan& plan) const {
  if (!model_.is_recurrent() || !process_.generates) return 0;
  if (engine_) return engine_->state_slots;
  const int64_t samples = std::max(MethodOf(job_).samples ? job_.num_generations() : 1, 1);
  return plan.decode_rows + (plan.decode_rows + samples - 1) / samples;
}

int64_t MemoryPlanner::LargestMicroBatch(const MemoryPlan& plan) const {
  return std::max(longest_sample_, std::min(plan.micro_batch_tokens, step_tokens_));
}

double MemoryPlanner::GraphBytes(const MemoryPlan& plan) const {
  if (!process_.generates || !process_.gpu || process_.twins) return 0;
  const int rows = PaddedRows(static_cast<int>(plan.decode_rows));
  return kWithGaps * footprint_.DecodeStep(rows) + footprint_.GraphInputs(rows);
}

MemoryParts MemoryPlanner::Parts(const MemoryPlan& plan) const {
  MemoryParts parts = {.weights = footprint_.Weights() + footprint_.Room(),
                       .image_features = kWithGaps * plan.image_feature_bytes,
                       .graphs = GraphBytes(plan)};
  parts.own = footprint_.Resident() - parts.weights +
              footprint_.PromptProducts(plan.prompt_tokens, plan.prompt_sites);
  if (plan.joined) {
    parts.weights = sharing_.others[0].parts.weights;
    if (process_.gpu && process_.networked) parts.own += kFurtherLinkBytes;
  }
  if (trains_) {
    using enum Footprint::Activations;
    const int64_t largest = LargestMicroBatch(plan);
    parts.learning = footprint_.Learning(plan.most_kept_tokens, kKept);
    if (largest > plan.most_kept_tokens) {
      parts.learning = std::max(
          parts.learning, footprint_.Learning(largest, plan.offloads ? kOffloaded : kRecomputed));
    }
    parts.learning *= kWithGaps;
  }
  if (process_.generates) {
    // The last prefill of a step may begin just within the budget.
    const double prefill =
        footprint_.Prefill(plan.prefill_tokens + rows_.longest_prompt() + longest_completion_);
    const double decode = footprint_.DecodeStep(PaddedRows(static_cast<int>(plan.decode_rows)));
    parts.own += footprint_.ArrivingAdapters();
    parts.cache = footprint_.CachePages(plan.cache_pages) + footprint_.States(StateSlots(plan));
    parts.sampling = kWithGaps * std::max(prefill, decode);
  }
  return parts;
}

double MemoryPlanner::TensorBytes(const MemoryPlan& plan) const {
  MemoryParts all = Parts(plan);
  for (const MemoryPlan& other : sharing_.others) all.Add(other.parts);
  // One job's optimizer may step while another decodes.
  if (plan.joined && plan.takes_turns) all.own += 2 * sizeof(float) * kernels::kOptimizerValues;
  return all.Total(plan.takes_turns) + (process_.gpu ? kAllocatorBytes : 0);
}

double MemoryPlanner::BytesToJoin() const {
  MemoryPlan least = Least();
  least.parts = Parts(least);
  const MemoryPlanner next(model_, job_, given_rows_, process_, teacher_, trains_, {2, {least}});
  return next.Parts(next.Least()).own + 2 * sizeof(float) * kernels::kOptimizerValues;
}

int64_t MemoryPlanner::LeastBytes() const {
  return static_cast<int64_t>(TensorBytes(Least())) + 1 +
         BytesBesideTensors(process_, ShardsOf(job_));
}

void MemoryPlanner::Grow(MemoryPlan& plan, int64_t MemoryPlan::* size, int64_t wanted,
                         double budget, double share) const {
  const double before = TensorBytes(plan);
  const double limit = before + share * (budget - before);
  int64_t fits = plan.*size;
  for (int64_t most = wanted; fits < most;) {
    plan.*size = most - (most - fits) / 2;
    if (TensorBytes(plan) <= limit) {
      fits = plan.*size;
    } else {
      most = plan.*size - 1;
    }
  }
  plan.*size = fits;
}

void MemoryPlanner::GrowMicroBatch(MemoryPlan& plan, double budget) const {
  const bool given = job_.micro_batch_tokens() > 0;
  const int64_t wanted =
      std::min(given ? job_.micro_batch_tokens() : PlentyOfTokens(process_), step_tokens_);
  if (!job_.gradient_checkpointing()) {
    Grow(plan, &MemoryPlan::most_kept_tokens, std::max(wanted, longest_sample_), budget, 1);
  }
  if (given) return;
  // Recomputing costs about a third more. That is worse than small micro-batches, unless they are
  // too small for the products, or would spend as much on repeating their prompts.
  const int64_t kept = plan.most_kept_tokens;
  const int64_t group = step_tokens_ / job_.prompts_per_step();
  const int64_t repeats_little = std::min<int64_t>(group, std::ceil(3 * rows_.mean_prompt()));
  const int64_t enough = std::min(wanted, std::max(PlentyOfTokens(process_) / 8, repeats_little));
  if (kept >= enough || (job_.has_gradient_checkpointing() && !job_.gradient_checkpointing())) {
    plan.micro_batch_tokens = std::min(kept, wanted);
    return;
  }
  // The smallest that is enough keeps the most layers. A few layers do not pay for splitting
  // groups, or for reading all experts more often.
  const bool small_is_free = group <= enough && model_.mixture.experts == 0;
  const bool keeps_layers = !job_.gradient_checkpointing() && (small_is_free || 4 * kept >= enough);
  Grow(plan, &MemoryPlan::micro_batch_tokens, keeps_layers ? enough : wanted, budget, 1);
}

std::vector<int64_t> MemoryPlanner::PartlyKeptTokens(const MemoryPlan& plan) const {
  std::vector<int64_t> all;
  int64_t most = LargestMicroBatch(plan);
  if (!trains_ || plan.offloads || job_.gradient_checkpointing() || most <= plan.most_kept_tokens)
    return all;
  for (int layers = 1; layers < std::ssize(model_.layers); ++layers) {
    const auto fits = [&](int64_t tokens) {
      return kWithGaps * footprint_.Learning(tokens, Footprint::Activations::kRecomputed, layers) <=
             plan.parts.learning;
    };
    const auto sizes = std::views::iota(int64_t{1}, most + 1);
    most = std::ranges::partition_point(sizes, fits) - sizes.begin();
    all.push_back(most);
  }
  return all;
}

int64_t MemoryPlanner::UsefulPromptSites() const {
  // With dropout or experts, the learner's pass over a prompt may differ from the sampler's. Where
  // jobs may join, what this one took would be lost to them.
  const bool may_keep = trains_ && footprint_.takes_turns() && job_.lora().lora_dropout() == 0 &&
                        model_.mixture.experts == 0 && sharing_.most_jobs == 1;
  if (!may_keep || rows_.mean_prompt() <= static_cast<double>(ShortestKeptPrefix(process_)))
    return 0;
  const int fewest = process_.gpu ? kFewestInputsToKeep : 0;
  return std::ranges::count_if(footprint_.prefilled_sites(),
                               [&](const PrefilledSite& site) { return site.inputs >= fewest; });
}

void MemoryPlanner::GrowPromptCache(MemoryPlan& plan, double budget) const {
  const int64_t sites = UsefulPromptSites();
  if (sites == 0) return;
  const auto mean = static_cast<int64_t>(rows_.mean_prompt());
  const int64_t prompts = (job_.prompts_per_step() + process_.learners - 1) / process_.learners;
  // A step's prompts may be longer than the mean.
  plan.prompt_tokens = prompts * std::min<int64_t>(mean + mean / 4 + 1, rows_.longest_prompt());

  // A host's memory is not the job's alone.
  if (!process_.gpu) return Grow(plan, &MemoryPlan::prompt_sites, sites, budget, 0.2);

  // A micro-batch that holds whole groups and keeps the products busy gains little from more. The
  // prompts may have as much of the rest as their share of the tokens.
  const int64_t group = mean + job_.num_generations() * job_.max_completion_length();
  const int64_t enough = std::max({PlentyOfTokens(process_) / 4, group, 4 * mean, longest_sample_});
  if (job_.micro_batch_tokens() == 0 && plan.micro_batch_tokens > enough) {
    plan.most_kept_tokens = plan.most_kept_tokens >= plan.micro_batch_tokens ? enough : 0;
    plan.micro_batch_tokens = enough;
    Grow(plan, &MemoryPlan::prompt_sites, sites, budget, 1.0 * mean / group);
    GrowMicroBatch(plan, budget);
  }
  Grow(plan, &MemoryPlan::prompt_sites, sites, budget, 1);
}

// Room for a full batch, and for the longest prompt besides.
int64_t MemoryPlanner::UsefulPages(int64_t rows, int64_t groups) const {
  const int64_t prompts = job_.has_eval() ? rows : std::min(groups, rows);
  const auto typical = HasOpenPrompts(job_)
                           ? rows_.longest_prompt()
                           : std::min<int64_t>(2 * rows_.mean_prompt() + 1, rows_.longest_prompt());
  // A CPU's rows are only sampled, and its pages cost nothing until they are used.
  const int longest = process_.gpu ? rows_.longest_prompt()
                                   : std::max(rows_.longest_prompt(), model_.max_positions);
  return rows * (PagesFor(longest_completion_) + 1) + prompts * PagesFor(typical) +
         PagesFor(longest);
}

std::string MemoryPlanner::Remedy(int64_t bytes) const {
  const auto fits_with = [&](const std::function<void(v1::JobSpec&, v1::RowSizes&)>& change) {
    v1::JobSpec job = job_;
    v1::RowSizes rows = given_rows_;
    change(job, rows);
    return MemoryPlanner(model_, job, rows, process_, teacher_, trains_).LeastBytes() <= bytes;
  };
  using Job = v1::JobSpec;
  const std::pair<const char*, void (*)(Job&)> single_changes[] = {
      {"Lower kv_cache_tokens", [](Job& job) { job.set_kv_cache_tokens(0); }},
      {"Lower max_decode_batch", [](Job& job) { job.set_max_decode_batch(0); }},
      {"Lower micro_batch_tokens", [](Job& job) { job.set_micro_batch_tokens(0); }},
      {"Remove gradient_checkpointing: false",
       [](Job& job) { job.clear_gradient_checkpointing(); }},
      {"Set max_staleness to 0, so that generating and learning use the memory in turn",
       [](Job& job) { job.set_max_staleness(0); }},
      {"Set dtype to bfloat16", [](Job& job) { job.set_dtype("bfloat16"); }}};
  for (const auto& [remedy, change] : single_changes) {
    if (fits_with([change = change](Job& job, v1::RowSizes&) { change(job); })) return remedy;
  }
  const bool weights_fit = fits_with([&](Job& job, v1::RowSizes& rows) {
    for (const auto& [remedy, change] : single_changes) change(job);
    job.set_dtype(job_.dtype());
    job.set_max_completion_length(1);
    job.clear_eval();
    job.set_max_prompt_length(1);
    job.mutable_lora()->set_r(1);
    rows.Clear();
  });
  const bool fits_in_4_bits =
      fits_with([](Job& job, v1::RowSizes&) { job.set_load_in_4bit(true); });
  if (!weights_fit) {
    if (fits_in_4_bits) return "Set load_in_4bit: true, or use a smaller model";
    if (teacher_.model && process_.learns)
      return "A learner holds the teacher too, so use a smaller teacher or a smaller model";
    return process_.gpu ? "Split the model over more GPUs with tensor_parallel_size, or use a "
                          "smaller model or a larger card"
                        : "Use a smaller model";
  }
  return absl::StrCat("Lower ", job_.kv_cache_tokens() > 0 ? "kv_cache_tokens, " : "",
                      job_.max_decode_batch() > 0 ? "max_decode_batch, " : "",
                      job_.micro_batch_tokens() > 0 ? "micro_batch_tokens, " : "",
                      Generates(job_) ? "max_completion_length, " : "",
                      rows_.largest_image() > 0 ? "max_pixels, " : "",
                      "lora.r or max_prompt_length, which allows ",
                      WithCommas(rows_.longest_prompt()), " tokens here",
                      fits_in_4_bits ? ", or set load_in_4bit: true" : "");
}

absl::Status MemoryPlanner::CheckFits(int64_t bytes) const {
  if (HasFp8Cache(job_)) RETURN_IF_ERROR(CheckFp8Heads(model_));
  const int least_pages = PagesFor(rows_.longest_prompt()) + PagesFor(longest_completion_);
  const bool cache_holds_one = !process_.generates || Least().cache_pages >= least_pages;
  if (!sharing_.others.empty() && (LeastBytes() > bytes || !cache_holds_one))
    return NoRoom("the running jobs leave too little memory");
  if (LeastBytes() > bytes) {
    const char* const who = !process_.generates ? "a learner"
                            : !process_.learns  ? "a rollout worker"
                                                : "the job";
    return InputError(who, " needs ", HumanBytes(LeastBytes()), process_.gpu ? " on a GPU" : "",
                      ", of which the weights take ",
                      HumanBytes(static_cast<int64_t>(footprint_.Weights())), ", but ",
                      HumanBytes(std::max<int64_t>(bytes, 0)), " is free. ", Remedy(bytes), ".");
  }
  if (cache_holds_one) return absl::OkStatus();
  return InputError("kv_cache_tokens is ", WithCommas(job_.kv_cache_tokens()),
                    ", but one prompt and completion need ",
                    WithCommas(int64_t{least_pages} * kernels::kPageTokens));
}

void MemoryPlanner::GrowAll(MemoryPlan& plan, double budget, int jobs) const {
  const int64_t groups = groups_ * jobs;
  const double features = footprint_.ImageFeatures(rows_.most_image_tokens());
  const int64_t prompts = process_.generates ? groups : job_.prompts_per_step();
  if (!plan.joined) {
    Grow(plan, &MemoryPlan::image_feature_bytes, static_cast<int64_t>(features) * prompts, budget,
         0.2);
  }
  const bool sizes_engine = process_.generates && !engine_;
  const bool sizes_cache = sizes_engine && job_.kv_cache_tokens() == 0;
  if (sizes_engine) {
    int64_t rows = std::max(groups * job_.num_generations(),
                            job_.has_eval() ? kRowsForEvaluation : int64_t{1});
    rows = std::min<int64_t>(rows, process_.gpu ? PlentyOfTokens(process_) : kPlentyOfCpuRows);
    // A recurrent model's rows hold most of what its cache has.
    const double share = !model_.is_recurrent() ? 0.2 : trains_ && !plan.takes_turns ? 0.4 : 0.7;
    if (job_.max_decode_batch() == 0) Grow(plan, &MemoryPlan::decode_rows, rows, budget, share);
    Grow(plan, &MemoryPlan::prefill_tokens, process_.gpu ? 8192 : 2048, budget, 0.1);
  }
  const int64_t pages = UsefulPages(plan.decode_rows, groups);
  // Where both run at once, the cache first takes half, and in the end what the learner leaves.
  if (sizes_cache) Grow(plan, &MemoryPlan::cache_pages, pages, budget, 0.5);
  if (trains_) GrowMicroBatch(plan, budget);
  if (sizes_cache) Grow(plan, &MemoryPlan::cache_pages, pages, budget, 1);
}

absl::StatusOr<MemoryPlan> MemoryPlanner::Fit(int64_t bytes, bool keeps_prompts) const {
  RETURN_IF_ERROR(CheckFits(bytes));
  MemoryPlan plan = Least();
  auto budget = static_cast<double>(bytes - BytesBesideTensors(process_, ShardsOf(job_)));
  // Offloading is the last resort.
  plan.offloads = false;
  plan.offloads = TensorBytes(plan) > budget && process_.gpu;
  int to_come = sharing_.most_jobs - 1 - static_cast<int>(sharing_.others.size());
  if (to_come > 0) {
    const double spare = (budget - TensorBytes(plan)) * (plan.joined ? 1 : kShareForOthers);
    const double each = std::max(BytesToJoin(), 1.0);
    to_come = static_cast<int>(std::clamp<double>(spare / each, 0, to_come));
    budget -= to_come * each;
  }
  GrowAll(plan, budget, 1 + to_come);
  if (keeps_prompts) GrowPromptCache(plan, budget);
  plan.state_slots = StateSlots(plan);
  if (plan.offloads)
    plan.host_bytes = static_cast<int64_t>(footprint_.Offloaded(LargestMicroBatch(plan)));
  plan.parts = Parts(plan);
  MemoryParts all = plan.parts;
  for (const MemoryPlan& other : sharing_.others) all.Add(other.parts);
  plan.keeps_cache = !process_.gpu && all.Total(/*in_turns=*/false) <= budget;
  plan.partly_kept_tokens = PartlyKeptTokens(plan);
  plan.graph_bytes = static_cast<int64_t>(plan.parts.graphs);
  plan.tensor_bytes = static_cast<int64_t>(TensorBytes(plan));
  return plan;
}

}  // namespace cohort
