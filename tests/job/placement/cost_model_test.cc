#include "job/placement/cost_model.h"

#include "job/placement/choices.h"
#include "model/config/qwen_vl.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

using ::testing::AllOf;

constexpr int64_t kGiB = int64_t{1} << 30;
constexpr Card kH100 = {
    .memory_bytes = 79 * kGiB, .flops = 672e12, .bandwidth = 3.02e12, .node_bandwidth = 300e9};

ModelConfig Qwen3(int layers, int hidden, int intermediate, int heads) {
  ModelConfig model;
  model.vocab_size = 151936;
  model.hidden_size = hidden;
  model.intermediate_size = intermediate;
  model.num_heads = heads;
  model.num_kv_heads = 8;
  model.head_dim = 128;
  model.layers.resize(layers);
  return model;
}

ModelConfig Small() {
  ModelConfig model = Qwen3(28, 2048, 6144, 16);
  model.tied_embeddings = true;
  return model;
}

ModelConfig Large() { return Qwen3(36, 4096, 12288, 32); }

v1::JobSpec Job(int prompts, int completion, int staleness = 0) {
  v1::JobSpec job;
  job.set_prompts_per_step(prompts);
  job.set_num_generations(8);
  job.set_max_completion_length(completion);
  job.set_max_staleness(staleness);
  job.mutable_lora()->set_r(16);
  job.mutable_benchmark()->add_completion_lengths(completion);
  return job;
}

v1::RowSizes Rows(int prompt, int image = 0) {
  v1::RowSizes rows;
  rows.set_longest_prompt(prompt);
  rows.set_mean_prompt(prompt);
  rows.set_largest_image(image);
  rows.set_most_image_tokens(image);
  rows.set_mean_image_tokens(image);
  return rows;
}

// The floors are those of the `math` and `forms` benchmarks, worked out apart from this code.
TEST(CostModel, IdealKernelsReachTheFloorOfATextModel) {
  const Prediction time = CostModel(Small(), Job(32, 512), Rows(256), kH100, kIdeal).Predict({});
  EXPECT_NEAR(time.rollout, 2.14, 0.005);
  EXPECT_NEAR(time.learn, 1.49, 0.005);
  EXPECT_NEAR(time.step, 3.63, 0.01);
}

TEST(CostModel, IdealKernelsReachTheFloorOfAVisionModel) {
  ModelConfig model = Large();
  model.vision = std::make_shared<QwenVl>(TowerShape{.depth = 27,
                                                     .hidden_size = 1152,
                                                     .intermediate_size = 4304,
                                                     .merge_size = 2,
                                                     .deepstack_blocks = {8, 16, 24},
                                                     .output_size = model.hidden_size},
                                          VisionFamily::TokenIds());
  const Prediction time = CostModel(model, Job(8, 128), Rows(1024, 950), kH100, kIdeal).Predict({});
  EXPECT_NEAR(time.rollout, 0.95, 0.005);
  EXPECT_NEAR(time.learn, 0.81, 0.005);
}

TEST(CostModel, CountsParametersAsPublished) {
  const CostModel plan(Large(), Job(8, 128), Rows(100), kH100);
  EXPECT_NEAR(plan.memory().weights / 2.0, 8.19e9, 0.01e9);  // Qwen3-8B's model card.
  EXPECT_EQ(plan.adapter_parameters(), 43'646'976);          // PEFT, rank 16 on all linear layers.
}

TEST(CostModel, KnowsAnH100FromItsSpecification) {
  v1::GpuReading gpu;
  gpu.set_architecture(90);
  gpu.set_multiprocessors(132);
  gpu.set_max_clock_mhz(1980);
  gpu.set_max_memory_clock_mhz(2619);
  gpu.set_memory_bus_bits(5120);
  EXPECT_NEAR(NominalCard(gpu).flops / kH100.flops, 1, 0.02);
  EXPECT_NEAR(NominalCard(gpu).bandwidth / kH100.bandwidth, 1, 0.02);
  EXPECT_GT(NominalCard({}).flops, 0);
}

