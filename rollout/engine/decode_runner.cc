#include "rollout/engine/decode_runner.h"

#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/backend.h"
#include "runtime/device/device.h"

namespace cohort {
namespace {

// Few enough sizes to capture, and little padding where rows are many.
int PaddedRows(int rows) {
  return rows <= 32 ? std::max<int>(8, std::bit_ceil<unsigned>(rows)) : (rows + 31) / 32 * 32;
}

}  // namespace

// All of a step's inputs lie in one buffer, so that one copy takes them to the device.
struct DecodeRunner::Step {
  struct Views {
    at::Tensor tokens, positions, slots, keys;
    kernels::DecodeLayout layout;
  };

  static int64_t Bytes(const Shape& shape) {
    return shape.rows * (6 * 8 + int64_t{4} * (3 + shape.prefix_pages + shape.own_pages)) + 4;
  }

  static Views Carve(const at::Tensor& buffer, const Shape& shape) {
    int64_t offset = 0;
    const auto next = [&](at::ScalarType type, at::IntArrayRef sizes) {
      const auto bytes =
          static_cast<int64_t>(c10::multiply_integers(sizes) * c10::elementSize(type));
      return buffer.narrow(0, std::exchange(offset, offset + bytes), bytes).view(type).view(sizes);
    };
    const int64_t rows = shape.rows;
    return {.tokens = next(at::kLong, {rows}),
            .positions = next(at::kLong, {rows, 3}),
            .slots = next(at::kLong, {rows}),
            .keys = next(at::kLong, {rows}),
            .layout = {.group_starts = next(at::kInt, {rows + 1}),
                       .prompt_lengths = next(at::kInt, {rows}),
                       .prompt_pages = next(at::kInt, {rows, shape.prefix_pages}),
                       .own_lengths = next(at::kInt, {rows}),
                       .own_pages = next(at::kInt, {rows, shape.own_pages}),
                       .group_size = shape.group_size}};
  }

  Shape shape;
  kernels::SamplingOptions sampling;
  at::Tensor host_buffer, device_buffer;  // One and the same on a CPU.
  Views host, device;
  kernels::Samples sampled, host_sampled;
  std::unique_ptr<at::cuda::CUDAGraph> graph;
};

// The graphs never run at once, so they share their intermediate memory.
struct DecodeRunner::GraphPool {
  at::cuda::MempoolId_t id = at::cuda::graph_pool_handle();
};

DecodeRunner::DecodeRunner(const Model& model, const AdapterWeights& adapter,
                           std::span<const kernels::KvPages> cache, int max_rows, bool pad)
    : model_(model),
      adapter_(adapter),
      cache_(cache),
      use_graphs_(model.device().is_cuda() && kernels::GetBackend() == kernels::Backend::kFused),
      pad_(pad || use_graphs_) {
  if (!use_graphs_) return;
  graph_logits_ =
      at::empty({PaddedRows(max_rows), model.config.vocab_size}, model.options.dtype(at::kFloat));
}

DecodeRunner::~DecodeRunner() = default;

std::unique_ptr<DecodeRunner::Step> DecodeRunner::NewStep(const Shape& shape,
                                                          const v1::Sampling& sampling) const {
  const at::TensorOptions host = at::TensorOptions().pinned_memory(model_.device().is_cuda());
  auto step = std::make_unique<Step>();
  step->shape = shape;
  step->sampling = {model_.Logits(sampling.temperature()), sampling.top_k(),
                    static_cast<float>(sampling.top_p())};
  step->host_buffer = at::empty({Step::Bytes(shape)}, host.dtype(at::kByte));
  step->device_buffer = step->host_buffer.to(model_.device());
  step->host = Step::Carve(step->host_buffer, shape);
  step->device = Step::Carve(step->device_buffer, shape);
  step->host_sampled = {at::empty({shape.rows}, host.dtype(at::kLong)),
                        at::empty({shape.rows}, host.dtype(at::kFloat))};
  return step;
}

void DecodeRunner::Fill(Step& step, std::span<const Row> rows) const {
  // Zeros make padding rows: token 0, no length, and the spare slot 0.
  std::memset(step.host_buffer.data_ptr(), 0, step.host_buffer.nbytes());
  const Step::Views& host = step.host;
  auto* const tokens = host.tokens.data_ptr<int64_t>();
  auto* const positions = host.positions.data_ptr<int64_t>();
  auto* const slots = host.slots.data_ptr<int64_t>();
  auto* const keys = host.keys.data_ptr<int64_t>();
  auto* const group_starts = host.layout.group_starts.data_ptr<int32_t>();
  auto* const prefix_lengths = host.layout.prompt_lengths.data_ptr<int32_t>();
  auto* const prefix_pages = host.layout.prompt_pages.data_ptr<int32_t>();
  auto* const own_lengths = host.layout.own_lengths.data_ptr<int32_t>();
  auto* const own_pages = host.layout.own_pages.data_ptr<int32_t>();
  int64_t groups = 0;
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    const Row& row = rows[i];
    tokens[i] = row.token;
    std::fill_n(positions + 3 * i, 3, row.position);
    slots[i] = SlotOf(row.own_pages, row.own_length - 1);
    keys[i] = static_cast<int64_t>(row.random_key);
    own_lengths[i] = row.own_length;
    std::ranges::copy(row.own_pages, own_pages + i * step.shape.own_pages);
    if (!row.starts_group) continue;
    group_starts[groups] = static_cast<int32_t>(i);
    prefix_lengths[groups] = row.prefix_length;
    std::ranges::copy(row.prefix_pages, prefix_pages + groups * step.shape.prefix_pages);
    ++groups;
  }
  std::fill(group_starts + groups, group_starts + step.shape.rows + 1, rows.size());
}

