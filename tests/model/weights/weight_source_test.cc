#include "model/weights/weight_source.h"

#include "tests/support/testing.h"

namespace cohort {
namespace {

TEST(RandomWeights, AShardGetsItsPartOfTheWholeMatrix) {
  constexpr int64_t kRows = 2500, kColumns = 4096;
  WeightSource weights = WeightSource::Random(at::kFloat);
  const at::Tensor whole = weights.Get("up.weight", {kRows, kColumns}).value();
  const Cut cut = {kRows, kColumns, {{1000, 1100}, {2490, 10}, {3, 1}}, {1024, 2048}};
  EXPECT_TRUE(weights.GetPart("up.weight", cut)->equal(CutMatrix(whole, cut)));
  EXPECT_NEAR(whole.std().item<double>(), 0.02, 1e-4);
  EXPECT_FALSE(whole[0].equal(whole[1024]));
}

}  // namespace
}  // namespace cohort
