#include "tests/sim_gpu/aten/op_effort.h"

#include <ATen/core/Tensor.h>

#include "tests/sim_gpu/effort/effort.h"

namespace sim_gpu {
namespace {

double Bytes(const c10::IValue& value) {
  double bytes = 0;
  if (value.isTensorList()) {
    for (const c10::IValue& item : value.toListRef()) bytes += Bytes(item);
  }
  if (!value.isTensor() || !value.toTensor().defined() || !value.toTensor().is_cuda()) return bytes;
  const at::Tensor& tensor = value.toTensor();
  bytes = tensor.element_size();
  for (int dim = 0; dim < tensor.dim(); ++dim) bytes *= tensor.stride(dim) ? tensor.size(dim) : 1;
  return bytes;
}

struct Arguments {
  // Null if the op has none of that name, or it is not given.
  const c10::IValue* operator[](const char* name) const {
    const std::optional<int> index = schema.argumentIndexWithName(name);
    if (!index || values[*index].isNone()) return nullptr;
    return values[*index].isTensor() && !values[*index].toTensor().defined() ? nullptr
                                                                             : &values[*index];
  }

  const c10::FunctionSchema& schema;
  c10::ArrayRef<c10::IValue> values;
};

double AttentionFlopsOf(const Arguments& call) {
  const at::Tensor &q = call["query"]->toTensor(), &k = call["key"]->toTensor();
  double pairs = 0;
  if (call["cum_seq_q"] == nullptr) {
    pairs = 1.0 * q.size(0) * q.size(1) * k.size(1);
  } else {
    const at::Tensor& starts = call["cum_seq_q"]->toTensor();
    const int* const queries = Uploaded(starts.const_data_ptr<int>());
    const int* const keys = Uploaded(call["cum_seq_k"]->toTensor().const_data_ptr<int>());
    const int64_t window = call["window_size_left"] ? call["window_size_left"]->toInt() + 1 : 0;
    for (int64_t i = 0; i + 1 < starts.numel(); ++i) {
      const int64_t rows = queries[i + 1] - queries[i], columns = keys[i + 1] - keys[i];
      pairs += call["is_causal"]->toBool() ? CausalPairs(rows, columns, window) : rows * columns;
    }
  }
  return AttentionFlops(pairs, q.size(-2) * q.size(-1), call.schema.name().ends_with("backward"));
}

}  // namespace

void AddOpEffort(cudaStream_t stream, const c10::FunctionSchema& schema,
                 c10::ArrayRef<c10::IValue> arguments, c10::ArrayRef<c10::IValue> results) {
  const Arguments call = {schema, arguments};
  if (call["query"] != nullptr) return AddEffort(stream, "attention", {AttentionFlopsOf(call)});
  double read = 0, written = 0;
  for (const c10::IValue& result : results) written += Bytes(result);
  const std::string& name = schema.name();
  const bool overwrites = name == "aten::copy_" || name == "aten::fill_" || name == "aten::zero_";
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!schema.arguments()[i].is_out() && !(overwrites && i == 0)) read += Bytes(arguments[i]);
  }
  if (name == "aten::_grouped_mm") {
    const double flops = 2.0 * arguments[0].toTensor().numel() * results[0].toTensor().size(1);
    return AddEffort(stream, "products", {flops, read + written});
  }
  // These touch only the rows that they pick.
  if (call["index"] || call["indices"])
    read = written = call["source"] ? Bytes(*call["source"]) : written;
  AddEffort(stream, "other", {0, read + written});
}

}  // namespace sim_gpu
