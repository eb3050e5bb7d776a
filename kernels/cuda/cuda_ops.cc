// The launch, and the ops that work row by row.

#include "kernels/cuda/cuda_ops.h"

#include <ATen/ops/mul.h>
#include <c10/cuda/CUDAGuard.h>

#include "kernels/draws.h"
#include "kernels/pointers.h"

namespace cohort::kernels {
namespace {

cuda::NormWeights Weights(const Norm& norm) {
  return {Data<void>(norm.weight), norm.epsilon, norm.offset};
}

cuda::RotaryCall WithParts(cuda::RotaryCall call, const Qkv& qkv) {
  call.is_bf16 = !IsFloat32(qkv.q);
  call.q = qkv.q.data_ptr();
  call.k = qkv.k.data_ptr();
  call.v = qkv.v.data_ptr();
  return call;
}

cuda::Logits Describe(const at::Tensor& logits, const LogitOptions& options) {
  return {.rows = Size(logits, 0),
          .vocabulary = Size(logits, 1),
          .inverse_temperature = 1 / options.temperature,
          .softcap = options.softcap,
          .data = Data(logits),
          .banned = Data<bool>(options.banned)};
}

}  // namespace

cuda::Pages PagesOf(const KvPages& cache) {
  return {cache.keys.data_ptr(), cache.values.data_ptr(), Data<uint8_t>(cache.key_factors),
          Data<uint8_t>(cache.value_factors)};
}

cuda::RotaryCall RotaryCall(const at::Tensor& joined, const HeadLayout& layout,
                            const Rotary& rotary) {
  return {.tokens = Size(rotary.cos, 0),
          .shape = {layout.heads, layout.kv_heads, layout.head_dim},
          .q_norm = Weights(layout.q_norm),
          .k_norm = Weights(layout.k_norm),
          .cos = Data(rotary.cos),
          .sin = Data(rotary.sin),
          .joined = Data<void>(joined)};
}

cuda::GateCall GateCall(const at::Tensor& gate_up, const at::Tensor& grad, Activation activation,
                        const at::Tensor& out) {
  return {.is_bf16 = !IsFloat32(gate_up),
          .is_gelu = activation == Activation::kGeluTanh,
          .tokens = Size(gate_up, 0),
          .width = Size(gate_up, 1) / 2,
          .gate_up = gate_up.data_ptr(),
          .grad = Data<void>(grad),
          .out = out.data_ptr(),
          .out_stride = Stride(out)};
}

void Launch(const cuda::KernelCall& call, at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  cuda::LaunchOnGpu(call, c10::cuda::getCurrentCUDAStream().stream());
}

int GpuAttribute(cudaDeviceAttr attribute, at::Device device) {
  int value = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&value, attribute, device.index()));
  return value;
}

bool IsHopper(at::Device device) {
  return GpuAttribute(cudaDevAttrComputeCapabilityMajor, device) == 9;
}

NormOutput CudaOps::AddRmsNorm(const at::Tensor& x, const at::Tensor& residual, const Norm& norm,
                               Margins margins) const {
  NormOutput output = {.normed = EmptyRows(x, x.size(0), x.size(1), margins),
                       .sum = residual.defined() ? EmptyLike(x) : x};
  Launch(cuda::NormCall{.is_bf16 = !IsFloat32(x),
                        .tokens = Size(x, 0),
                        .width = Size(x, 1),
                        .norm = Weights(norm),
                        .x = x.data_ptr(),
                        .residual = Data<void>(residual),
                        .sum = output.sum.data_ptr(),
                        .normed = output.normed.data_ptr(),
                        .normed_stride = Stride(output.normed)},
         x.device());
  return output;
}

