#include "kernels/packed_plan.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <bit>

#include "kernels/cuda/calls.h"

namespace cohort::kernels {
namespace {

// Pinned memory lets the copy go on without the host.
template <typename Row>
at::Tensor Upload(const std::vector<Row>& rows, at::Device device) {
  constexpr int64_t kFields = sizeof(Row) / 4;  // Each is an int32.
  const at::Tensor host = at::empty({std::ssize(rows), kFields},
                                    at::TensorOptions(at::kInt).pinned_memory(device.is_cuda()));
  std::ranges::copy(rows, static_cast<Row*>(host.data_ptr()));
  return host.squeeze(1).to(device, at::kInt, /*non_blocking=*/true);
}

void PlanTiles(const std::vector<Segment>& segments, at::Device device, PackedTables& tables) {
  std::vector<cuda::TokenBlock> blocks;
  std::vector<cuda::PackedToken> tokens;
  for (int index = 0; index < std::ssize(segments); ++index) {
    const Segment& segment = segments[index];
    int last = index;  // The last segment that attends to this one.
    while (segment.prefix_length == 0 && last + 1 < std::ssize(segments) &&
           segments[last + 1].prefix_length > 0) {
      ++last;
    }
    for (int i = 0; i < segment.length; ++i) {
      tokens.push_back({segment.prefix_length + i, index, last + 1 - index, segment.prefix_length});
      if (i < segment.cached || (i - segment.cached) % cuda::kBlockTokens != 0) continue;
      blocks.push_back({segment.begin + i, std::min(segment.length - i, cuda::kBlockTokens),
                        segment.begin, segment.prefix_begin, segment.prefix_length,
                        segments[last].begin + segments[last].length});
    }
  }
  tables.blocks = Upload(blocks, device);
  tables.tokens = Upload(tokens, device);
}

void AddSequence(int queries, int keys, LibraryPass& pass) {
  if (queries + keys == 0) return;
  pass.queries.push_back(pass.queries.back() + queries);
  pass.keys.push_back(pass.keys.back() + keys);
  pass.most_queries = std::max(pass.most_queries, queries);
  pass.most_keys = std::max(pass.most_keys, keys);
}

LibraryPass PassOfSegments(const PackedPlan& plan, bool with_prefixes, at::Device device) {
  LibraryPass pass;
  std::vector<int> key_rows;
  for (const Segment& segment : plan.segments) {
    const int copied = with_prefixes ? segment.prefix_length : 0;
    AddSequence(segment.length, copied + segment.length, pass);
    for (int i = 0; i < copied; ++i) key_rows.push_back(segment.prefix_begin + i);
    for (int i = 0; i < segment.length; ++i) key_rows.push_back(segment.begin + i);
  }
  if (std::ssize(key_rows) > plan.tokens) pass.key_rows = Upload(key_rows, device);
  return pass;
}

// The rows between are in sequences that have no keys, or no queries.
LibraryPass PassOfPrompts(const PackedPlan& plan) {
  LibraryPass pass = {.causal = false};
  const auto skip_to = [&](int query, int key) {
    AddSequence(query - pass.queries.back(), 0, pass);
    AddSequence(0, key - pass.keys.back(), pass);
  };
  for (auto next = plan.segments.begin(); next != plan.segments.end();) {
    const Segment& prompt = *next++;
    int rows = 0;
    for (; next != plan.segments.end() && next->prefix_length > 0; ++next) rows += next->length;
    if (rows == 0) continue;
    skip_to(prompt.begin + prompt.length, prompt.begin);
    AddSequence(rows, prompt.length, pass);
  }
  skip_to(plan.tokens, plan.tokens);
  return pass;
}

// A sequence that lacks either side is only a gap.
at::Tensor CudnnLengths(const LibraryPass& pass, at::Device device) {
  const size_t used = pass.queries.size() - 1,
               sequences = std::max<size_t>(std::bit_ceil(used), 32);
  std::vector<int> lengths(2 * sequences);
  for (size_t i = 0; i < used; ++i) {
    const int queries = pass.queries[i + 1] - pass.queries[i],
              keys = pass.keys[i + 1] - pass.keys[i];
    if (queries == 0 || keys == 0) continue;
    lengths[i] = queries;
    lengths[sequences + i] = keys;
  }
  return Upload(lengths, device).view({2, -1});
}

void PlanPasses(const PackedPlan& plan, at::Device device, PackedTables& tables) {
  int64_t keys = 0;
  for (const Segment& segment : plan.segments) {
    keys += segment.prefix_length + segment.length;
    tables.longest = std::max(tables.longest, segment.prefix_length + segment.length);
  }
  // With one query a sequence, both libraries turn to a decoding path with other rules.
  if (std::ssize(plan.segments) == plan.tokens) return;
  const bool copies = keys <= int64_t{kMostCopiedKeysPerToken} * plan.tokens;
  tables.passes = {PassOfSegments(plan, copies, device)};
  if (!copies) tables.passes.push_back(PassOfPrompts(plan));
  tables.suits_flash = true;
  for (LibraryPass& pass : tables.passes) {
    const int64_t padding = kFlashPaddingPerSequence * (std::ssize(pass.queries) - 1);
    tables.suits_flash &= !plan.training || padding <= MostFlashPadding(plan.tokens);
    pass.query_starts = Upload(pass.queries, device);
    pass.key_starts = Upload(pass.keys, device);
    if (plan.training) pass.cudnn_lengths = CudnnLengths(pass, device);
  }
}

void PlanNewRows(at::Device device, PackedPlan& plan) {
  std::vector<int64_t> rows;
  for (const Segment& segment : plan.segments) {
    for (int i = segment.cached; i < segment.length; ++i) rows.push_back(segment.begin + i);
  }
  plan.new_rows = Upload(rows, device).flatten().view(at::kLong);
}

}  // namespace

const at::Tensor& LibraryPass::CudnnOffsets(const std::array<int, 4>& widths) const {
  at::Tensor& offsets = cudnn_offsets[widths];
  if (offsets.defined()) return offsets;
  const int64_t sequences = cudnn_lengths.size(1);
  // An even number keeps each list aligned to 16 bytes.
  const int64_t stride = sequences + 2;
  std::vector<int64_t> lists;
  for (int list = 0; list < std::ssize(widths); ++list) {
    const std::vector<int>& starts = list == 1 ? keys : queries;
    for (int64_t i = 0; i < stride; ++i)
      lists.push_back(int64_t{starts[std::min(i, std::ssize(starts) - 1)]} * widths[list]);
  }
  const at::Tensor uploaded = Upload(lists, cudnn_lengths.device()).view(at::kLong);
  return offsets = uploaded.view({-1, stride}).narrow(1, 0, sequences + 1);
}

std::shared_ptr<const PackedPlan> PlanPackedAttention(std::span<const Segment> segments,
                                                      at::Device device, bool training,
                                                      std::span<const Span> spans) {
  auto plan = std::make_shared<PackedPlan>();
  Segment prefix;
  for (const Segment& segment : segments) {
    TORCH_CHECK(segment.begin == plan->tokens && segment.length > 0,
                "Segments must cover the rows in order, and none may be empty");
    if (segment.prefix_length == 0) prefix = segment;
    TORCH_CHECK(segment.prefix_length == 0 || (segment.prefix_begin == prefix.begin &&
                                               segment.prefix_length == prefix.length),
                "The segment at row ", segment.begin, " does not follow its prefix");
    TORCH_CHECK(segment.cached >= 0 && segment.cached <= segment.length, "The segment at row ",
                segment.begin, " has fewer rows than are cached");
    plan->tokens += segment.length;
    plan->cached += segment.cached;
  }
  plan->segments.assign(segments.begin(), segments.end());
  plan->training = training;
  plan->spans.assign(spans.begin(), spans.end());
  PlanTiles(plan->segments, device, plan->tables);
  // The libraries would compute every row, and copy the keys once more.
  plan->cached == 0 ? PlanPasses(*plan, device, plan->tables) : PlanNewRows(device, *plan);
  return plan;
}

const at::Tensor& NewRows(const PackedPlan& plan) { return plan.new_rows; }

}  // namespace cohort::kernels
