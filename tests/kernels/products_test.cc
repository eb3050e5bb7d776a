#include "tests/kernels/fixture.h"

namespace cohort::kernels {
namespace {

class ProductsTest : public OpsTest {
 protected:
  // With its values in float64, rounded to the type under test. 0 bits is a plain matrix.
  std::pair<Experts, at::Tensor> NewExperts(int count, int outputs, int inputs, int bits,
                                            int group) {
    const int rows = count * outputs;
    if (bits == 0) {
      const at::Tensor values = Random({rows, inputs});
      return {{count, Put(values)}, values};
    }
    const at::Tensor codes = RandomIntegers(0, 1 << bits, {rows, inputs});
    const at::Tensor table = Random({1 << bits}).to(at::kFloat);
    const at::Tensor scales = Random({rows, (inputs + group - 1) / group}).to(at::kFloat);
    const at::Tensor bytes =
        bits == 8 ? codes : codes.slice(1, 1, inputs, 2).add(codes.slice(1, 0, inputs, 2), 16);
    return {{count, {}, {Put(bytes.to(at::kByte)), Put(scales), Put(table), group}},
            Double(table.take(codes)
                       .mul(scales.repeat_interleave(group, 1).narrow(1, 0, inputs))
                       .to(type()))};
  }
};
COHORT_TEST_EACH_SUBJECT(ProductsTest, at::kFloat, at::kBFloat16);

TEST_P(ProductsTest, AQuantizedProductIsAddedBeforeRounding) {
  for (const int bits : {4, 8}) {
    for (const auto& [rows, inputs, group] : {std::tuple(1, 64, 16), {41, 320, 128}, {3, 20, 4}}) {
      const auto [experts, values] = NewExperts(1, 35, inputs, bits, group);
      const at::Tensor x = Random({rows, inputs}), before = Random({rows, 35});
      const at::Tensor sum = CopyWithMargins(Put(before), {3, 2});
      ops().AddQuantizedProduct(CopyWithMargins(Put(x), {8, 16}), experts.quantized, sum);
      EXPECT_LT(RelativeError(sum, before.addmm(x, values.t())), Rounding())
          << bits << " " << inputs;
    }
  }
}

TEST_P(ProductsTest, EachRowTakesItsOwnAdapterAndReadsNoOther) {
  const std::vector<int> of_row = {0, 0, 0, 2, 2, -1, 1, 2, 2, 2, 0};
  for (const auto& [inputs, outputs] : {std::pair(320, 2100), {21, 5}}) {
    const at::Tensor x = Random({11, inputs});
    at::Tensor expected = x.new_zeros({11, outputs});
    FactorTable table = {std::vector<LowRankFactors>(4)};
    for (const auto& [adapter, ranks] : {std::pair(0, 3), {2, 67}}) {
      const at::Tensor a = Random({ranks, inputs}), b = Random({outputs, ranks});
      table.factors[adapter] = {CopyWithMargins(Put(a), {8, 16}), CopyWithMargins(Put(b), {1, 2})};
      const at::Tensor own = at::tensor(of_row).eq(adapter).unsqueeze(1);
      expected += Double(x.mm(a.t()).to(type())).mm(b.t()).mul(own);
    }
    table.factors[3] = {Put(Random({2, inputs}).mul(NAN)), Put(Random({outputs, 2}).mul(NAN))};
    table.addresses = Put(FactorAddresses(table.factors));
    const at::Tensor out = ops().LowRankByRow(CopyWithMargins(Put(x), {8, 8}), table,
                                              Put(at::tensor(of_row, at::kInt)), outputs);
    EXPECT_LT(RelativeError(out, expected), Rounding()) << inputs;
  }
}

TEST_P(ProductsTest, EachRowTakesItsExpertsMatrix) {
  const std::vector<int64_t> counts = {0, 1, 35, 0, 9, 0};
  const at::Tensor ends = Put(at::tensor(counts).cumsum(0).to(at::kInt));
  for (const int bits : {0, 4, 8}) {
    for (const int inputs : {128, 24}) {
      const auto [experts, values] = NewExperts(6, 40, inputs, bits, inputs / 2);
      const at::Tensor by_row = values.view({6, 40, -1}).repeat_interleave(at::tensor(counts), 0);
      const at::Tensor x = Random({45, inputs}), grad = Random({45, 40});
      for (const ExpertPass pass : {ExpertPass::kDecode, ExpertPass::kForward}) {
        EXPECT_LT(RelativeError(ops().ExpertProduct(Put(x), experts, ends, pass),
                                by_row.bmm(x.unsqueeze(2)).squeeze(2)),
                  Rounding());
      }
      EXPECT_LT(RelativeError(ops().ExpertProduct(Put(grad), experts, ends, ExpertPass::kBackward),
                              grad.unsqueeze(1).bmm(by_row).squeeze(1)),
                Rounding());
    }
  }
}

}  // namespace
}  // namespace cohort::kernels
