#include "tests/sim_gpu/aten/twins.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>

#include <cmath>
#include <map>

#include "tests/sim_gpu/libraries/attention.h"

namespace sim_gpu {
namespace {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

void CopyResult(const IValue& to, const IValue& from) {
  if (to.isTensorList()) {
    for (size_t i = 0; i < to.toListRef().size(); ++i)
      CopyResult(to.toListRef()[i], from.toListRef()[i]);
  }
  if (!to.isTensor() || !to.toTensor().defined() || to.toTensor().numel() == 0) return;
  const Tensor &result = to.toTensor(), &computed = from.toTensor();
  if (result.const_data_ptr() != computed.const_data_ptr())
    result.copy_(computed.reshape(result.sizes()));
}

void RunWith(const OpCall& call, Stack stack) {
  if (call.seed) stack[call.seed->first] = at::detail::createCPUGenerator(call.seed->second);
  call.op.callBoxed(stack);
  for (size_t i = 0; i < stack.size(); ++i) CopyResult(call.results[i], stack[i]);
}

void RunOnCpu(const OpCall& call) {
  Stack stack = call.arguments;
  // LibTorch's CPU gather gives wrong values for an expanded index of int32.
  const std::optional<int> index = call.op.schema().argumentIndexWithName("index");
  if (index && stack[*index].isTensor()) stack[*index] = stack[*index].toTensor().to(at::kLong);
  RunWith(call, std::move(stack));
}

// For ops whose CUDA kernels keep their statistics in float32.
void RunInFloat(const OpCall& call) {
  Stack stack;
  for (const IValue& argument : call.arguments) {
    stack.push_back(
        MapTensors(argument, [](const Tensor& tensor) { return tensor.to(at::kFloat); }));
  }
  RunWith(call, std::move(stack));
}

// Flash and memory-efficient attention. Tensors are [batch, rows, heads, width], or without the
// batch if the sequences' starts are given.
void RunAttention(const OpCall& call) {
  const std::string& name = call.op.operator_name().name;
  const bool is_flash = name.find("flash") != name.npos, is_backward = name.ends_with("backward");
  const auto is_given = [&](const char* argument) {
    if (!call.op.schema().argumentIndexWithName(argument) || call[argument].isNone()) return false;
    return !call[argument].isTensor() || call[argument].toTensor().defined();
  };
  for (const char* unknown :
       {"bias", "cu_seqlens_q", "seqlen_k", "seqused_k", "alibi_slopes", "window_size"}) {
    TORCH_CHECK(!is_given(unknown), "not simulated: ", unknown);
  }
  TORCH_CHECK(call["dropout_p"].toDouble() == 0, "not simulated: dropout");
  const Tensor q = call.TensorAt("query"), k = call.TensorAt("key"), v = call.TensorAt("value");
  const Tensor out = is_backward ? call.TensorAt("out") : call.Result(0);
  const Tensor lse = is_backward ? call.TensorAt("logsumexp") : call.Result(1);
  TORCH_CHECK(lse.is_contiguous(), "the kernel reads the log-sum-exp as if it were contiguous");
  TORCH_CHECK(v.size(-1) == q.size(-1), "not simulated: values of another width");
  Attention one = {.heads = q.size(-2), .kv_heads = k.size(-2), .width = q.size(-1)};
  one.scale = is_given("scale") ? call["scale"].toDouble() : 1 / std::sqrt(one.width);
  if (is_given("window_size_left")) one.before = call["window_size_left"].toInt();
  if (is_given("window_size_right")) one.after = call["window_size_right"].toInt();
  if (is_flash ? call["is_causal"].toBool() : call["custom_mask_type"].toInt() != 0) one.after = 0;

  const bool is_packed = is_given("cum_seq_q");
  TORCH_CHECK(!is_packed || call["max_q"].toInt() > 1, "not simulated: the path for decoding");
  TORCH_CHECK(!is_packed || call.TensorAt("cum_seq_k")[-1].item<int>() == k.size(0),
              "the sequences do not end with the keys");
  const Tensor grad_out = is_backward ? call.arguments[0].toTensor().contiguous() : Tensor();
  for (int64_t i = 0; i < (is_packed ? call.TensorAt("cum_seq_q").numel() - 1 : q.size(0)); ++i) {
    const auto part = [&](const Tensor& x, const char* starts) {
      if (!is_packed) return x[i];
      const int* const start = call.TensorAt(starts).const_data_ptr<int>() + i;
      return x.narrow(0, start[0], start[1] - start[0]);
    };
    const auto rows = [](const Tensor& x) {
      return Rows{x.data_ptr(), x.scalar_type() == at::kBFloat16, x.stride(0), x.stride(1)};
    };
    const auto of_queries = [&](const Tensor& x) { return rows(part(x, "cum_seq_q")); };
    const auto of_keys = [&](const Tensor& x) { return rows(part(x, "cum_seq_k")); };
    one.queries = part(q, "cum_seq_q").size(0);
    one.keys = part(k, "cum_seq_k").size(0);
    TORCH_CHECK(
        !is_packed || (one.queries <= call["max_q"].toInt() && one.keys <= call["max_k"].toInt()),
        "a sequence is longer than the stated maximum");
    TORCH_CHECK(is_flash || one.after < 0 || one.queries == one.keys,
                "not simulated: this causal mask");
    one.q = of_queries(q);
    one.k = of_keys(k);
    one.v = of_keys(v);
    one.out = of_queries(out);
    one.lse = lse.numel() == 0 ? Rows{} : of_queries(lse.mT());
    if (!is_backward) {
      one.Forward();
      continue;
    }
    one.grad_out = of_queries(grad_out);
    one.grad_q = of_queries(call.Result(0));
    one.grad_k = of_keys(call.Result(1));
    one.grad_v = of_keys(call.Result(2));
    one.Backward();
  }
}

// It has no CPU kernel.
void RunRmsNormBackward(const OpCall& call) {
  const Tensor rstd = call.TensorAt("rstd").reshape({-1, 1}), weight = call.TensorAt("weight");
  const auto rows = [&](const char* name) {
    return call.TensorAt(name).to(at::kFloat).reshape({rstd.size(0), -1});
  };
  const Tensor normed = rows("input").mul(rstd), upstream = rows("grad_out");
  const Tensor grad = weight.defined() ? upstream.mul(weight.flatten()) : upstream;
  CopyResult(call.results[0],
             grad.sub(normed.mul(grad.mul(normed).mean(1, /*keepdim=*/true))).mul(rstd));
  CopyResult(call.results[1], upstream.mul(normed).sum(0));
}

}  // namespace

Twin TwinOf(const std::string& name) {
  static const std::map<std::string, Twin> special = {
      {"aten::_flash_attention_forward", RunAttention},
      {"aten::_flash_attention_backward", RunAttention},
      {"aten::_efficient_attention_forward", RunAttention},
      {"aten::_efficient_attention_backward", RunAttention},
      {"aten::native_layer_norm", RunInFloat},
      {"aten::native_layer_norm_backward", RunInFloat},
      {"aten::_fused_rms_norm", RunInFloat},
      {"aten::_fused_rms_norm_backward", RunRmsNormBackward},
      {"aten::_upsample_bilinear2d_aa", RunInFloat},
      {"aten::_upsample_bicubic2d_aa", RunInFloat}};
  return special.contains(name) ? special.at(name) : RunOnCpu;
}

IValue MapTensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor())
    return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(MapTensors(item, change));
  return list;
}

}  // namespace sim_gpu
