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
      tokens.push_back({segment.prefix_length + i, index, last + 1 - index});
      if (i < segment.cached || (i - segment.cached) % cuda::kBlockTokens != 0) continue;
      blocks.push_back({segment.begin + i, std::min(segment.length - i, cuda::kBlockTokens),
                        segment.begin, segment.prefix_begin, segment.prefix_length,
                        segments[last].begin + segments[last].length});
    }
  }
  tables.blocks = Upload(blocks, device);
  tables.tokens = Upload(tokens, device);
}

void PlanCudnn(const std::vector<Segment>& segments, at::Device device, PackedTables& tables) {
  const size_t sequences = std::max<size_t>(std::bit_ceil(segments.size()), 32);
  std::vector<int> lengths(2 * sequences);
  for (size_t i = 0; i < segments.size(); ++i) {
    lengths[i] = segments[i].length;
    lengths[sequences + i] = segments[i].prefix_length + segments[i].length;
  }
  tables.cudnn_lengths = Upload(lengths, device).view({2, -1});
}

void PlanCopies(const PackedPlan& plan, at::Device device, PackedTables& tables) {
  const bool training = plan.training;
  int64_t keys = 0;
  for (const Segment& segment : plan.segments) {
    keys += segment.prefix_length + segment.length;
    tables.most_queries = std::max(tables.most_queries, segment.length);
    tables.most_keys = std::max(tables.most_keys, segment.prefix_length + segment.length);
  }
  // With one query a sequence, both turn to a decoding path with other rules.
  if (tables.most_queries <= 1) return;
  const int64_t tokens = plan.tokens;
  tables.suits_flash = keys <= kMostFlashKeysPerToken * tokens &&
                       (!training || kFlashPaddingPerSequence * std::ssize(plan.segments) <=
                                         MostFlashPadding(tokens));
  const bool suits_cudnn = training && keys <= kMostCudnnKeysPerToken * tokens;
  if (suits_cudnn) PlanCudnn(plan.segments, device, tables);
  if (!suits_cudnn && !tables.suits_flash) return;

  tables.keys = static_cast<int>(keys);
  std::vector<int> query_starts = {0}, key_starts = {0}, key_rows;
  for (const Segment& segment : plan.segments) {
    for (int i = 0; i < segment.prefix_length; ++i) key_rows.push_back(segment.prefix_begin + i);
    for (int i = 0; i < segment.length; ++i) key_rows.push_back(segment.begin + i);
    query_starts.push_back(segment.begin + segment.length);
    key_starts.push_back(key_rows.size());
  }
  tables.query_starts = Upload(query_starts, device);
  tables.key_starts = Upload(key_starts, device);
  if (keys > plan.tokens) tables.key_rows = Upload(key_rows, device);
}

void PlanNewRows(at::Device device, PackedPlan& plan) {
  std::vector<int64_t> rows;
  for (const Segment& segment : plan.segments) {
    for (int i = segment.cached; i < segment.length; ++i) rows.push_back(segment.begin + i);
  }
  plan.new_rows = Upload(rows, device).flatten().view(at::kLong);
}

}  // namespace

const at::Tensor& PackedPlan::CudnnOffsets(int heads, int kv_heads, int head_dim) const {
  at::Tensor& offsets = cudnn_offsets[{heads, kv_heads, head_dim}];
  if (offsets.defined()) return offsets;
  const int64_t sequences = tables.cudnn_lengths.size(1);
  // An even number keeps each list aligned to 16 bytes.
  const int64_t stride = sequences + 2;
  std::vector<int64_t> lists(3 * stride);
  int64_t queries = 0, keys = 0;
  for (int64_t i = 0; i <= sequences; ++i) {
    lists[i] = queries * heads * head_dim;
    lists[stride + i] = keys * kv_heads * head_dim;
    lists[2 * stride + i] = queries * heads;
    if (i >= std::ssize(segments)) continue;
    queries += segments[i].length;
    keys += segments[i].prefix_length + segments[i].length;
  }
  const at::Tensor uploaded = Upload(lists, tables.tokens.device()).view(at::kLong);
  return offsets = uploaded.view({3, stride}).narrow(1, 0, sequences + 1);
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
  plan->cached == 0 ? PlanCopies(*plan, device, plan->tables) : PlanNewRows(device, *plan);
  return plan;
}

const at::Tensor& NewRows(const PackedPlan& plan) { return plan.new_rows; }

}  // namespace cohort::kernels
