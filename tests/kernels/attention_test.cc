#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randperm.h>

#include <cmath>

#include "kernels/cuda/cuda_ops.h"
#include "kernels/full_attention.h"
#include "kernels/packed_plan.h"
#include "kernels/synthetic.h"
#include "tests/kernels/fixture.h"

namespace cohort::kernels {
namespace {

struct Shape {
  int heads, kv_heads, head_dim;
  float softcap = 0;
  int window = 0;

  AttentionOptions Options() const { return {1.5f / std::sqrt(1.f * head_dim), softcap, window}; }

  friend std::ostream& operator<<(std::ostream& out, const Shape& shape) {
    return out << shape.heads << " heads on " << shape.kv_heads << " of " << shape.head_dim
               << ", soft-cap " << shape.softcap << ", window " << shape.window;
  }
};

// Eager attention over one whole sequence, whose last tokens are the queries.
at::Tensor Formula(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                   const AttentionOptions& options) {
  const auto by_head = [&](const at::Tensor& x) {
    return x.repeat_interleave(q.size(1) / x.size(1), 1).transpose(0, 1);
  };
  at::Tensor scores = by_head(q).bmm(by_head(k).mT()).mul(options.scale);
  if (options.softcap > 0) scores = scores.div(options.softcap).tanh().mul(options.softcap);
  const int64_t earlier = k.size(0) - q.size(0);
  at::Tensor seen = q.new_ones({q.size(0), k.size(0)}).tril(earlier);
  if (options.window > 0) seen = seen.triu(earlier - options.window + 1);
  return scores.add(seen.log()).softmax(-1).bmm(by_head(v)).transpose(0, 1);
}

struct Group {
  int prompt;
  std::vector<int> samples;
};

class AttentionTest : public OpsTest {
 protected:
  // Tensor cores also round the weights, and the gradient of the scores.
  double Tolerance() const { return 3 * Rounding(); }

  void ExpectDecode(const Shape& shape, const std::vector<Group>& groups, int padding,
                    Margins margins = {}) {
    ExpectDecodeFrom(/*fp8=*/false, shape, groups, padding, margins);
    if (shape.head_dim % 32 == 0) ExpectDecodeFrom(/*fp8=*/true, shape, groups, padding, margins);
  }

  // It is full of random tokens.
  KvPages RandomCache(int pages, const Shape& shape, bool fp8) {
    KvPages cache;
    cache.ForEachTensor(pages, shape.kv_heads, shape.head_dim, type(), fp8,
                        [](at::Tensor& tensor, const std::vector<int64_t>& sizes,
                           at::ScalarType kind) { tensor = at::empty(sizes, kind); });
    const auto half = [&] {
      return Random({pages * kPageTokens, shape.kv_heads, shape.head_dim}).to(type());
    };
    FusedOps(at::kCPU).StoreInCache({half(), half(), half()}, cache,
                                    at::arange(pages * kPageTokens, at::kLong));
    return {Put(cache.keys), Put(cache.values), Put(cache.key_factors), Put(cache.value_factors)};
  }

  // Every slot's key and value, side by side.
  static at::Tensor Contents(const KvPages& cache, at::ScalarType type = at::kFloat) {
    const auto host = [](const at::Tensor& x) { return x.defined() ? x.cpu() : x; };
    const KvPages copy = {host(cache.keys), host(cache.values), host(cache.key_factors),
                          host(cache.value_factors)};
    const Qkv all = copy.Read(at::arange(cache.keys.size(0) * kPageTokens, at::kLong), type);
    return Double(at::cat({all.k, all.v}, 2));
  }