void DecodeRunner::Compute(Step& step) const {
  const at::Tensor hidden = model_.decoder.Forward({.tokens = step.device.tokens,
                                                    .positions = step.device.positions,
                                                    .decode = &step.device.layout,
                                                    .cache = cache_,
                                                    .slots = step.device.slots,
                                                    .lora = {&adapter_}});
  const at::Tensor weight = model_.decoder.output_weight().t();
  at::Tensor logits = use_graphs_ ? graph_logits_.narrow(0, 0, step.shape.rows)
                                  : kernels::MatmulFloat(hidden, weight);
  if (use_graphs_) at::mm_out(logits, hidden, weight, at::kFloat);
  step.sampled = kernels::Sample(logits, step.device.keys, step.sampling);
}

void DecodeRunner::Capture(Step& step) {
  // A plain run first lets cuBLAS set itself up. Running a step twice changes nothing.
  Compute(step);
  Synchronize(model_.device());
  MakeRoomForCapture(model_.device());
  if (!pool_) pool_ = std::make_unique<GraphPool>();
  step.graph = std::make_unique<at::cuda::CUDAGraph>();
  // Thread-local, so that a learner in this process may go on calling CUDA.
  step.graph->capture_begin(pool_->id, cudaStreamCaptureModeThreadLocal);
  try {
    Compute(step);
  } catch (...) {
    step.graph->capture_end();  // The stream is unusable until its capture ends.
    throw;
  }
  step.graph->capture_end();
}

const kernels::Samples& DecodeRunner::Run(std::span<const Row> rows, const v1::Sampling& sampling) {
  size_t prefix_pages = 1;
  for (const Row& row : rows) prefix_pages = std::max(prefix_pages, row.prefix_pages.size());
  const auto count = static_cast<int>(rows.size());
  const Shape shape{
      .rows = pad_ ? PaddedRows(count) : count,
      .prefix_pages = static_cast<int>(std::bit_ceil(prefix_pages)),
      .own_pages = (sampling.max_tokens() + kernels::kPageTokens - 1) / kernels::kPageTokens,
      .group_size = sampling.samples()};
  if (!pad_) steps_.clear();
  std::unique_ptr<Step>& step =
      steps_[{shape, sampling.temperature(), sampling.top_p(), sampling.top_k()}];
  if (!step) step = NewStep(shape, sampling);

  Fill(*step, rows);
  step->device_buffer.copy_(step->host_buffer, /*non_blocking=*/true);
  if (use_graphs_) {
    if (!step->graph) Capture(*step);
    step->graph->replay();
  } else {
    Compute(*step);
  }
  step->host_sampled.tokens.copy_(step->sampled.tokens, /*non_blocking=*/true);
  step->host_sampled.logprobs.copy_(step->sampled.logprobs, /*non_blocking=*/true);
  Synchronize(model_.device());
  return step->host_sampled;
}

}  // namespace cohort
