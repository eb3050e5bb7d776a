#include "tests/kernels/emulator/emulated_ops.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <torch/library.h>
#include <unistd.h>

#include <cstring>

#include "kernels/cuda/cuda_ops.h"

namespace cohort::kernels {
namespace cuda {
void LaunchOnCpu(const KernelCall& call);
}
namespace {

class Emulated : public CudaOps {
  void Launch(const cuda::KernelCall& call, at::Device) const override { cuda::LaunchOnCpu(call); }
  // Few enough that the tests' small batches reach every way to split a cache.
  int Multiprocessors(at::Device) const override { return 8; }
  bool IsHopper(at::Device) const override { return false; }
};

class GuardedAllocator final : public c10::Allocator {
 public:
  // A mapping starts with its own size.
  c10::DataPtr allocate(size_t bytes) override {
    const size_t page = getpagesize(), padded = (bytes + 15) / 16 * 16;
    const size_t usable = (sizeof(size_t) + padded + page - 1) / page * page;
    char* const base = static_cast<char*>(
        mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    TORCH_CHECK(base != MAP_FAILED && mprotect(base + usable, page, PROT_NONE) == 0);
    std::memset(base, 0xFF, usable);
    *reinterpret_cast<size_t*>(base) = usable + page;
    char* const data = base + usable - padded;
    return {data, data, raw_deleter(), at::kCPU};
  }

  // oneDNN, which some CPUs multiply bfloat16 with, frees by the data's address alone.
  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* data) {
      char* const before = static_cast<char*>(data) - sizeof(size_t);
      char* const base = before - reinterpret_cast<uintptr_t>(before) % getpagesize();
      munmap(base, *reinterpret_cast<size_t*>(base));
    };
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

// Calls visit(query rows, key rows, scores: [heads, queries, keys]) for each sequence of a causal
// flash attention call, whose mask is aligned to the last query and the last key.
struct FlashCall {
  at::Tensor q, k, query_starts, key_starts;
  int64_t most_queries, most_keys;
  double scale;
  std::optional<int64_t> window;

  at::Tensor ByHead(const at::Tensor& x) const {
    return x.to(at::kFloat).repeat_interleave(q.size(1) / x.size(1), 1).transpose(0, 1);
  }

  template <typename Visit>
  void ForEachSequence(Visit visit) const {
    TORCH_CHECK(most_queries > 1 && q.scalar_type() == at::kBFloat16);
    TORCH_CHECK(key_starts.dim() == 1 && key_starts[-1].item<int>() == k.size(0));
    for (int64_t i = 0; i + 1 < query_starts.size(0); ++i) {
      const auto part = [i](const at::Tensor& starts) {
        const int* const at = starts.const_data_ptr<int>() + i;
        return [at](const at::Tensor& x) { return x.slice(0, at[0], at[1]); };
      };
      const auto queries = part(query_starts), keys = part(key_starts);
      const at::Tensor scores = ByHead(queries(q)).bmm(ByHead(keys(k)).mT()).mul(scale);
      TORCH_CHECK(scores.size(1) <= most_queries && scores.size(2) <= most_keys);
      const int64_t earlier = scores.size(2) - scores.size(1);
      at::Tensor seen = scores.new_ones(scores.sizes()).tril(earlier);
      if (window) seen = seen.triu(earlier - *window);
      visit(queries, keys, scores.add(seen.log()));
    }
  }
};

using Tensor = at::Tensor;
using MaybeTensor = std::optional<Tensor>;

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> FlashForward(
    const Tensor& q, const Tensor& k, const Tensor& v, const MaybeTensor& query_starts,
    const MaybeTensor& key_starts, int64_t most_queries, int64_t most_keys, double dropout,
    bool is_causal, bool /*return_debug_mask*/, std::optional<double> scale,
    std::optional<int64_t> left, std::optional<int64_t> right, const MaybeTensor& /*seqused_k*/,
    const MaybeTensor& /*alibi_slopes*/) {
  TORCH_CHECK(dropout == 0 && is_causal && !right);
  const FlashCall call = {q, k, *query_starts, *key_starts, most_queries, most_keys, *scale, left};
  const Tensor out = q.new_empty(q.sizes()), lse = q.new_empty({q.size(1), q.size(0)}, at::kFloat);
  call.ForEachSequence([&](auto queries, auto keys, const Tensor& scores) {
    queries(out).copy_(scores.softmax(2).bmm(call.ByHead(keys(v))).transpose(0, 1));
    queries(lse.t()).copy_(scores.logsumexp(2).t());
  });
  return {out, lse, {}, {}, {}};
}

std::tuple<Tensor, Tensor, Tensor> FlashBackward(
    const Tensor& grad_out, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
    const Tensor& lse, const Tensor& query_starts, const Tensor& key_starts, int64_t most_queries,
    int64_t most_keys, double dropout, bool is_causal, const Tensor& /*rng_state*/,
    const Tensor& /*unused*/, std::optional<double> scale, std::optional<int64_t> left,
    std::optional<int64_t> right) {
  TORCH_CHECK(dropout == 0 && is_causal && !right);
  const FlashCall call = {q, k, query_starts, key_starts, most_queries, most_keys, *scale, left};
  const Qkv grad = {q.new_empty(q.sizes()), k.new_empty(k.sizes()), v.new_empty(v.sizes())};
  call.ForEachSequence([&](auto queries, auto keys, const Tensor& scores) {
    const auto by_token = [](const Tensor& x, const Tensor& like) {
      return x.unflatten(0, {like.size(1), -1}).sum(1).transpose(0, 1);
    };
    const Tensor weights = scores.sub(queries(lse.t()).t().unsqueeze(2)).exp();
    const Tensor upstream = call.ByHead(queries(grad_out));
    const Tensor expected = upstream.mul(call.ByHead(queries(out))).sum(2, /*keepdim=*/true);
    const Tensor grad_scores =
        upstream.bmm(call.ByHead(keys(v)).mT()).sub(expected).mul(weights).mul(*scale);
    queries(grad.q).copy_(by_token(grad_scores.bmm(call.ByHead(keys(k))), q));
    keys(grad.k).copy_(by_token(grad_scores.mT().bmm(call.ByHead(queries(q))), k));
    keys(grad.v).copy_(by_token(weights.mT().bmm(upstream), v));
  });
  return {grad.q, grad.k, grad.v};
}

// Reads the call as cuDNN's documentation says: a sequence starts at its offset and has its length.
class EmulatedHopper final : public Emulated {
  bool IsHopper(at::Device) const override { return true; }
  std::optional<int64_t> CudnnWorkspace(const cuda::CudnnShape&, at::Device) const override {
    return 16;
  }

