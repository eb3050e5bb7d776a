#include "rollout/engine/engine.h"

#include <ATen/ops/arange.h>

#include "job/lora_options.h"
#include "tests/rollout/tiny_model.h"

namespace cohort {
namespace {

struct Sampled {
  std::map<uint64_t, v1::Group> groups;
  int64_t preemptions = 0, prefilled_tokens = 0, prefixes = 0;
};

// Groups of five, with prompts and completions that end on different pages.
Sampled SampleGroups(const std::shared_ptr<const Model>& model, std::span<const int> prompts,
                     int pages, bool as_on_gpu) {
  constexpr int kLimit = 2 * kernels::kPageTokens + 2;
  v1::JobSpec spec;
  spec.mutable_lora()->set_r(2);
  for (const int length : {1, 9, 2 * kernels::kPageTokens - 1, kLimit, kLimit + 1}) {
    spec.mutable_benchmark()->add_completion_lengths(length);
  }
  Engine engine(model,
                {.decode_rows = 35,
                 .cache_pages = pages,
                 .prefill_tokens = 100,
                 .state_slots = model->config.is_recurrent() ? pages - 6 : 0},
                as_on_gpu);
  engine.AddJob(0, spec);
  Sampled sampled;
  for (uint64_t id = 0; id < prompts.size(); ++id) {
    Engine::Request request{.id = id, .random_key = id};
    for (int i = 0; i < prompts[id]; ++i) request.prompt.tokens.push_back(10 + 7 * i);
    request.sampling.set_samples(5);
    request.sampling.set_max_tokens(kLimit);
    request.sampling.set_temperature(1);
    request.sampling.set_top_p(1);
    sampled.prefixes += request.prompt.prefix_length();
    EXPECT_OK(engine.Add(std::move(request)));
  }
  while (!engine.scheduler().empty()) {
    const std::vector<v1::Group> ended = engine.Step().ended;
    for (const v1::Group& group : ended) sampled.groups[group.id()] = group;
  }
  sampled.preemptions = engine.scheduler().preemptions();
  sampled.prefilled_tokens = engine.prefilled_tokens();
  return sampled;
}

void ExpectSameSamples(const Sampled& actual, const Sampled& expected) {
  ASSERT_EQ(actual.groups.size(), expected.groups.size());
  for (const auto& [id, group] : expected.groups) {
    EXPECT_TRUE(actual.groups.at(id).routing() == group.routing());
    for (int index = 0; index < 5; ++index) {
      const v1::Sample& sample = actual.groups.at(id).samples(index);
      EXPECT_THAT(sample.token_ids(), testing::ElementsAreArray(group.samples(index).token_ids()));
      EXPECT_THAT(sample.logprobs(),
                  testing::Pointwise(testing::FloatNear(1e-4), group.samples(index).logprobs()));
      EXPECT_TRUE(sample.routing() == group.samples(index).routing());
      EXPECT_EQ(sample.truncated(), index == 4);
    }
  }
}

// A GPU pads, reuses the buffers of each shape, and runs steps on after a sample has ended.
class EngineOf : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(, EngineOf, testing::Values("small", "qwen3.5-small", "mixture"));

TEST_P(EngineOf, AGpusWayOfDecodingSamplesWhatExactStepsDo) {
  const auto model = TinyModel(GetParam());
  const std::vector prompts = {1, 24, 47, 70, 93, 116, 139};
  const Sampled exact = SampleGroups(model, prompts, 200, /*as_on_gpu=*/false);
  ASSERT_EQ(exact.groups.size(), 7);
  EXPECT_EQ(exact.prefilled_tokens, exact.prefixes);
  EXPECT_EQ(exact.groups.at(1).samples(1).routing().size(), 9 * model->config.RoutingBytes());
  ExpectSameSamples(SampleGroups(model, prompts, 200, /*as_on_gpu=*/true), exact);
  const Sampled tight = SampleGroups(model, prompts, 20, /*as_on_gpu=*/true);
  EXPECT_GT(tight.preemptions, 0);
  ExpectSameSamples(tight, exact);
}

// Job n has an adapter of rank n, and job 4 one that is not finite.
void AddJobAndGroup(Engine& engine, const Model& model, int job, bool joined) {
  v1::JobSpec spec;
  spec.mutable_lora()->set_r(job);
  spec.mutable_lora()->set_lora_alpha(job);
  if (job == 2) spec.mutable_lora()->add_target_modules("o_proj");
  spec.mutable_benchmark()->add_completion_lengths(10 * job);
  engine.AddJob(job, spec, joined);
  const int64_t values = AdapterLayout(model.config, ToLoraConfig(spec.lora())).size();
  const at::Tensor flat = at::arange(values, at::kFloat).mul(job).sin();
  engine.SetAdapter(job, flat.mul(job == 4 ? NAN : 0.2), 1);
  Engine::Request request{.id = Engine::GroupId(job, 1), .random_key = 1};
  request.prompt.tokens = {10, 11, 12};
  request.sampling.set_samples(3);
  request.sampling.set_max_tokens(40);
  request.sampling.set_temperature(1);
  request.sampling.set_top_p(1);
  EXPECT_OK(engine.Add(std::move(request)));
}

TEST_P(EngineOf, JobsInOneBatchSampleAsTheyDoAloneWhateverBefallsTheOthers) {
  const auto model = TinyModel(GetParam());
  const MemoryPlan plan = {.decode_rows = 16,
                           .cache_pages = 60,
                           .prefill_tokens = 100,
                           .state_slots = model->config.is_recurrent() ? 24 : 0,
                           .most_jobs = 5};
  Engine engine(model, plan, /*as_on_gpu=*/true);
  for (int job = 1; job <= 5; ++job) AddJobAndGroup(engine, *model, job, /*joined=*/job > 1);
  const auto faults = engine.Step().faults;
  ASSERT_EQ(faults.size(), 1);
  EXPECT_THAT(faults.at(4), IsInputError("not finite"));
  EXPECT_EQ(engine.scheduler().running(), 12);
  engine.RemoveJob(5);
  engine.Step();
  engine.DropCache();
  std::map<uint64_t, v1::Sample> together;
  while (!engine.scheduler().empty()) {
    for (const v1::Group& group : engine.Step().ended)
      together[Engine::JobOf(group.id())] = group.samples(2);
  }
  ASSERT_EQ(together.size(), 3);
  for (const auto& [job, sample] : together) {
    EXPECT_EQ(engine.usage(job).generated_tokens(), 30 * job);
    Engine alone(model, plan);
    AddJobAndGroup(alone, *model, static_cast<int>(job), /*joined=*/false);
    std::vector<v1::Group> ended;
    while (ended.empty()) ended = alone.Step().ended;
    const v1::Sample& expected = ended[0].samples(2);
    EXPECT_THAT(sample.token_ids(), testing::ElementsAreArray(expected.token_ids()));
    EXPECT_THAT(sample.logprobs(),
                testing::Pointwise(testing::FloatNear(1e-4), expected.logprobs()));
    EXPECT_GT(std::abs(sample.logprobs(0) - together[job % 3 + 1].logprobs(0)), 1e-3);
  }
}

TEST(Engine, GroupsWithOtherSamplingSettingsShareABatchAndSampleAsTheyDoAlone) {
  const auto model = TinyModel();
  const auto sample = [&](const std::vector<int>& ids) {
    v1::JobSpec spec;
    spec.mutable_lora()->set_r(2);
    Engine engine(model, {.decode_rows = 8, .cache_pages = 50, .prefill_tokens = 100}, true);
    engine.AddJob(0, spec);
    for (const int id : ids) {
      Engine::Request request{.id = static_cast<uint64_t>(id), .random_key = 1};
      request.prompt.tokens = {10, 11, 12};
      request.sampling.set_samples(2);
      request.sampling.set_max_tokens(20);
      request.sampling.set_temperature(id == 0 ? 0 : 0.7 * id);
      request.sampling.set_top_p(id == 1 ? 0.5 : 1);
      request.sampling.set_top_k(id == 2 ? 5 : 0);
      EXPECT_OK(engine.Add(std::move(request)));
    }
    std::map<uint64_t, std::vector<int>> tokens;
    int most_running = 0;
    while (!engine.scheduler().empty()) {
      const std::vector<v1::Group> ended = engine.Step().ended;
      for (const v1::Group& group : ended) {
        const auto& last = group.samples(1).token_ids();
        tokens[group.id()] = {last.begin(), last.end()};
      }
      most_running = std::max<int>(most_running, engine.scheduler().running());
    }
    EXPECT_EQ(most_running, 2 * ids.size());
    return tokens;
  };
  auto together = sample({0, 1, 2});
  for (const int id : {0, 1, 2}) {
    EXPECT_EQ(together[id], sample({id})[id]) << id;
    EXPECT_NE(together[id], together[(id + 1) % 3]) << id;
  }
}

TEST(Engine, APreemptedSampleDoesNotRepeatAPromptThatIsStillCached) {
  const auto model = TinyModel();
  const std::vector prompts = {10 * kernels::kPageTokens + 1};
  const Sampled tight = SampleGroups(model, prompts, 15, /*as_on_gpu=*/false);
  ASSERT_GT(tight.preemptions, 0);
  EXPECT_GT(tight.prefilled_tokens, tight.prefixes);
  EXPECT_LT(tight.prefilled_tokens, 2 * tight.prefixes);
  ExpectSameSamples(tight, SampleGroups(model, prompts, 200, /*as_on_gpu=*/false));
}

}  // namespace
}  // namespace cohort