at::Tensor CudaOps::AddRmsNormBackward(const at::Tensor& grad_normed, const at::Tensor& grad_sum,
                                       const at::Tensor& sum, const Norm& norm,
                                       Margins margins) const {
  at::Tensor grad = EmptyRows(sum, sum.size(0), sum.size(1), margins);
  Launch(cuda::NormBackwardCall{.is_bf16 = !IsFloat32(sum),
                                .tokens = Size(sum, 0),
                                .width = Size(sum, 1),
                                .norm = Weights(norm),
                                .sum = sum.data_ptr(),
                                .grad_normed = grad_normed.data_ptr(),
                                .grad_sum = Data<void>(grad_sum),
                                .grad = grad.data_ptr(),
                                .grad_normed_stride = Stride(grad_normed),
                                .grad_sum_stride = Stride(grad_sum),
                                .grad_stride = Stride(grad)},
         sum.device());
  return grad;
}

Qkv CudaOps::SplitAndRotate(const at::Tensor& joined, const HeadLayout& layout,
                            const Rotary& rotary, const KvPages* cache,
                            const at::Tensor& slots) const {
  const auto part = [&](int heads) {
    return joined.new_empty({joined.size(0), heads, layout.head_dim});
  };
  Qkv qkv = {part(layout.heads), part(layout.kv_heads), part(layout.kv_heads)};
  cuda::RotaryCall call = WithParts(RotaryCall(joined, layout, rotary), qkv);
  if (cache != nullptr && !cache->is_fp8()) {
    call.cached_keys = cache->keys.data_ptr();
    call.cached_values = cache->values.data_ptr();
    call.slots = Data<int64_t>(slots);
  }
  Launch(call, joined.device());
  if (cache != nullptr && cache->is_fp8()) StoreInCache(qkv, *cache, slots);
  return qkv;
}

at::Tensor CudaOps::SplitAndRotateBackward(const Qkv& grad, const at::Tensor& joined,
                                           const HeadLayout& layout, const Rotary& rotary,
                                           Margins margins) const {
  const int64_t width = int64_t{layout.heads + 2 * layout.kv_heads} * layout.head_dim;
  at::Tensor grad_joined = EmptyRows(grad.q, grad.q.size(0), width, margins);
  cuda::RotaryCall call = WithParts(RotaryCall(joined, layout, rotary), grad);
  call.grad_joined = grad_joined.data_ptr();
  call.grad_joined_stride = Stride(grad_joined);
  Launch(call, grad_joined.device());
  return grad_joined;
}

at::Tensor CudaOps::GatedActivation(const at::Tensor& gate_up, Activation activation,
                                    Margins margins) const {
  at::Tensor out = EmptyRows(gate_up, gate_up.size(0), gate_up.size(1) / 2, margins);
  Launch(GateCall(gate_up, {}, activation, out), out.device());
  return out;
}

at::Tensor CudaOps::GatedActivationBackward(const at::Tensor& grad, const at::Tensor& gate_up,
                                            Activation activation, Margins margins) const {
  at::Tensor out = EmptyRows(gate_up, gate_up.size(0), gate_up.size(1), margins);
  Launch(GateCall(gate_up, grad, activation, out), out.device());
  return out;
}

at::Tensor CudaOps::Dropout(const at::Tensor& x, const at::Tensor& keys, uint64_t salt,
                            float probability) const {
  at::Tensor out = EmptyLike(x);
  Launch(cuda::DropoutCall{.is_bf16 = !IsFloat32(x),
                           .tokens = Size(x, 0),
                           .width = Size(x, 1),
                           .threshold = DropoutThreshold(probability),
                           .factor = 1 / (1 - probability),
                           .salt = salt,
                           .keys = Data<uint64_t>(keys),
                           .x = x.data_ptr(),
                           .out = out.data_ptr()},
         x.device());
  return out;
}

void CudaOps::Dequantize(const QuantizedMatrix& matrix, const at::Tensor& out) const {
  const cuda::DequantizeCall call = {.is_bf16 = !IsFloat32(out),
                                     .has_nibbles = matrix.has_nibbles(),
                                     .rows = Size(out, 0),
                                     .width = Size(out, 1),
                                     .group = matrix.group,
                                     .codes = Data<uint32_t>(matrix.codes),
                                     .scales = Data(matrix.scales),
                                     .table = Data(matrix.table),
                                     .out = out.data_ptr(),
                                     .out_stride = Stride(out)};
  if ((call.width | call.group | call.out_stride) % 8 != 0 ||
      !cuda::AreAligned(call.codes, call.out))
    return Ops::Dequantize(matrix, out);
  Launch(call, out.device());
}

