#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <random>

#include "tests/kernels/fixture.h"

namespace cohort::kernels {
namespace {

class ProductsTest : public OpsTest {
 protected:
  // With its values in float64, rounded to the type under test. 0 bits is a plain matrix.
  std::pair<Experts, at::Tensor> NewExperts(int count, int outputs, int inputs, int bits, int group,
                                            bool is_e4m3 = false) {
    const int rows = count * outputs;
    if (bits == 0) {
      const at::Tensor values = Random({rows, inputs});
      return {{count, Put(values)}, values};
    }
    const at::Tensor codes = RandomIntegers(0, 1 << bits, {rows, inputs});
    at::Tensor table = Random({1 << bits}).to(at::kFloat);
    if (is_e4m3) {
      table = at::arange(256).to(at::kByte).view(at::kFloat8_e4m3fn).to(at::kFloat);
      codes.masked_fill_(table.take(codes).isnan(), 0);
    }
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

// The sizes lie on both sides of a panel's, a tile's and a block's.
TEST_P(ProductsTest, EveryFormOfMatrixGivesTheProductWithAllItsTerms) {
  std::mt19937 random(1);
  const auto any = [&](std::initializer_list<int> values) {
    return values.begin()[random() % values.size()];
  };
  for (int trial = 0; trial < (device().is_cuda() ? 12 : 120); ++trial) {
    const int rows = any({1, 2, 7, 8, 17, 25, 48, 129, 200, 790}), ranks = any({0, 0, 3, 16, 48});
    const int bits = any({0, 0, 4, 8}), outputs = any({1, 16, 35, 64, 130, 321, 800});
    const int inputs = bits == 0 ? any({1, 5, 64, 131, 288, 1001}) : any({20, 64, 136, 896});
    const int group = any({4, 24, 64, 128}), form = any({0, 1, 2, 2});
    const bool backward = any({0, 1}), adds = any({0, 1}), has_bias = any({0, 1});
    SCOPED_TRACE(testing::Message()
                 << "trial " << trial << ": " << rows << " by " << outputs << " by " << inputs);
    const auto [experts, values] =
        NewExperts(1, outputs, inputs, bits, group, any({0, 1}) && bits == 8);
    Matrix matrix = experts.All();
    if (form == 1 && bits == 0) matrix = Put(values.t()).t();
    if (form == 2) matrix = Pack(matrix);

    const at::Tensor right = backward ? values : values.t();
    const at::Tensor x = Random({rows, right.size(0)}), before = Random({rows, right.size(1)});
    at::Tensor expected = adds ? before.addmm(x, right) : x.mm(right);
    ProductOptions options = {.backward = backward, .adds = adds};
    if (ranks > 0) {
      const at::Tensor low_rank = Random({rows, ranks}, 0.05),
                       factor = Random({ranks, right.size(1)});
      expected += low_rank.mm(factor);
      options.low_rank = Put(low_rank);
      options.factor = Put(backward ? factor : factor.t());
    }
    if (has_bias) expected += Double(options.bias = Put(Random({right.size(1)})));
    // NaN lies around both, and in `out` unless it is added to.
    const auto among_nan = [&](const at::Tensor& inner) {
      return Put(inner.new_full({rows, inner.size(1) + 16}, NAN))
          .narrow(1, 8, inner.size(1))
          .copy_(inner);
    };
    const at::Tensor out = among_nan(adds ? before : before.mul(NAN));
    ops().Product(any({0, 0, 1}) ? Put(x.t()).t() : among_nan(x), matrix, out, options);
    // ATen rounds after each term. A single number may be small by chance.
    const int roundings = subject() == Subject::kCpu ? 1 : 1 + (ranks > 0) + has_bias;
    const double usual = std::sqrt(right.square().sum(0).max().item<double>() + 2);
    EXPECT_LT(MaxError(out, expected),
              roundings * Rounding() * std::max(expected.abs().max().item<double>(), usual));
    const at::Tensor whole = IncludingMargins(out, {8, 8});
    EXPECT_EQ(whole.isnan().sum().item<int>(), 16 * rows);
  }
}

TEST_P(ProductsTest, APackedMatrixKeepsItsValues) {
  for (const int bits : {0, 4, 8}) {
    const auto [experts, values] = NewExperts(1, 70, bits == 0 ? 37 : 136, bits, 32, bits == 8);
    const Matrix packed = Pack(experts.All());
    EXPECT_EQ(std::holds_alternative<PackedMatrix>(packed), device().is_cpu());
    EXPECT_TRUE(Double(ValuesOf(packed, type())).equal(values)) << bits;
    const at::Tensor ids = at::tensor({69, 0, 64, 0}, at::kLong);
    if (bits > 0) continue;
    EXPECT_TRUE(Double(SelectRows(packed, Put(ids))).equal(values.index_select(0, ids)));
  }
}

// So a sampler's few rows and a learner's many give one policy, on any number of threads.
TEST_P(ProductsTest, ARowsResultDependsOnNeitherItsNeighboursNorTheThreads) {
  if (subject() != Subject::kCpu) GTEST_SKIP() << "Only the CPU's kernels promise it";
  const Matrix matrix = Pack(Put(Random({200, 896})));
  const at::Tensor x = Put(Random({300, 896})), all = ProjectFloat(x, matrix);
  for (const int threads : {1, 3}) {
    at::set_num_threads(threads);
    EXPECT_TRUE(ProjectFloat(x, matrix).equal(all));
    for (const int rows : {1, 8, 32})
      EXPECT_LT(RelativeError(ProjectFloat(x.slice(0, 0, rows), matrix), all.slice(0, 0, rows)),
                1e-6);
  }
}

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
      const auto [loaded, values] = NewExperts(6, 40, inputs, bits, inputs / 2);
      const Experts experts = Pack(loaded);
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

TEST_P(ProductsTest, AnExpertsRowsMaySpanSeveralTiles) {
  const std::vector<int64_t> counts = {128, 0, 161, 1};
  const at::Tensor ends = Put(at::tensor(counts).cumsum(0).to(at::kInt));
  for (const auto& [bits, outputs, inputs] :
       {std::tuple(0, 192, 128), {4, 64, 192}, {8, 192, 64}}) {
    const auto [experts, values] = NewExperts(4, outputs, inputs, bits, 32);
    for (const ExpertPass pass : {ExpertPass::kForward, ExpertPass::kBackward}) {
      const bool forward = pass == ExpertPass::kForward;
      const at::Tensor x = Random({50, forward ? inputs : outputs});
      const at::Tensor rows = RandomIntegers(0, 50, {290});
      std::vector<at::Tensor> parts = x.index_select(0, rows).split_with_sizes(counts);
      for (int expert = 0; expert < 4; ++expert) {
        const at::Tensor matrix = values.chunk(4)[expert];
        parts[expert] = parts[expert].mm(forward ? matrix.t() : matrix);
      }
      EXPECT_LT(RelativeError(ops().ExpertProduct(Put(x), experts, ends, pass, Put(rows)),
                              at::cat(parts)),
                Rounding())
          << bits << " bits";
    }
  }
}

}  // namespace
}  // namespace cohort::kernels