  void ExpectDecodeFrom(bool fp8, const Shape& shape, const std::vector<Group>& groups, int padding,
                        Margins margins) {
    SCOPED_TRACE(fp8 ? "FP8" : "plain");
    SCOPED_TRACE(shape);
    int rows = padding, pages = 1, longest = 1, group_size = 1;
    const auto pages_for = [](int length) { return (length + kPageTokens - 1) / kPageTokens; };
    for (const Group& group : groups) {
      rows += group.samples.size();
      group_size = std::max<int>(group_size, group.samples.size());
      pages += pages_for(group.prompt);
      longest = std::max(longest, group.prompt);
      for (const int length : group.samples) {
        pages += pages_for(length);
        longest = std::max(longest, length);
      }
    }

    // Entries that no length covers point far outside the cache.
    const at::Tensor order = at::randperm(pages - 1, generator_).to(at::kInt).add(1);
    DecodeLayout layout = {order.new_full({rows + 1}, rows - padding),
                           order.new_zeros({rows}),
                           order.new_full({rows, pages_for(longest) + 1}, 1 << 20),
                           order.new_zeros({rows}),
                           order.new_full({rows, pages_for(longest)}, 1 << 20),
                           group_size};
    int taken = 0;
    const auto take_pages = [&](const at::Tensor& table, int length) {
      const at::Tensor ids = order.narrow(0, taken, pages_for(length));
      taken += ids.size(0);
      table.narrow(0, 0, ids.size(0)).copy_(ids);
      const at::Tensor places = at::arange(kPageTokens, at::kLong);
      return places.add(ids.unsqueeze(1), kPageTokens).flatten().narrow(0, 0, length);
    };
    std::vector<at::Tensor> seen;  // Each row's slots.
    const at::Tensor slots = order.new_zeros({rows}, at::kLong);
    for (int g = 0, row = 0; g < groups.size(); ++g) {
      layout.group_starts[g].fill_(row);
      layout.prompt_lengths[g].fill_(groups[g].prompt);
      const at::Tensor prompt = take_pages(layout.prompt_pages[g], groups[g].prompt);
      for (const int length : groups[g].samples) {
        layout.own_lengths[row].fill_(length);
        seen.push_back(at::cat({prompt, take_pages(layout.own_pages[row], length)}));
        slots[row++].copy_(seen.back()[-1]);
      }
    }
    layout = {Put(layout.group_starts),
              Put(layout.prompt_lengths),
              Put(layout.prompt_pages),
              Put(layout.own_lengths),
              Put(layout.own_pages),
              group_size,
              Put(order.new_zeros({rows, shape.heads}))};

    const int dim = shape.head_dim;
    const at::Tensor angles = Put(Random({rows, dim / 2}).to(at::kFloat));
    const Norm norm = {padding % 2 == 0 ? Put(Random({dim}, 0.2)) : at::Tensor(), 1e-6, 1};
    const NewTokens tokens = {Put(Random({rows, (shape.heads + 2 * shape.kv_heads) * dim})),
                              {shape.heads, shape.kv_heads, dim, norm, norm},
                              {angles.cos(), angles.sin()},
                              Put(slots)};
    const KvPages cache = RandomCache(pages, shape, fp8);
    const at::Tensor before = Contents(cache);
    const at::Tensor actual =
        ops().DecodeAttention(tokens, cache, layout, shape.Options(), margins);
    EXPECT_EQ(layout.arrivals.count_nonzero().item<int>(), 0);
    EXPECT_EQ(actual.slice(0, rows - padding).count_nonzero().item<int>(), 0);

    // The rotation has tests of its own.
    const Qkv qkv = ops().SplitAndRotate(tokens.joined, tokens.heads, tokens.rotary, nullptr, {});
    const at::Tensor after = Contents(cache), q = Double(qkv.q), own = at::cat({qkv.k, qkv.v}, 2);
    for (int row = 0; row < rows - padding; ++row) {
      const at::Tensor stored = after[slots[row].item<int64_t>()];
      EXPECT_LT(RelativeError(stored, own[row]), fp8 ? 0x1p-4 : 2 * Rounding()) << "row " << row;
      const auto kv = after.index_select(0, seen[row]).chunk(2, 2);
      const at::Tensor expected = Formula(q.narrow(0, row, 1), kv[0], kv[1], shape.Options())[0];
      EXPECT_LT(RelativeError(actual[row], expected), Tolerance()) << "row " << row;
    }
    EXPECT_EQ(after.sub(before).index_fill_(0, slots, 0).count_nonzero().item<int>(), 0);
  }