at::Tensor CudaOps::DeltaNetStep(const at::Tensor& joined, const DeltaNetWeights& weights,
                                 const DeltaStates& states, const at::Tensor& sources,
                                 const at::Tensor& targets, Margins margins) const {
  const at::Tensor mixed = joined.new_empty({joined.size(0), weights.channels()}, at::kFloat);
  at::Tensor out = EmptyRows(joined, joined.size(0), weights.values(), margins);
  Launch(cuda::DeltaStepCall{.is_bf16 = !IsFloat32(joined),
                             .rows = Size(joined, 0),
                             .key_heads = weights.key_heads,
                             .value_heads = weights.value_heads,
                             .key_dim = weights.key_dim,
                             .value_dim = weights.value_dim,
                             .history = weights.history(),
                             .channels = weights.channels(),
                             .columns = weights.columns(),
                             .epsilon = weights.epsilon,
                             .joined = joined.data_ptr(),
                             .convolution = Data(weights.convolution),
                             .rate = Data(weights.rate),
                             .bias = Data(weights.bias),
                             .norm = Data(weights.norm),
                             .sources = Data<int>(sources),
                             .targets = Data<int>(targets),
                             .matrices = Data(states.matrices),
                             .tails = Data(states.tails),
                             .mixed = Data(mixed),
                             .out = out.data_ptr(),
                             .out_stride = Stride(out)},
         joined.device());
  return out;
}

Samples CudaOps::Sample(const at::Tensor& logits, const at::Tensor& keys,
                        const SamplingOptions& options) const {
  Samples samples = {.tokens = EmptyLike(keys), .logprobs = logits.new_empty(keys.sizes())};
  Launch(cuda::SampleCall{.logits = Describe(logits, {1, options.softcap, options.banned}),
                          .rows = Data(options.rows),
                          .keys = Data<uint64_t>(keys),
                          .tokens = Data<int64_t>(samples.tokens),
                          .logprobs = Data(samples.logprobs)},
         logits.device());
  return samples;
}

TokenLogProbs CudaOps::FusedLogProbs(const at::Tensor& hidden, const Matrix& weight,
                                     const at::Tensor& targets, const LogitOptions& options,
                                     bool with_grad) const {
  const int64_t tokens = hidden.size(0);
  TokenLogProbs result = {.logprobs = hidden.new_empty({tokens}, at::kFloat),
                          .entropy = hidden.new_empty({tokens}, at::kFloat)};
  if (with_grad) result.grad_hidden = EmptyLike(hidden);

  const int bytes_per_logit = sizeof(float) + (with_grad ? hidden.element_size() : 0);
  const int64_t chunk = LogitChunkRows(RowsOf(weight), bytes_per_logit, hidden.device());
  for (int64_t begin = 0; begin < tokens; begin += chunk) {
    const auto rows = [&](const at::Tensor& all) { return all.slice(0, begin, begin + chunk); };
    const at::Tensor logits = ProjectFloat(rows(hidden), weight);
    const at::Tensor grad = with_grad ? hidden.new_empty(logits.sizes()) : at::Tensor();
    const at::Tensor factors = with_grad ? logits.new_empty({logits.size(0), 1}) : at::Tensor();
    Launch(cuda::LogProbsCall{.logits = Describe(logits, options),
                              .is_bf16 = !IsFloat32(hidden),
                              .targets = Data<int64_t>(targets) + begin,
                              .logprobs = Data(result.logprobs) + begin,
                              .entropy = Data(result.entropy) + begin,
                              .factors = Data(factors),
                              .grad = Data<void>(grad)},
           hidden.device());
    if (!with_grad) continue;
    at::Tensor grad_hidden = rows(result.grad_hidden);
    at::mul_out(grad_hidden, MatmulFloat(grad, std::get<at::Tensor>(weight)), factors);
  }
  return result;
}

}  // namespace cohort::kernels