TEST(CostModel, SaysWhatToChangeWhenAJobDoesNotFit) {
  const auto fits = [](const v1::JobSpec& job, int gib, int gpus) {
    Card card = kH100;
    card.memory_bytes = gib * kGiB;
    return Choose(CostModel(Large(), job, Rows(256), card), gpus).status();
  };
  EXPECT_OK(fits(Job(8, 512), 24, 1));
  EXPECT_THAT(
      fits(Job(8, 512), 16, 1),
      AllOf(IsInputError("15.3 GiB"), IsInputError("load_in_4bit"), IsInputError("2 GPUs")));
  EXPECT_OK(fits(Job(8, 512), 16, 2));
  EXPECT_THAT(fits(Job(8, 512), 6, 1), IsInputError("smaller"));
  EXPECT_THAT(fits(Job(8, 32768), 24, 1), IsInputError("max_completion_length"));
  // Too little to generate and learn at once, so they take turns.
  const CostModel tight(Large(), Job(8, 14000, 1), Rows(256), {24 * kGiB, 1e14, 1e12});
  EXPECT_THAT(tight.Fits({}), IsInputError("max_staleness to 0"));
  EXPECT_TRUE(Choose(tight, 1)->choice.split.colocated);
  v1::JobSpec job = Job(8, 4096);
  EXPECT_OK(fits(job, 24, 1));
  job.set_gradient_checkpointing(false);
  EXPECT_THAT(fits(job, 24, 1), IsInputError("gradient_checkpointing"));
}

TEST(CostModel, GivesGpusToTheSideThatHasTheWork) {
  const auto apart = [](int prompt, int completion) {
    return ListChoices(CostModel(Small(), Job(64, completion, 1), Rows(prompt), kH100), 8)[1].split;
  };
  EXPECT_GT(apart(8000, 16).learners, 4);
  EXPECT_LT(apart(100, 8000).learners, 4);
  EXPECT_EQ(apart(256, 512).learners + apart(256, 512).workers, 8);
  EXPECT_EQ(Choose(CostModel(Small(), Job(8, 64), Rows(9), kH100), 1)->choice.split, (Split{1, 0}));
}

TEST(Choices, AnOnPolicyJobIsColocatedAndGainsFromASecondGpu) {
  const CostModel plan(Small(), Job(32, 512, 0), Rows(256), {24 * kGiB, 1e14, 1e12});
  const Decision two = *Choose(plan, 2);
  EXPECT_EQ(two.choice.split, (Split{2, 0, 1, true}));
  EXPECT_LT(two.choice.time.step, 0.65 * Choose(plan, 1)->choice.time.step);
  EXPECT_THAT(two.reason, testing::HasSubstr("s for 1 learner and 1 worker"));
}

TEST(Choices, OverPcieAModelIsSplitOnlyAsFarAsItMustBe) {
  const auto shards = [](const ModelConfig& model, int gib, double link) {
    const Card card = {gib * kGiB, 1e14, 1e12, link};
    return Choose(CostModel(model, Job(4, 4000), Rows(100), card), 8)->choice.split.shards;
  };
  EXPECT_EQ(shards(Large(), 48, 10e9), 1);
  EXPECT_GT(shards(Large(), 48, 300e9), 1);
  EXPECT_EQ(shards(Qwen3(64, 5120, 25600, 64), 24, 10e9), 4);
}

TEST(Choices, AGivenSizeHolds) {
  v1::JobSpec job = Job(8, 64);
  job.set_tensor_parallel_size(4);
  const CostModel plan(Small(), job, Rows(100), kH100);
  EXPECT_EQ(Choose(plan, 5)->choice.split, (Split{1, 0, 4, true}));
  EXPECT_THAT(Choose(plan, 2), IsInputError("has 2 GPUs"));
}

TEST(CostModel, ASecondGpuHelpsOnlyWhenGenerationRunsAhead) {
  const CostModel on_policy(Small(), Job(32, 512, 0), Rows(256), kH100);
  const CostModel ahead(Small(), Job(32, 512, 1), Rows(256), kH100);
  EXPECT_GT(on_policy.Predict({1, 1}).step, on_policy.Predict({}).step);
  EXPECT_LT(ahead.Predict({1, 1}).step, 0.7 * ahead.Predict({}).step);
}

TEST(CostModel, ASlowLinkMakesMoreGpusSlower) {
  Card card = kH100;
  card.network_bandwidth = 0.1e9;
  const CostModel plan(Large(), Job(8, 128, 1), Rows(256), card);
  EXPECT_GT(Choose(plan, 64)->choice.time.step, Choose(plan, 8)->choice.time.step);
}

TEST(CostModel, ASmallCacheMakesGroupsTakeTurns) {
  v1::JobSpec job = Job(32, 512);
  const double roomy = CostModel(Small(), job, Rows(256), kH100).Predict({}).rollout;
  job.set_kv_cache_tokens(20'000);
  EXPECT_GT(CostModel(Small(), job, Rows(256), kH100).Predict({}).rollout, 2 * roomy);
}

}  // namespace
}  // namespace cohort
