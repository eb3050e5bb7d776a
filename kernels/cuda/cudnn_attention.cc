#include "kernels/cuda/cudnn_attention.h"

#include <cudnn_frontend.h>

#include <map>
#include <mutex>

#include "runtime/base/log.h"

namespace cohort::kernels::cuda {
namespace {

namespace fe = cudnn_frontend;
using GraphTensor = std::shared_ptr<fe::graph::Tensor_attributes>;

enum TensorId : int64_t {
  kQ = 1,
  kK,
  kV,
  kOut,
  kLse,
  kGradOut,
  kGradQ,
  kGradK,
  kGradV,
  kQueryLengths,
  kKeyLengths,
  kQueryOffsets,
  kKeyOffsets,
  kLseOffsets,
  kOutOffsets,
};

void Check(fe::error_t error) {
  if (error.is_bad()) throw std::runtime_error("cuDNN: " + error.get_message());
}

void Check(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("cuDNN: ") + cudnnGetErrorString(status));
}

class GraphBuilder {
 public:
  GraphBuilder(const CudnnShape& shape, fe::graph::Graph& graph) : shape_(shape), graph_(graph) {}

  void Describe() {
    graph_.set_io_data_type(fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    const GraphTensor q = Queries(Input(), kQ), k = Keys(Input(), kK), v = Keys(Input(), kV);
    if (!shape_.backward) {
      // Only this form takes every mask, so it serves both passes.
      const auto [out, lse] =
          graph_.sdpa(q, k, v,
                      Masked(fe::graph::SDPA_attributes())
                          .set_generate_stats(true)
                          .set_implementation(fe::AttentionImplementation_t::COMPOSITE));
      Outputs(out, kOut)->set_output(true);
      Lse(lse)->set_output(true);
      return;
    }
    const auto [grad_q, grad_k, grad_v] = graph_.sdpa_backward(
        q, k, v, Outputs(Input(), kOut), Outputs(Input(), kGradOut), Lse(Input()),
        Masked(fe::graph::SDPA_backward_attributes())
            .set_max_total_seq_len_q(shape_.queries)
            .set_max_total_seq_len_kv(shape_.keys));
    Queries(grad_q, kGradQ)->set_output(true);
    Keys(grad_k, kGradK)->set_output(true);
    Keys(grad_v, kGradV)->set_output(true);
  }

 private:
  GraphTensor Input() { return graph_.tensor(fe::graph::Tensor_attributes()); }

  GraphTensor List(TensorId id, int64_t size, fe::DataType_t type) {
    GraphTensor list = Input();
    list->set_uid(id).set_dim({size, 1, 1, 1}).set_stride({1, 1, 1, 1}).set_data_type(type);
    return list;
  }

  GraphTensor Offsets(TensorId id) { return List(id, shape_.sequences + 1, fe::DataType_t::INT64); }

  // Gives `tensor` the layout [tokens, heads, width], whose rows may lie apart.
  GraphTensor Packed(const GraphTensor& tensor, TensorId id, int64_t heads, int64_t width,
                     const GraphTensor& offsets, int64_t stride = 0) const {
    stride = std::max(stride, heads * width);
    tensor->set_uid(id)
        .set_dim({shape_.sequences, heads, shape_.longest, width})
        .set_stride({shape_.longest * stride, width, stride, 1})
        .set_ragged_offset(offsets);
    return tensor;
  }

  GraphTensor Outputs(const GraphTensor& tensor, TensorId id) const {
    return Packed(tensor, id, shape_.heads, shape_.head_dim, out_offsets_, shape_.out_stride);
  }

  GraphTensor Queries(const GraphTensor& tensor, TensorId id) const {
    return Packed(tensor, id, shape_.heads, shape_.head_dim, query_offsets_);
  }

  GraphTensor Keys(const GraphTensor& tensor, TensorId id) const {
    return Packed(tensor, id, shape_.kv_heads, shape_.head_dim, key_offsets_);
  }

  GraphTensor Lse(const GraphTensor& tensor) {
    tensor->set_data_type(fe::DataType_t::FLOAT);
    return Packed(tensor, kLse, shape_.heads, 1, Offsets(kLseOffsets));
  }

  template <typename Attributes>
  Attributes Masked(Attributes attributes) {
    attributes.set_attn_scale(shape_.scale)
        .set_padding_mask(true)
        .set_seq_len_q(List(kQueryLengths, shape_.sequences, fe::DataType_t::INT32))
        .set_seq_len_kv(List(kKeyLengths, shape_.sequences, fe::DataType_t::INT32));
    if (!shape_.causal) return attributes;
    attributes.set_diagonal_alignment(fe::DiagonalAlignment_t::BOTTOM_RIGHT)
        .set_diagonal_band_right_bound(0);
    if (shape_.window > 0) attributes.set_diagonal_band_left_bound(shape_.window);
    return attributes;
  }

  const CudnnShape& shape_;
  fe::graph::Graph& graph_;
  const GraphTensor query_offsets_ = Offsets(kQueryOffsets);
  const GraphTensor key_offsets_ = Offsets(kKeyOffsets);
  const GraphTensor out_offsets_ = Offsets(kOutOffsets);
};

// One device's handle and plans.
struct Planner {
  // Null for a shape that cuDNN cannot run.
  const fe::graph::Graph* Find(const CudnnShape& shape) {
    const auto [entry, is_new] = graphs.try_emplace(shape);
    if (!is_new) return entry->second.get();
    try {
      if (handle == nullptr) Check(cudnnCreate(&handle));
      auto graph = std::make_unique<fe::graph::Graph>();
      GraphBuilder(shape, *graph).Describe();
      Check(graph->build(handle, {fe::HeurMode_t::A}));
      entry->second = std::move(graph);
    } catch (const std::exception& error) {
      if (!std::exchange(has_warned, true)) {
        LogWarning("attention runs on slower kernels where it cannot use ", error.what());
      }
    }
    return entry->second.get();
  }

