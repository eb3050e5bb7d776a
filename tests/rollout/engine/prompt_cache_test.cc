#include "model/policy/prompt_cache.h"

#include <ATen/ops/allclose.h>
#include <ATen/ops/arange.h>

#include "rollout/engine/kv_cache.h"
#include "tests/rollout/tiny_model.h"

namespace cohort {
namespace {

class PromptCacheTest : public testing::Test {
 protected:
  static ModelPrompt Prompt(int32_t first, int length) {
    ModelPrompt prompt;
    for (int i = 0; i < length; ++i) prompt.tokens.push_back(first + i);
    return prompt;
  }

  AdapterWeights Adapter(double size) const {
    AdapterWeights adapter =
        model_->decoder.NewAdapter({.rank = 2, .alpha = 2}, Decoder::Role::kApart);
    adapter.Load(at::arange(adapter.layout().size(), at::kFloat).sin().mul(size));
    return adapter;
  }

  void Prefill(const std::vector<ModelPrompt>& prompts, const AdapterWeights& adapter,
               int version) {
    RowPacker packer(*model_, &adapter);
    std::vector<RowPacker::Prefix> prefixes;
    prefixes.reserve(prompts.size());
    for (const ModelPrompt& prompt : prompts) prefixes.push_back(packer.AddPrefix(prompt));
    DecoderInput input = packer.Finish(/*training=*/false);
    KvCache pages(*model_, /*pages=*/8, /*states=*/0);
    pages.Acquire();
    input.cache = pages.layers();
    input.slots = at::arange(packer.rows(), at::kLong);
    cache_.Prefill(input, prefixes, version);
  }

  // The hidden states of a sample that follows the prompt.
  at::Tensor Learn(const ModelPrompt& prompt, const AdapterWeights& adapter, int version) const {
    RowPacker packer(*model_, &adapter);
    const RowPacker::Prefix prefix = packer.AddPrefix(prompt);
    packer.AddSample(std::vector{5, 6, 7});
    DecoderInput input = packer.Finish(/*training=*/true);
    input.lora.kept = cache_.Find({&prefix, 1}, version);
    return model_->decoder.Forward(input).slice(0, -3);
  }

  bool Holds(const ModelPrompt& prompt, int version) const {
    const RowPacker::Prefix prefix = {&prompt};
    return cache_.Find({&prefix, 1}, version) != nullptr;
  }

  const std::shared_ptr<const Model> model_ = TinyModel();
  PromptCache cache_{*model_, {.tokens = 30, .sites = 100, .shortest_prefix = 4}};
};

TEST_F(PromptCacheTest, TheLearnerReadsWhatWasKeptUnderItsVersionAndNothingElse) {
  const ModelPrompt prompt = Prompt(10, 9);
  const AdapterWeights first = Adapter(0.1), second = Adapter(0.3);
  const at::Tensor under_first = Learn(prompt, first, 1), under_second = Learn(prompt, second, 2);
  Prefill({Prompt(50, 6), prompt}, first, 1);
  EXPECT_TRUE(at::allclose(Learn(prompt, first, 1), under_first, 1e-4, 1e-5));
  EXPECT_TRUE(at::allclose(Learn(prompt, second, 2), under_second, 1e-4, 1e-5));
  // Under a wrong version, what is read shows.
  EXPECT_FALSE(at::allclose(Learn(prompt, second, 1), under_second, 1e-2, 1e-2));
}

TEST_F(PromptCacheTest, APromptTakesRoomOnceAndANewVersionFreesIt) {
  const AdapterWeights adapter = Adapter(0.1);
  const ModelPrompt twice = Prompt(10, 11), brief = Prompt(30, 4), last = Prompt(40, 21),
                    late = Prompt(70, 5);
  Prefill({twice, twice, brief}, adapter, 1);
  Prefill({twice, last, late}, adapter, 1);
  EXPECT_TRUE(Holds(twice, 1) && Holds(last, 1));
  EXPECT_FALSE(Holds(brief, 1) || Holds(late, 1));
  Prefill({late}, adapter, 2);
  EXPECT_TRUE(Holds(late, 2));
  EXPECT_FALSE(Holds(twice, 1) || Holds(twice, 2));
}

}  // namespace
}  // namespace cohort