  // A group without a prompt stands for independent sequences.
  void ExpectPacked(const Shape& shape, const std::vector<Group>& groups) {
    SCOPED_TRACE(shape);
    std::vector<Segment> segments;
    int tokens = 0;
    for (const Group& group : groups) {
      const int prefix = tokens;
      if (group.prompt > 0) segments.push_back({prefix, group.prompt});
      tokens += group.prompt;
      for (const int length : group.samples) {
        segments.push_back({tokens, length, prefix, group.prompt});
        tokens += length;
      }
    }
    const at::Tensor q = Random({tokens, shape.heads, shape.head_dim}).requires_grad_();
    const at::Tensor k = Random({tokens, shape.kv_heads, shape.head_dim}).requires_grad_();
    const at::Tensor v = Random(k.sizes()).requires_grad_();
    const at::Tensor grad_out = Random(q.sizes());
    std::vector<at::Tensor> parts;
    for (const Segment& s : segments) {
      const auto sequence = [&](const at::Tensor& x) {
        return at::cat(
            {x.narrow(0, s.prefix_begin, s.prefix_length), x.narrow(0, s.begin, s.length)});
      };
      parts.push_back(
          Formula(q.narrow(0, s.begin, s.length), sequence(k), sequence(v), shape.Options()));
    }
    const at::Tensor expected = at::cat(parts);
    expected.backward(grad_out);

    const auto plan = PlanPackedAttention(segments, device());
    const Qkv qkv = {Put(q), Put(k), Put(v)};
    const Margins margins = {.after = shape.heads % 2 == 0 ? 64 : 0};
    const auto expect = [&](const Ops& forward, const Ops& backward) {
      const AttentionOutput output = forward.PackedAttention(qkv, *plan, shape.Options(), margins);
      EXPECT_LT(RelativeError(output.out, expected), Tolerance());
      const Qkv grad =
          backward.PackedAttentionBackward(Put(grad_out), qkv, output, *plan, shape.Options());
      EXPECT_LT(RelativeError(grad.q, q.grad()), Tolerance());
      EXPECT_LT(RelativeError(grad.k, k.grad()), Tolerance());
      EXPECT_LT(RelativeError(grad.v, v.grad()), Tolerance());
    };
    expect(ops(), ops());
    if (subject() != Subject::kGpu || type() != at::kBFloat16 || shape.softcap > 0) return;
    // Any kernel may win, and cuDNN may take one pass and not the other.
    const Choices flash_first = {.training = {Provider::kFlash, Provider::kOwn}};
    const Choices own = Choices::Only(Provider::kOwn);
    if (IsHopper(device())) expect(ops(), CudaOps(flash_first));
    expect(CudaOps(flash_first), CudaOps(own));
    expect(CudaOps(own), ops());
  }
};
COHORT_TEST_EACH_SUBJECT(AttentionTest, at::kFloat, at::kBFloat16);

TEST_P(AttentionTest, DecodeMatchesEagerAttentionOnEachHeadSize) {
  const std::vector<Group> groups = {{70, {1, 33, 32}}, {0, {5}}, {32, {64, 2}}};
  for (const Shape& shape :
       {Shape{2, 2, 32}, {9, 3, 64}, {4, 2, 128}, {2, 1, 256}, {4, 2, 6}, {3, 1, 80}}) {
    ExpectDecode(shape, groups, 2);
  }
}

TEST_P(AttentionTest, DecodeLeavesMargins) {
  for (const Margins margins : {Margins{64, 0}, {0, 16}, {3, 2}}) {
    ExpectDecode({4, 2, 32}, {{40, {1, 33}}}, 1, margins);
  }
}

TEST_P(AttentionTest, DecodeHonoursWindowAndSoftcap) {
  const std::vector<Group> groups = {{150, {1, 20, 41, 40, 130}}, {7, {3, 90}}};
  for (const Shape& shape : {Shape{4, 2, 32, 2, 0},
                             {2, 1, 64, 0, 40},
                             {2, 1, 32, 50, 1},
                             {2, 1, 32, 3, 100},
                             {2, 1, 16, 2, 40}}) {
    ExpectDecode(shape, groups, 1);
  }
}

TEST_P(AttentionTest, DecodeHandlesLongCachesAndLargeGroups) {
  ExpectDecode({2, 1, 32}, {{1500, {1100, 3}}}, 0);
  ExpectDecode({7, 1, 32}, {{45, std::vector(11, 3)}, {3, {2}}, {200, std::vector(5, 40)}}, 0);
  ExpectDecode({20, 1, 32}, {{45, {3, 50}}}, 1);
  ExpectDecode({8, 8, 32}, std::vector(9, Group{40, {300, 3, 9, 1}}), 4);
  ExpectDecode({2, 1, 32}, {}, 2);
}

TEST_P(AttentionTest, PackedMatchesAutogradOnEachHeadSize) {
  const std::vector<Group> groups = {{19, {1, 35, 8}}, {0, {1, 5}}, {1, {2}}};
  for (const Shape& shape :
       {Shape{2, 2, 32}, {9, 3, 64}, {2, 1, 128}, {2, 1, 256}, {4, 2, 6}, {3, 1, 80}}) {
    ExpectPacked(shape, groups);
  }
}

TEST_P(AttentionTest, PackedHonoursWindowAndSoftcap) {
  const std::vector<Group> groups = {{70, {3, 90}}, {5, {20}}};
  for (const Shape& shape : {Shape{2, 1, 32, 2, 0},
                             {2, 1, 32, 0, 17},
                             {2, 2, 64, 3, 80},
                             {2, 1, 32, 50, 2},
                             {1, 1, 128, 2, 0},
                             {2, 1, 256, 2, 30},
                             {2, 1, 16, 2, 9}}) {
    ExpectPacked(shape, groups);
  }
}

TEST_P(AttentionTest, PackedHandlesLongSegments) {
  ExpectPacked({2, 1, 32}, {{300, {270, 64}}});
  ExpectPacked({1, 1, 32, 4, 150}, {{256, {270, 64}}});
}

// The libraries get a copy of the prompt for each sample. No query sees most tiles of that copy.
TEST_P(AttentionTest, PackedGivesNoGradientToKeysBehindTheWindow) {
  ExpectPacked({4, 2, 64, 0, 30}, {{300, {70}}});
  ExpectPacked({2, 2, 128, 0, 30}, {{300, {2, 70}}});
}

// The libraries take these in two passes, unless a window cuts the prompt.
TEST_P(AttentionTest, PackedHandlesPromptsFarLongerThanTheirSamples) {
  const std::vector<Group> groups = {
      {0, {3}}, {67, {1, 9, 2, 17}}, {5, {}}, {30, {3, 1, 1}}, {0, {2}}};
  for (const Shape& shape :
       {Shape{3, 1, 32}, {4, 2, 64, 0, 20}, {2, 1, 128, 0, 84}, {2, 1, 32, 0, 83}, {1, 1, 256}}) {
    ExpectPacked(shape, groups);
  }
}

TEST_P(AttentionTest, PackedHandlesPromptsAloneAndSingleTokens) {
  ExpectPacked({4, 2, 64}, {{40, {}}, {3, {}}});
  ExpectPacked({4, 2, 64}, {{1, {1, 1}}, {1, {}}});
}

TEST_P(AttentionTest, RowsAfterTheCacheAttendToAllOfIt) {
  // A cached prompt with two turns that go on and one that begins, and then a new prompt.
  const std::vector<Segment> segments = {{0, 70, 0, 0, 70},  {70, 300, 0, 70, 261},
                                         {370, 5, 0, 70, 4}, {375, 40, 0, 70, 0},
                                         {415, 33},          {448, 9, 415, 33, 2}};
  const auto plan = PlanPackedAttention(segments, device(), /*training=*/false);
  for (const auto& [shape, fp8] : {std::pair(Shape{6, 2, 32}, false),
                                   {{2, 1, 64, 3, 50}, false},
                                   {{2, 2, 6}, false},
                                   {{6, 2, 32}, true}}) {
    SCOPED_TRACE(shape);
    constexpr int kPages = 20;
    const at::Tensor order = at::randperm(kPages, generator_, at::kLong);
    std::vector<int64_t> slots;
    int page = -1;
    for (const Segment& s : segments) {
      for (int i = 0; i < s.length; ++i) {
        page += i % kPageTokens == 0;
        slots.push_back(order[page].item<int64_t>() * kPageTokens + i % kPageTokens);
      }
    }
    const at::Tensor rows = NewRows(*plan).cpu(), all_slots = at::tensor(slots);
    const at::Tensor q = Random({rows.size(0), shape.heads, shape.head_dim});
    const at::Tensor own = Random({rows.size(0), shape.kv_heads, 2 * shape.head_dim});
    const Qkv qkv = {Put(q), Put(own.chunk(2, 2)[0]), Put(own.chunk(2, 2)[1])};
    const KvPages cache = RandomCache(kPages, shape, fp8);
    ops().StoreInCache(qkv, cache, Put(all_slots.take(rows)));
    // New rows see each other as they are, and not as FP8 has rounded them.
    const at::Tensor all =
        Contents(cache, type()).index_select(0, all_slots).index_copy_(0, rows, own);
    std::vector<at::Tensor> expected;
    int done = 0;
    for (const Segment& s : segments) {
      const auto kv = at::cat({all.narrow(0, s.prefix_begin, s.prefix_length),
                               all.narrow(0, s.begin, s.length)})
                          .chunk(2, 2);
      expected.push_back(
          Formula(q.narrow(0, done, s.length - s.cached), kv[0], kv[1], shape.Options()));
      done += s.length - s.cached;
    }
    const at::Tensor out =
        ops().AttendAfterCache(qkv, cache, Put(all_slots), *plan, shape.Options());
    EXPECT_LT(RelativeError(out, at::cat(expected)), Tolerance());
  }
}

TEST_P(AttentionTest, AnFp8CacheGivesEachBlockTheStepThatRoundsItBest) {
  for (const int dim : {32, 96, 512}) {
    constexpr int kTokens = 2 * kPageTokens;
    // Heads far above and below e4m3's range, one at its edge, and one of zeros.
    const at::Tensor x = Random({kTokens, 2, dim}).mul(Random({kTokens, 2, 1}, 8).round().exp2());
    x[8].fill_(448);
    x[9].zero_();
    const at::Tensor q = Random({kTokens, 6, dim});
    const KvPages cache = RandomCache(2, {2, 2, dim}, /*fp8=*/true);
    ops().StoreInCache({Put(q), Put(x), Put(x)}, cache, Put(at::arange(kTokens, at::kLong)));
    const at::Tensor power = x.abs().amax(2, true).clamp_min(1e-20).div(448).log2().ceil().exp2();
    const at::Tensor scaled = x.div(power);
    for (const bool is_key : {true, false}) {
      const at::Tensor weights = is_key ? q.square().unflatten(1, {2, 3}).sum(2) : q.new_ones({});
      const auto errors = [&](const at::Tensor& y) {
        return y.sub(scaled).square().mul(weights).unflatten(2, {-1, is_key ? 8 : 16}).sum(3);
      };
      at::Tensor least = errors(scaled.add(1e3));
      for (int step = 16; step < 32; ++step) {
        const at::Tensor codes = scaled.mul(16).div(step).to(at::kFloat8_e4m3fn);
        least = least.minimum(errors(Double(codes).mul(step).div(16)));
      }
      const at::Tensor actual = errors(Contents(cache).chunk(2, 2)[!is_key].div(power));
      EXPECT_LT(actual.sub(least).abs().div(least.add(0.1)).max().item<double>(), 1e-3);
    }
  }
}

TEST_P(AttentionTest, ATokenThatIsNotFiniteSpoilsItsOwnRowAndNoLaterOne) {
  const SyntheticGroups groups = {1, 3, {5, 5}};
  DecodeLayout layout = groups.Layout(2, device());
  const KvPages cache = RandomCache(groups.Pages(), {2, 1, 32}, /*fp8=*/true);
  const at::Tensor ones = Put(Random({2, 16}).to(at::kFloat).fill_(1)),
                   joined = Put(Random({2, 128}));
  const auto finite_rows = [&] {
    const NewTokens tokens = {joined, {2, 1, 32}, {ones, ones}, LastSlots(layout)};
    return ops().DecodeAttention(tokens, cache, layout, {0.1}).flatten(1).isfinite().all(1);
  };
  joined[0][-1].fill_(NAN);  // A value.
  EXPECT_EQ(MaxError(finite_rows(), at::tensor({0, 1})), 0);
  joined[0][-1].fill_(1);
  layout.own_lengths.sub_(1);
  EXPECT_EQ(MaxError(finite_rows(), at::tensor({1, 1})), 0);
}

TEST_P(AttentionTest, ATowersPatchesSeeTheirWholeWindow) {
  if (subject() != Subject::kCpu) GTEST_SKIP() << "Elsewhere it is ATen's";
  for (const auto& [windows, patches, dim] : {std::tuple(1, 801, 72), {3, 17, 10}}) {
    const at::Tensor joined = Random({windows, patches, 3, 2, dim});
    const auto exact = joined.transpose(1, 3).unbind(2),
               given = Put(joined).transpose(1, 3).unbind(2);
    const at::Tensor weights = exact[0].matmul(exact[1].mT()).div(std::sqrt(dim)).softmax(-1);
    EXPECT_LT(RelativeError(FullAttention(given[0], given[1], given[2]), weights.matmul(exact[2])),
              Tolerance());
  }
}

TEST(PackedPlanTest, AGpuGetsBlocksOnlyForRowsThatAreNotCached) {
  for (const int cached : {100, 10000}) {
    const std::vector<Segment> segments = {{0, 500, 0, 0, 500}, {500, cached + 70, 0, 500, cached}};
    const auto plan = PlanPackedAttention(segments, at::kCPU, /*training=*/false);
    EXPECT_EQ(plan->tables.blocks.size(0), 2);
    EXPECT_FALSE(plan->tables.suits_flash);
  }
}

TEST(PackedPlanTest, ALongPromptIsNotCopiedForItsSamples) {
  const auto plan = PlanPackedAttention(SyntheticGroups{2, 100, {4, 5, 6}}.Segments(), at::kCPU);
  ASSERT_EQ(plan->tables.passes.size(), 2);
  for (const LibraryPass& pass : plan->tables.passes) EXPECT_FALSE(pass.key_rows.defined());
  EXPECT_EQ(plan->tables.passes[1].queries, (std::vector{0, 100, 115, 215, 215, 230, 230}));
  EXPECT_EQ(plan->tables.passes[1].keys, (std::vector{0, 0, 100, 100, 115, 215, 230}));
}

TEST(PackedPlanTest, RefusesSegmentsThatBreakTheContract) {
  using Segments = std::vector<Segment>;
  EXPECT_NO_THROW(PlanPackedAttention(Segments{{0, 3}, {3, 2, 0, 3}}, at::kCPU));
  for (const Segments& segments :
       {Segments{{0, 3}, {4, 2}}, Segments{{0, 0}}, Segments{{0, 3, 0, 0, 4}},
        Segments{{0, 3}, {3, 2, 0, 2}}, Segments{{0, 3}, {3, 1}, {4, 2, 0, 3}}}) {
    EXPECT_THROW(PlanPackedAttention(segments, at::kCPU), c10::Error);
  }
}

}  // namespace
}  // namespace cohort::kernels
