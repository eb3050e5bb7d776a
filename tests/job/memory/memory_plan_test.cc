#include "job/memory/memory_plan.h"

#include <random>

#include "job/memory/decode_shapes.h"
#include "runtime/base/status.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

constexpr int64_t kGiB = int64_t{1} << 30;

// Qwen3-1.7B.
const ModelConfig kModel = {.vocab_size = 151936,
                            .hidden_size = 2048,
                            .intermediate_size = 6144,
                            .num_heads = 16,
                            .num_kv_heads = 8,
                            .head_dim = 128,
                            .layers = std::vector<LayerConfig>(28),
                            .tied_embeddings = true};

v1::JobSpec Job(int prompts, int completion, int staleness) {
  v1::JobSpec job;
  job.set_prompts_per_step(prompts);
  job.set_num_generations(8);
  job.set_max_completion_length(completion);
  job.set_max_staleness(staleness);
  job.mutable_lora()->set_r(16);
  return job;
}

v1::RowSizes Prompts(int longest) {
  v1::RowSizes rows;
  rows.set_longest_prompt(longest);
  rows.set_mean_prompt(longest / 2.0);
  return rows;
}

TEST(MemoryPlan, JobsJoinWhileAllTheirPartsTogetherFit) {
  std::mt19937 random(2);
  const auto among = [&](std::vector<int> values) { return values[random() % values.size()]; };
  int joined = 0, refused = 0;
  for (int trial = 0; trial < 100; ++trial) {
    const int roles = among({1, 2, 3});
    const ProcessKind process = {.learns = roles != 2, .generates = roles != 1};
    const int64_t bytes = among({10, 24, 80}) * kGiB;
    Sharing sharing = {8};
    for (int count = 0; count < 8; ++count) {
      v1::JobSpec job = Job(among({1, 16}), among({100, 4000}), among({0, 2}));
      job.mutable_lora()->set_r(among({4, 64}));
      const auto plan =
          MemoryPlanner(kModel, job, Prompts(among({50, 3000})), process, {}, true, sharing)
              .Fit(bytes);
      if (!plan.ok()) {
        ASSERT_TRUE(count > 0 && IsNoRoom(plan.status())) << plan.status();
        ++refused;
        continue;
      }
      joined += plan->joined;
      const MemoryPlan first = sharing.others.empty() ? *plan : sharing.others[0];
      EXPECT_EQ(std::tie(plan->cache_pages, plan->decode_rows, plan->takes_turns),
                std::tie(first.cache_pages, first.decode_rows, first.takes_turns));
      sharing.others.push_back(*plan);
      MemoryParts all;
      for (const MemoryPlan& each : sharing.others) all.Add(each.parts);
      EXPECT_LE(all.Total(first.takes_turns) + BytesBesideTensors(process), bytes);
    }
  }
  EXPECT_GT(std::min(joined, refused), 100);
}

TEST(MemoryPlan, TheFirstJobLeavesRoomForSevenLikeIt) {
  Sharing sharing = {8};
  for (int count = 0; count < 8; ++count) {
    const auto plan =
        MemoryPlanner(kModel, Job(32, 512, 0), Prompts(256), {}, {}, true, sharing).Fit(24 * kGiB);
    ASSERT_OK(plan) << count;
    sharing.others.push_back(*plan);
  }
}

TEST(MemoryPlan, FitsFromItsLeastOnAndNeverExceedsWhatItIsGiven) {
  std::mt19937 random(1);
  const auto among = [&](std::vector<int> values) { return values[random() % values.size()]; };
  for (int trial = 0; trial < 300; ++trial) {
    v1::JobSpec job = Job(among({1, 8, 512}), among({1, 200, 8000}), among({0, 2}));
    if (among({0, 1})) job.set_gradient_checkpointing(among({0, 1}));
    job.set_micro_batch_tokens(among({0, 0, 5000}));
    job.set_max_decode_batch(among({0, 0, 100}));
    const v1::RowSizes rows = Prompts(among({1, 300, 20000}));
    const int roles = among({1, 2, 3});
    const ProcessKind process = {
        .learns = roles != 2, .generates = roles != 1, .networked = roles < 3};
    const MemoryPlanner planner(kModel, job, rows, process);
    ASSERT_THAT(planner.Fit(planner.LeastBytes() - 1), IsInputError("is free"));

    const int64_t bytes = planner.LeastBytes() + among({0, 1, 4, 60}) * kGiB;
    const MemoryPlan plan = planner.Fit(bytes).value();
    EXPECT_LE(plan.tensor_bytes + BytesBesideTensors(process), bytes);
    EXPECT_EQ(plan.micro_batch_tokens > 0, process.learns);
    if (process.generates) {
      EXPECT_GE(plan.cache_pages,
                PagesFor(rows.longest_prompt()) + PagesFor(job.max_completion_length()));
      EXPECT_GT(std::min(plan.decode_rows, plan.prefill_tokens), 0);
    }
    if (job.gradient_checkpointing()) {
      EXPECT_EQ(plan.most_kept_tokens, 0);
    } else if (process.learns && job.has_gradient_checkpointing()) {
      EXPECT_GE(plan.most_kept_tokens, rows.longest_prompt() + job.max_completion_length());
    }
  }
}

