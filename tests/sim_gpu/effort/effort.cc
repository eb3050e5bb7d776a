#include "tests/sim_gpu/effort/effort.h"

#include <algorithm>
#include <map>

#include "tests/sim_gpu/queue.h"

namespace sim_gpu {
namespace {

constexpr size_t kMostKeptBytes = 1 << 20;

using Uploads = std::map<const char*, std::string>;

}  // namespace

bool CountsEffort() {
  static const bool counts = Setting("EFFORT") == "1";
  return counts;
}

void AddEffort(cudaStream_t handle, const char* kind, std::function<Effort()> effort) {
  if (!CountsEffort()) return;
  if (Graph* const graph = StreamOf(handle).capture) {
    graph->efforts.emplace_back(std::string("decoding ") + kind, std::move(effort));
  } else {
    TheCounts().Add(kind, effort());
  }
}

void AddEffort(cudaStream_t stream, const char* kind, Effort effort) {
  AddEffort(stream, kind, [effort] { return effort; });
}

void NoteUpload(const void* to, const void* from, size_t bytes) {
  if (!CountsEffort() || bytes > kMostKeptBytes) return;
  Uploads& uploads = Lasting<Uploads>();
  const auto* const first = static_cast<const char*>(to);
  uploads.erase(uploads.lower_bound(first), uploads.lower_bound(first + bytes));
  uploads[first].assign(static_cast<const char*>(from), bytes);
}

const void* UploadedBytes(const void* address) {
  const Uploads& uploads = Lasting<Uploads>();
  const auto* const first = static_cast<const char*>(address);
  const auto after = uploads.upper_bound(first);
  if (after != uploads.begin()) {
    const auto& [start, bytes] = *std::prev(after);
    if (first < start + bytes.size()) return bytes.data() + (first - start);
  }
  throw std::runtime_error("not simulated: the effort for lengths that the host did not give");
}

double CausalPairs(int64_t queries, int64_t keys, int64_t window) {
  const auto up_to = [&](double last) {
    const double growing = window > 0 ? std::min<double>(last, window) : last;
    return growing * (growing + 1) / 2 + (last - growing) * window;
  };
  return up_to(keys) - up_to(std::max<int64_t>(keys - queries, 0));
}

}  // namespace sim_gpu