  void LaunchCudnn(const cuda::CudnnCall& call, at::Device) const override {
    const cuda::CudnnShape& shape = call.shape;
    TORCH_CHECK(cuda::AreAligned(call.query_lengths, call.key_lengths, call.query_offsets,
                                 call.key_offsets, call.lse_offsets));
    const auto window = shape.window > 0 ? std::optional<int64_t>(shape.window - 1) : std::nullopt;
    for (int i = 0; i < shape.sequences; ++i) {
      const int queries = call.query_lengths[i], keys = call.key_lengths[i];
      TORCH_CHECK(queries <= keys && keys <= shape.longest);
      if (queries == 0) continue;
      const auto rows = [&](void* all, int64_t offset, int count, int heads) {
        return at::from_blob(static_cast<uint16_t*>(all) + offset, {count, heads, shape.head_dim},
                             at::kBFloat16);
      };
      const auto of_queries = [&](void* all) {
        return rows(all, call.query_offsets[i], queries, shape.heads);
      };
      const auto of_keys = [&](void* all) {
        return rows(all, call.key_offsets[i], keys, shape.kv_heads);
      };
      const Tensor q = of_queries(call.q), k = of_keys(call.k), v = of_keys(call.v);
      const Tensor lse = at::from_blob(call.lse + call.lse_offsets[i], {queries, shape.heads}).t();
      const Tensor query_starts = at::tensor({0, queries}), key_starts = at::tensor({0, keys});
      if (!shape.backward) {
        const auto result =
            FlashForward(q, k, v, query_starts, key_starts, shape.longest, shape.longest, 0, true,
                         false, shape.scale, window, {}, {}, {});
        of_queries(call.out).copy_(std::get<0>(result));
        lse.copy_(std::get<1>(result));
        continue;
      }
      const auto [grad_q, grad_k, grad_v] = FlashBackward(
          of_queries(call.grad_out), q, k, v, of_queries(call.out), lse, query_starts, key_starts,
          shape.longest, shape.longest, 0, true, {}, {}, shape.scale, window, {});
      of_queries(call.grad_q).copy_(grad_q);
      of_keys(call.grad_k).copy_(grad_k);
      of_keys(call.grad_v).copy_(grad_v);
    }
  }
};

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  library.impl("_flash_attention_forward", &FlashForward);
  library.impl("_flash_attention_backward", &FlashBackward);
}

}  // namespace

const Ops& EmulatedOps() {
  static const Emulated ops;
  return ops;
}

const Ops& EmulatedHopperOps() {
  static const EmulatedHopper ops;
  return ops;
}

GuardedTensors::GuardedTensors() : usual_(c10::GetCPUAllocator()) {
  static GuardedAllocator allocator;
  c10::SetCPUAllocator(&allocator);
}

GuardedTensors::~GuardedTensors() { c10::SetCPUAllocator(usual_); }

}  // namespace cohort::kernels
