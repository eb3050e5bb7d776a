#include "model/decoder/linear.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>

#include "kernels/layer_ops.h"

namespace cohort {
namespace {

at::Tensor Drop(const at::Tensor& x, const LoraPass& lora, const AdapterLayout::Module& module) {
  const auto probability = static_cast<float>(lora.weights->layout().config().dropout);
  return kernels::Dropout(x, lora.dropout_keys, module.id, probability);
}

}  // namespace

at::Tensor Linear::Forward(const at::Tensor& x, const LoraPass& lora, Saved& saved) const {
  if (lora.weights == nullptr || !lora.weights->factors(layer, projection).a.defined()) {
    return at::linear(x, weight, bias);
  }
  const auto& [a, b] = lora.weights->factors(layer, projection);
  saved.input = x;
  if (lora.dropout_keys.defined()) {
    const auto modules = lora.weights->layout().modules(layer, projection);
    std::vector<at::Tensor> parts = a.chunk(std::ssize(modules));
    for (size_t i = 0; i < parts.size(); ++i) parts[i] = Drop(x, lora, modules[i]).mm(parts[i].t());
    saved.low_rank = at::cat(parts, 1);
  } else {
    saved.low_rank = x.mm(a.t());
  }
  // The small term goes first, so that the large product adds it in float32 before rounding. Added
  // to a rounded bfloat16 output, a small update would vanish.
  return at::linear(saved.low_rank, b, bias).addmm_(x, weight.t());
}

at::Tensor Linear::Backward(const at::Tensor& grad, const LoraPass& lora, const Saved& saved,
                            const at::Tensor& gradient) const {
  const AdapterLayout& layout = lora.weights->layout();
  const auto modules = layout.modules(layer, projection);
  if (modules.empty()) return grad.mm(weight);
  const auto& [a, b] = lora.weights->factors(layer, projection);
  const int64_t rank = layout.config().rank;
  const at::Tensor grad_low_rank = grad.mm(b);
  at::Tensor grad_input;
  for (int64_t i = 0; i < std::ssize(modules); ++i) {
    const AdapterLayout::Module& module = modules[i];
    layout.B(gradient, module)
        .add_(kernels::MatmulFloat(grad.narrow(1, module.first_output, module.outputs).t(),
                                   saved.low_rank.narrow(1, i * rank, rank)),
              layout.config().Scale());
    if (!lora.dropout_keys.defined()) continue;
    const at::Tensor grad_part = grad_low_rank.narrow(1, i * rank, rank);
    layout.A(gradient, module)
        .add_(kernels::MatmulFloat(grad_part.t(), Drop(saved.input, lora, module)));
    const at::Tensor through = Drop(grad_part.mm(a.narrow(0, i * rank, rank)), lora, module);
    grad_input = i == 0 ? through : grad_input.add_(through);
  }
  if (!lora.dropout_keys.defined()) {
    layout.StackedA(gradient, modules).add_(kernels::MatmulFloat(grad_low_rank.t(), saved.input));
    grad_input = grad_low_rank.mm(a);
  }
  return grad_input.addmm_(grad, weight);
}

}  // namespace cohort
