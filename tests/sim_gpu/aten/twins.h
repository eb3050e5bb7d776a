#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>

namespace sim_gpu {

// A call of an ATen op, with CPU tensors over the device's memory.
struct OpCall {
  const c10::IValue& operator[](const char* name) const {
    return arguments[op.schema().argumentIndexWithName(name).value()];
  }
  at::Tensor TensorAt(const char* name) const {
    return (*this)[name].isNone() ? at::Tensor() : (*this)[name].toTensor();
  }
  at::Tensor Result(int index) const { return results[index].toTensor(); }

  c10::OperatorHandle op;
  torch::jit::Stack arguments, results;
  std::optional<std::pair<size_t, uint64_t>> seed;  // The generator's place, and its seed.
};

// Writes a call's results as the op's CUDA kernel would. For most ops that is their CPU kernel.
using Twin = void (*)(const OpCall&);
Twin TwinOf(const std::string& op);

// The value with `change` applied to its tensor, or to each of its list's.
c10::IValue MapTensors(const c10::IValue& value,
                       const std::function<at::Tensor(const at::Tensor&)>& change);

}  // namespace sim_gpu
