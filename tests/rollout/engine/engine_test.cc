#include "rollout/engine/engine.h"

#include "runtime/base/json.h"
#include "services/workloads/workloads.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

std::shared_ptr<const Model> TinyModel() {
  const Scratch scratch;
  EXPECT_OK(WriteWorkload("small", /*steps=*/1, scratch.path()));
  Json config = ReadJsonFile(scratch.path() / "model/config.json").value();
  config.update({{"hidden_size", 64},
                 {"intermediate_size", 96},
                 {"num_hidden_layers", 2},
                 {"num_attention_heads", 2},
                 {"num_key_value_heads", 1}});
  scratch.Write("model/config.json", DumpJson(config));
  return Model::Load({.folder = scratch.path() / "model", .random_weights = true}).value();
}

// Seven groups of five, with prompts and completions that end on different pages.
std::map<uint64_t, v1::Group> SampleGroups(const std::shared_ptr<const Model>& model, bool pad) {
  v1::JobSpec spec;
  for (const int length : {1, 3, 9, kernels::kPageTokens, kernels::kPageTokens + 2}) {
    spec.mutable_benchmark()->add_completion_lengths(length);
  }
  Engine engine(
      model, {.rank = 2, .alpha = 2}, spec,
      {.pages = 200, .page_tokens = kernels::kPageTokens, .max_rows = 35, .prefill_tokens = 100},
      pad);
  for (uint64_t id = 0; id < 7; ++id) {
    Engine::Request request{.id = id, .random_key = id};
    for (int i = 0; i < 1 + 23 * id; ++i) request.prompt.tokens.push_back(10 + 7 * i);
    request.sampling.set_samples(5);
    request.sampling.set_max_tokens(kernels::kPageTokens + 2);
    request.sampling.set_temperature(1);
    request.sampling.set_top_p(1);
    EXPECT_OK(engine.Add(std::move(request)));
  }
  std::map<uint64_t, v1::Group> groups;
  while (!engine.scheduler().empty()) {
    const std::vector<v1::Group> ended = engine.Step().value();
    for (const v1::Group& group : ended) groups[group.id()] = group;
  }
  return groups;
}

// A GPU always pads, and reuses the buffers of each shape, so that its graphs can be replayed.
TEST(Engine, PaddedBatchesSampleWhatExactOnesDo) {
  const auto model = TinyModel();
  const auto exact = SampleGroups(model, /*pad=*/false);
  const auto padded = SampleGroups(model, /*pad=*/true);
  ASSERT_EQ(exact.size(), 7);
  for (const auto& [id, group] : exact) {
    for (int index = 0; index < 5; ++index) {
      const v1::Sample& sample = padded.at(id).samples(index);
      EXPECT_THAT(sample.token_ids(), testing::ElementsAreArray(group.samples(index).token_ids()));
      EXPECT_THAT(sample.logprobs(),
                  testing::Pointwise(testing::FloatNear(1e-4), group.samples(index).logprobs()));
    }
  }
}

}  // namespace
}  // namespace cohort
