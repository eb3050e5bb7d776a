#include "rollout/engine/decode_runner.h"

#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/clamp_min.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <bit>

#include "job/memory/decode_shapes.h"
#include "kernels/backend.h"
#include "runtime/base/random.h"
#include "runtime/device/device.h"

namespace cohort {

// All of a step's inputs lie in one buffer, so that one copy takes them to the device.
struct DecodeRunner::Inputs {
  static int64_t Bytes(const Shape& shape) {
    return shape.rows * (4 * 8 + int64_t{4} * (9 + shape.prefix_pages + shape.own_pages)) / 8 * 8 +
           16;
  }

  Inputs(const at::Tensor& buffer, const Shape& shape) : buffer(buffer) {
    int64_t offset = 0;
    const auto next = [&](at::ScalarType type, at::IntArrayRef sizes) {
      const auto bytes =
          static_cast<int64_t>(c10::multiply_integers(sizes) * c10::elementSize(type));
      return buffer.narrow(0, std::exchange(offset, offset + bytes), bytes).view(type).view(sizes);
    };
    const int64_t rows = shape.rows;
    tokens = next(at::kLong, {rows});
    positions = next(at::kLong, {rows, 1});
    slots = next(at::kLong, {rows});
    keys = next(at::kLong, {rows});
    sampling = next(at::kFloat, {rows, 3});
    states = next(at::kInt, {2, rows});
    adapters = next(at::kInt, {rows});
    layout = {.group_starts = next(at::kInt, {rows + 1}),
              .prompt_lengths = next(at::kInt, {rows}),
              .prompt_pages = next(at::kInt, {rows, shape.prefix_pages}),
              .own_lengths = next(at::kInt, {rows}),
              .own_pages = next(at::kInt, {rows, shape.own_pages}),
              .group_size = shape.group_size};
  }

  // Writes the rows as they will stand `ahead` steps on. The buffer's zeros make the padding rows:
  // token 0, no length, greedy, and the spare slot 0.
  void Fill(std::span<const Row> rows, int ahead) const {
    auto* const row_tokens = tokens.data_ptr<int64_t>();
    auto* const row_positions = positions.data_ptr<int64_t>();
    auto* const row_slots = slots.data_ptr<int64_t>();
    auto* const row_keys = keys.data_ptr<int64_t>();
    auto* const row_sampling = static_cast<kernels::RowSampling*>(sampling.data_ptr());
    auto* const group_starts = layout.group_starts.data_ptr<int32_t>();
    auto* const prefix_lengths = layout.prompt_lengths.data_ptr<int32_t>();
    auto* const prefix_pages = layout.prompt_pages.data_ptr<int32_t>();
    auto* const own_lengths = layout.own_lengths.data_ptr<int32_t>();
    auto* const own_pages = layout.own_pages.data_ptr<int32_t>();
    auto* const row_states = states.data_ptr<int32_t>();
    auto* const row_adapters = adapters.data_ptr<int32_t>();
    std::fill_n(row_adapters, adapters.size(0), -1);
    int64_t groups = 0;
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      const Row& row = rows[i];
      // A sample at its limit stays in its last slot.
      const int index = std::min(row.generated + ahead, row.limit - 1);
      row_tokens[i] = row.token;
      row_positions[i] = row.position + index - row.generated;
      row_slots[i] = SlotOf(row.own_pages, index);
      row_keys[i] = static_cast<int64_t>(Derive(row.random_key, index - row.turn_start));
      row_sampling[i] = {static_cast<float>(row.sampling->temperature()),
                         static_cast<float>(row.sampling->top_k()),
                         static_cast<float>(row.sampling->top_p())};
      row_states[i] = row.generated + ahead == 0 ? row.prefix_state : row.state;
      row_states[states.size(1) + i] = row.state;
      row_adapters[i] = row.adapter;
      own_lengths[i] = index + 1;
      std::ranges::copy(row.own_pages, own_pages + i * layout.own_pages.size(1));
      if (!row.starts_group) continue;
      group_starts[groups] = static_cast<int32_t>(i);
      prefix_lengths[groups] = row.prefix_length;
      std::ranges::copy(row.prefix_pages, prefix_pages + groups * layout.prompt_pages.size(1));
      ++groups;
    }
    std::fill(group_starts + groups, group_starts + layout.group_starts.size(0), rows.size());
  }

  at::Tensor buffer;
  at::Tensor tokens, positions, slots, keys, sampling, adapters;
  at::Tensor states;  // Their sources, and their targets.
  kernels::DecodeLayout layout;
};

struct DecodeRunner::Step {
  Shape shape;
  Inputs inputs;
  Result replayed;  // Where the graph writes.
  std::unique_ptr<at::cuda::CUDAGraph> graph;
};

// The graphs never run at once, so they share their intermediate memory.
struct DecodeRunner::GraphPool {
  at::cuda::MempoolId_t id = at::cuda::graph_pool_handle();
};

DecodeRunner::DecodeRunner(const Model& model, const AdapterTable& adapters, const KvCache& cache,
                           int64_t graph_bytes, bool pad)
    : model_(model),
      adapters_(adapters),
      cache_(cache),
      graph_bytes_(graph_bytes),
      use_graphs_(model.device().is_cuda() && kernels::GetBackend() == kernels::Backend::kFused),
      pad_(pad || use_graphs_) {}

DecodeRunner::~DecodeRunner() = default;

void DecodeRunner::ForgetGraphs() {
  steps_.clear();
  pool_.reset();
}