TEST(MemoryPlan, OnlyTheLayersThatDoNotFitAreRecomputed) {
  v1::JobSpec job = Job(8, 8000, 0);
  const auto recomputed = [&](int gib, int64_t tokens) {
    const MemoryPlanner planner(kModel, job, Prompts(100), {.generates = false});
    return planner.Fit(gib * kGiB).value().RecomputedLayers(kModel, tokens);
  };
  const int layers = static_cast<int>(kModel.layers.size());
  EXPECT_EQ(recomputed(79, 8100), 0);
  EXPECT_GT(recomputed(16, 8100), 0);
  EXPECT_LT(recomputed(16, 8100), recomputed(12, 8100));
  EXPECT_LT(recomputed(12, 6000), recomputed(12, 8100));
  EXPECT_LT(recomputed(12, 8100), layers);
  job.set_gradient_checkpointing(true);
  EXPECT_EQ(recomputed(79, 8100), layers);
}

TEST(MemoryPlan, OnPolicyEachSideGetsWhatItWouldAlone) {
  const v1::JobSpec job = Job(64, 2048, 0);
  const auto fit = [&](const ProcessKind& process) {
    return MemoryPlanner(kModel, job, Prompts(256), process).Fit(24 * kGiB).value();
  };
  const MemoryPlan both = fit({});
  EXPECT_TRUE(both.takes_turns);
  EXPECT_GT(both.cache_pages, 0.95 * fit({.learns = false}).cache_pages);
  EXPECT_GT(both.micro_batch_tokens, 0.9 * fit({.generates = false}).micro_batch_tokens);
}

TEST(MemoryPlan, PromptsAreKeptWithoutRecomputingSplittingGroupsOrShrinkingTheCache) {
  int all = 0, some = 0;
  for (const int prompt : {1200, 3000, 9000}) {
    for (const int completion : {16, 200, 2000}) {
      for (const int gib : {8, 12, 24, 40, 79}) {
        const auto fit = [&](int learners, bool keeps_prompts = true) {
          return MemoryPlanner(kModel, Job(8, completion, 0), Prompts(prompt),
                               {.learners = learners})
              .Fit(gib * kGiB, keeps_prompts)
              .value();
        };
        const MemoryPlan plain = fit(1, /*keeps_prompts=*/false), plan = fit(1);
        ASSERT_EQ(plain.prompt_sites, 0);
        EXPECT_GE(fit(4).prompt_sites, plan.prompt_sites);
        EXPECT_LE(plan.tensor_bytes + BytesBesideTensors({}), gib * kGiB);
        EXPECT_EQ(plan.cache_pages, plain.cache_pages);
        EXPECT_GE(plan.most_kept_tokens >= plan.micro_batch_tokens,
                  plain.most_kept_tokens >= plain.micro_batch_tokens);
        EXPECT_GE(plan.micro_batch_tokens,
                  std::min<int64_t>(plain.micro_batch_tokens,
                                    std::max(4096, prompt / 2 + 8 * completion)));
        (plan.prompt_sites == 27 * 4 + 1 ? all : some) += plan.prompt_sites > 0;
      }
    }
  }
  EXPECT_GT(std::min(all, some), 5);
}

TEST(MemoryPlan, ALargeCardDecodesAWholeLargeStepAtOnce) {
  const MemoryPlanner planner(kModel, Job(256, 128, 1), Prompts(256), {.learns = false});
  EXPECT_EQ(planner.Fit(79 * kGiB).value().decode_rows, 2 * 256 * 8);
}

TEST(MemoryPlan, NamesTheSettingThatStandsInTheWay) {
  const auto refusal = [](void (*change)(v1::JobSpec&)) {
    v1::JobSpec job = Job(32, 512, 0);
    change(job);
    return MemoryPlanner(kModel, job, Prompts(256), {}).Fit(8 * kGiB).status();
  };
  EXPECT_OK(refusal([](v1::JobSpec&) {}));
  EXPECT_THAT(refusal([](v1::JobSpec& job) { job.set_kv_cache_tokens(100'000); }),
              IsInputError("Lower kv_cache_tokens."));
  EXPECT_THAT(refusal([](v1::JobSpec& job) { job.set_kv_cache_tokens(100); }),
              IsInputError("one prompt and completion need 768"));
  EXPECT_THAT(refusal([](v1::JobSpec& job) { job.set_micro_batch_tokens(50'000); }),
              IsInputError("Lower micro_batch_tokens."));
  EXPECT_THAT(refusal([](v1::JobSpec& job) { job.set_max_decode_batch(5000); }),
              IsInputError("Lower max_decode_batch."));
  EXPECT_THAT(refusal([](v1::JobSpec& job) { job.set_dtype("float32"); }),
              IsInputError("bfloat16"));
  EXPECT_THAT(refusal([](v1::JobSpec& job) { job.set_max_completion_length(30'000); }),
              IsInputError("max_completion_length"));
}

TEST(DecodeShapes, PaddingIsSmallAndTheSizesAreFew) {
  std::set<int> sizes;
  for (int rows = 1; rows <= 16384; ++rows) {
    ASSERT_GE(PaddedRows(rows), rows);
    ASSERT_LE(PaddedRows(rows), rows + std::max(31, rows / 8));
    sizes.insert(PaddedRows(rows));
  }
  EXPECT_LT(sizes.size(), kMostDecodeGraphs);
}

}  // namespace
}  // namespace cohort
