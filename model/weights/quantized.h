#pragma once

#include <optional>
#include <string>

#include "kernels/quantized.h"
#include "model/weights/weight_source.h"

// The formats of quantised weights. A matrix goes by the name that it would have if it were plain,
// such as "….up_proj.weight".
namespace cohort {

bool IsQuantized(const WeightSource& weights, const std::string& name);

// On the CPU. With a cut, it checks the shape and reads only that part of the codes.
absl::StatusOr<kernels::QuantizedMatrix> ReadQuantized(WeightSource& weights,
                                                       const std::string& name,
                                                       const std::optional<Cut>& cut = {});

// The cut's columns must be whole bytes.
kernels::QuantizedMatrix CutQuantized(const kernels::QuantizedMatrix& matrix, const Cut& cut);

// The name of the matrix whose codes a checkpoint's tensor holds, or else the tensor's own. Nothing
// for scales and other such companions.
std::optional<std::string> PlainName(const std::string& tensor);

// Gives the codes of bitsandbytes, without nested scales. The result is on `device`, which holds
// only a part of `matrix` at a time.
kernels::QuantizedMatrix QuantizeNf4(const at::Tensor& matrix, at::Device device);

}  // namespace cohort