DecodeRunner::Step& DecodeRunner::StepFor(std::span<const Row> rows, const AdapterWeights* only) {
  const auto count = static_cast<int>(rows.size());
  Shape shape{
      .rows = pad_ ? PaddedRows(count) : count, .prefix_pages = PaddedPages(1), .only = only};
  for (const Row& row : rows) {
    shape.prefix_pages =
        std::max(shape.prefix_pages, PaddedPages(static_cast<int>(row.prefix_pages.size())));
    // An episode's own rows may also hold some of its prompt.
    const int usual = row.sampling->max_tokens();
    shape.own_pages = std::max(
        shape.own_pages, row.limit > usual ? PaddedPages(PagesFor(row.limit)) : PagesFor(usual));
    shape.group_size = std::max(shape.group_size, row.sampling->samples());
    shape.narrows |=
        model_.config.shard.count > 1 && (row.sampling->top_k() > 0 || row.sampling->top_p() < 1);
  }
  if (const auto known = steps_.find(shape); known != steps_.end()) return *known->second;

  if (!pad_ || steps_.size() == kMostDecodeGraphs) ForgetGraphs();
  const at::Tensor buffer = at::empty({Inputs::Bytes(shape)}, model_.options.dtype(at::kByte));
  Step& step = *(steps_[shape] = std::make_unique<Step>(shape, Inputs(buffer, shape)));
  step.inputs.layout.arrivals = buffer.new_zeros({shape.rows, model_.config.num_heads}, at::kInt);
  return step;
}

DecodeRunner::Result DecodeRunner::Compute(const Step& step) const {
  const at::Tensor routing = ZeroRouting(model_.config, step.shape.rows, model_.options);
  const LoraPass lora = step.shape.only != nullptr
                            ? LoraPass{step.shape.only}
                            : LoraPass{.table = &adapters_, .row_adapters = step.inputs.adapters};
  const at::Tensor hidden = model_.decoder.Forward({.tokens = step.inputs.tokens,
                                                    .positions = step.inputs.positions,
                                                    .decode = &step.inputs.layout,
                                                    .cache = cache_.layers(),
                                                    .slots = step.inputs.slots,
                                                    .state_sources = step.inputs.states[0],
                                                    .state_targets = step.inputs.states[1],
                                                    .routing = routing,
                                                    .lora = lora});
  const auto [tokens, logprobs] =
      model_.Sample(hidden, step.inputs.keys, step.inputs.sampling, step.shape.narrows);
  return {tokens, logprobs, routing};
}

void DecodeRunner::Capture(Step& step) {
  MakeRoomForCapture(model_.device(), graph_bytes_);
  if (!pool_) pool_ = std::make_unique<GraphPool>();
  // A learner in this process may share this thread's stream, and must be able to go on calling
  // CUDA. So the capture has a stream of its own, and binds only this thread.
  static const c10::cuda::CUDAStream stream =
      c10::cuda::getStreamFromPool(/*isHighPriority=*/true, model_.device().index());
  const c10::cuda::CUDAStreamGuard guard(stream);
  auto graph = std::make_unique<at::cuda::CUDAGraph>();
  graph->capture_begin(pool_->id, cudaStreamCaptureModeThreadLocal);
  try {
    step.replayed = Compute(step);
  } catch (...) {
    graph->capture_end();  // The stream is unusable until its capture ends.
    throw;
  }
  graph->capture_end();
  step.graph = std::move(graph);
}

DecodeRunner::Result DecodeRunner::Launch(Step& step) {
  if (step.graph) {
    step.graph->replay();
    return step.replayed;
  }
  // A shape's first step runs plainly, which lets cuBLAS set itself up.
  Result sampled = Compute(step);
  if (use_graphs_) Capture(step);
  return sampled;
}

DecodeRunner::Result DecodeRunner::Run(std::span<const Row> rows, int steps,
                                       const AdapterWeights* only) {
  Step& step = StepFor(rows, only);
  Inputs& inputs = step.inputs;
  const at::TensorOptions host = at::TensorOptions().pinned_memory(model_.device().is_cuda());
  const at::Tensor staged = at::zeros({steps, inputs.buffer.numel()}, host.dtype(at::kByte));
  Result result = {at::empty({steps, step.shape.rows}, host.dtype(at::kLong)),
                   at::empty({steps, step.shape.rows}, host.dtype(at::kFloat)),
                   ZeroRouting(model_.config, int64_t{steps} * step.shape.rows, host)};
  if (result.routing.defined()) result.routing = result.routing.unflatten(0, {steps, -1});
  for (int ahead = 0; ahead < steps; ++ahead) {
    Inputs(staged[ahead], step.shape).Fill(rows, ahead);
    const int64_t on_device = ahead == 0 ? 0 : static_cast<int64_t>(inputs.tokens.nbytes());
    inputs.buffer.slice(0, on_device)
        .copy_(staged[ahead].slice(0, on_device), /*non_blocking=*/true);
    const Result sampled = Launch(step);
    // The -1 of a broken row must not be looked up before the host has seen it.
    if (ahead + 1 < steps) at::clamp_min_out(inputs.tokens, sampled.tokens, 0);
    result.tokens[ahead].copy_(sampled.tokens, /*non_blocking=*/true);
    result.logprobs[ahead].copy_(sampled.logprobs, /*non_blocking=*/true);
    if (sampled.routing.defined())
      result.routing[ahead].copy_(sampled.routing, /*non_blocking=*/true);
  }
  Synchronize(model_.device());
  return result;
}

}  // namespace cohort
