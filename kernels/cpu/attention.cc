// Attention's forward passes. They differ only in where queries and keys lie.

#include <algorithm>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/heads.h"
#include "kernels/cpu/kv_pages.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/queries.h"
#include "kernels/pointers.h"

namespace cohort::kernels {
namespace cpu {
namespace {

// So many query rows share the work of putting keys into panels.
constexpr int kTaskRows = 768;

// Some of a family's queries: for each segment, the rows that it has in the task.
struct PackedTask {
  struct Part {
    Segment segment;
    int begin, count;  // Among the plan's rows.
  };

  Segment prefix;
  int first_query = 0, queries = 0;
  std::vector<Part> parts;
};

std::vector<PackedTask> TasksOf(const PackedPlan& plan, int most_queries) {
  std::vector<PackedTask> tasks;
  int query = 0;
  for (const std::span<const Segment> family : Families(plan)) {
    bool is_open = false;
    for (const Segment& segment : family) {
      for (int done = segment.cached; done < segment.length;) {
        if (!is_open) tasks.push_back({family[0], query});
        PackedTask& task = tasks.back();
        const int count = std::min(segment.length - done, most_queries - task.queries);
        task.parts.push_back({segment, segment.begin + done, count});
        task.queries += count;
        is_open = task.queries < most_queries;
        done += count;
        query += count;
      }
    }
  }
  return tasks;
}

// q has the plan's rows that are not cached. keys_at(row, kv_head) is as KeyRun::at. `lse` may be
// null.
at::Tensor AttendInSegments(const at::Tensor& q, int kv_heads, const PackedPlan& plan,
                            const AttentionOptions& options,
                            absl::FunctionRef<KeyRows(int, int)> keys_at, float* lse) {
  const HeadShape shape = ShapeOf(q, kv_heads, options);
  at::Tensor out = EmptyLike(q);
  const std::vector<PackedTask> tasks = TasksOf(plan, DivideUp(kTaskRows, shape.sharing));
  ParallelFor(std::ssize(tasks) * kv_heads, kCostOfAHead, [&](int64_t index) {
    // The last tasks of a sequence have the most keys, so they begin first.
    const PackedTask& task = tasks[tasks.size() - 1 - index / kv_heads];
    const int kv_head = index % kv_heads, head = kv_head * shape.sharing;
    const Rows from = HeadsFrom(q, head).From(task.first_query);
    Queries& queries = Queries::Begin(shape, task.queries);
    const auto attend = [&](const Segment& segment, int begin, int end) {
      queries.Attend({segment.prefix_length, segment.length, begin, end,
                      [&](int key) { return keys_at(segment.begin + key, kv_head); }});
    };
    for (const auto& [segment, begin, count] : task.parts) {
      for (int i = 0; i < count; ++i)
        queries.Add(from[queries.size()], segment.prefix_length + begin + i - segment.begin);
    }
    attend(task.prefix, 0, task.queries);
    int done = 0;
    for (const auto& [segment, begin, count] : task.parts) {
      if (segment.prefix_length > 0) attend(segment, done, done + count);
      done += count;
    }
    const Rows to = HeadsFrom(out, head);
    for (int i = 0, row = task.first_query; i < task.queries; ++i, ++row)
      queries.Write(i, to[row], lse ? lse + head * q.size(0) + row : nullptr, q.size(0));
  });
  return out;
}

at::Tensor AttendToRows(const at::Tensor& q, const Qkv& keys, const PackedPlan& plan,
                        const AttentionOptions& options, float* lse) {
  const auto keys_at = [&](int row, int kv_head) {
    return KeyRows{HeadsFrom(keys.k, kv_head).From(row), HeadsFrom(keys.v, kv_head).From(row)};
  };
  return AttendInSegments(q, Size(keys.k, 1), plan, options, keys_at, lse);
}

}  // namespace
}  // namespace cpu

at::Tensor CpuOps::AttendToCache(const at::Tensor& q, const KvPages& cache,
                                 const DecodeLayout& layout, const AttentionOptions& options,
                                 Margins margins) const {
  const int64_t rows = q.size(0), kv_heads = cache.keys.size(1);
  const cpu::HeadShape shape = cpu::ShapeOf(q, kv_heads, options);
  const int* const starts = Data<int>(layout.group_starts);
  const int groups = std::lower_bound(starts, starts + rows, starts[rows]) - starts;
  at::Tensor out = EmptyLike(q);
  cpu::Clear(cpu::RowsIn(out)[starts[rows]], (rows - starts[rows]) * out.stride(0));
  cpu::ParallelFor(groups * kv_heads, cpu::kCostOfAHead, [&](int64_t task) {
    const int group = task / kv_heads, kv_head = task % kv_heads, head = kv_head * shape.sharing;
    const int first = starts[group], samples = starts[group + 1] - first;
    const int prompt = Data<int>(layout.prompt_lengths)[group];
    const int* const own = Data<int>(layout.own_lengths) + first;
    cpu::Queries& queries = cpu::Queries::Begin(shape, samples);
    const auto attend = [&](const at::Tensor& tables, int table, int position, int length,
                            int begin, int end) {
      const int* const pages = Data<int>(tables) + table * tables.size(1);
      const cpu::KeyRows read = cache.is_fp8()
                                    ? cpu::ReadFp8(cache, pages, kv_head, length, shape.is_bfloat16)
                                    : cpu::KeyRows();
      queries.Attend({position, length, begin, end, [&](int key) {
                        if (cache.is_fp8())
                          return cpu::KeyRows{read.keys.From(key), read.values.From(key)};
                        return cpu::PageOf(cache, pages[key / kPageTokens], kv_head);
                      }});
    };
    const cpu::Rows from = cpu::HeadsFrom(q, head), to = cpu::HeadsFrom(out, head);
    for (int s = 0; s < samples; ++s) queries.Add(from[first + s], prompt + own[s] - 1);
    // Each sample's first page comes while the keys before it are read.
    const auto fetch = [&](int s) {
      if (cache.is_fp8()) return;
      const int page = Data<int>(layout.own_pages)[(first + s) * layout.own_pages.size(1)];
      cpu::PageOf(cache, page, kv_head).Fetch(std::min(own[s], kPageTokens));
    };
    fetch(0);
    attend(layout.prompt_pages, group, 0, prompt, 0, samples);
    for (int s = 0; s < samples; ++s) {
      if (s + 1 < samples) fetch(s + 1);
      attend(layout.own_pages, first + s, prompt, own[s], s, s + 1);
      queries.Write(s, to[first + s]);
    }
  });
  return CopyWithMargins(out, margins);
}

AttentionOutput CpuOps::PackedAttention(const Qkv& qkv, const PackedPlan& plan,
                                        const AttentionOptions& options,
                                        Margins /*margins*/) const {
  const at::Tensor lse = qkv.q.new_empty({qkv.q.size(1), plan.tokens}, at::kFloat);
  return {cpu::AttendToRows(qkv.q, qkv, plan, options, Data(lse)), lse};
}

at::Tensor CpuOps::AttendAfterCache(const Qkv& qkv, const KvPages& cache, const at::Tensor& slots,
                                    const PackedPlan& plan, const AttentionOptions& options) const {
  if (!plan.spans.empty()) return ReferenceOps().AttendAfterCache(qkv, cache, slots, plan, options);
  if (cache.is_fp8())
    return cpu::AttendToRows(qkv.q, KeysAfterCache(qkv, cache, slots, plan), plan, options,
                             nullptr);
  const auto keys_at = [&](int row, int kv_head) {
    const int64_t slot = Data<int64_t>(slots)[row];
    TORCH_CHECK(slot % kPageTokens == 0 && slot >= 0 && slot / kPageTokens < cache.keys.size(0),
                "Slot ", slot, " does not begin a page of the cache");
    return cpu::PageOf(cache, slot / kPageTokens, kv_head);
  };
  return cpu::AttendInSegments(qkv.q, Size(cache.keys, 1), plan, options, keys_at, nullptr);
}

at::Tensor CpuOps::WindowAttention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) {
  const int heads = Size(q, 1), patches = Size(q, 2), dim = Size(q, 3);
  const cpu::HeadShape shape = {1, dim, !IsFloat32(q), {.scale = 1 / std::sqrt(1.f * dim)}};
  at::Tensor out = Empty(q, {q.size(0), patches, heads, dim}).transpose(1, 2);
  const int64_t parts = cpu::DivideUp(patches, cpu::kTaskRows);
  cpu::ParallelFor(q.size(0) * heads * parts, cpu::kCostOfAHead, [&](int64_t task) {
    const auto rows = [&](const at::Tensor& x) {
      return cpu::Rows{cpu::HeadsFrom(x, task / parts % heads)[task / parts / heads], x.stride(2)};
    };
    const int first = task % parts * cpu::kTaskRows;
    const int count = std::min(cpu::kTaskRows, patches - first);
    const cpu::Rows from = rows(q), to = rows(out);
    cpu::Queries& queries = cpu::Queries::Begin(shape, count);
    for (int i = 0; i < count; ++i) queries.Add(from[first + i], patches - 1);
    queries.Attend({0, patches, 0, count,
                    [&](int key) { return cpu::KeyRows{rows(k).From(key), rows(v).From(key)}; }});
    for (int i = 0; i < count; ++i) queries.Write(i, to[first + i]);
  });
  return out;
}

}  // namespace cohort::kernels