  std::mutex mutex;
  cudnnHandle_t handle = nullptr;
  std::map<CudnnShape, std::unique_ptr<fe::graph::Graph>> graphs;
  bool has_warned = false;
};

Planner& CurrentPlanner() {
  static std::mutex mutex;
  static auto* const planners = new std::map<int, Planner>;
  int device = 0;
  cudaGetDevice(&device);
  const std::lock_guard lock(mutex);
  return (*planners)[device];
}

}  // namespace

std::optional<int64_t> CudnnWorkspaceBytes(const CudnnShape& shape) {
  Planner& planner = CurrentPlanner();
  const std::lock_guard lock(planner.mutex);
  const fe::graph::Graph* const graph = planner.Find(shape);
  if (graph == nullptr) return std::nullopt;
  int64_t bytes = 0;
  Check(graph->get_workspace_size(bytes));
  return bytes;
}

void RunCudnn(const CudnnCall& call, Stream stream) {
  std::unordered_map<int64_t, void*> pointers = {
      {kQ, call.q},
      {kK, call.k},
      {kV, call.v},
      {kOut, call.out},
      {kLse, call.lse},
      {kQueryLengths, const_cast<int*>(call.query_lengths)},
      {kKeyLengths, const_cast<int*>(call.key_lengths)},
      {kQueryOffsets, const_cast<int64_t*>(call.query_offsets)},
      {kKeyOffsets, const_cast<int64_t*>(call.key_offsets)},
      {kLseOffsets, const_cast<int64_t*>(call.lse_offsets)},
      {kOutOffsets, const_cast<int64_t*>(call.out_offsets)}};
  if (call.shape.backward) {
    pointers.insert({{kGradOut, call.grad_out},
                     {kGradQ, call.grad_q},
                     {kGradK, call.grad_k},
                     {kGradV, call.grad_v}});
  }
  Planner& planner = CurrentPlanner();
  const std::lock_guard lock(planner.mutex);
  Check(cudnnSetStream(planner.handle, stream));
  Check(planner.graphs.at(call.shape)->execute(planner.handle, pointers, call.workspace));
}

}  // namespace cohort::kernels::cuda
