#pragma once

#include <cudnn.h>

#include <functional>
#include <map>
#include <memory>
#include <vector>

namespace sim_gpu {

// What was set on one of cuDNN's descriptors.
struct CudnnNode {
  int64_t Get(int name, int index = 0) const {
    return values.contains(name) ? values.at(name).at(index) : 0;
  }
  const CudnnNode* Child(int name) const {
    return children.contains(name) ? children.at(name).at(0).get() : nullptr;
  }

  // Of a tensor, whose axes are batch, head, row and column.
  int64_t id() const { return Get(CUDNN_ATTR_TENSOR_UNIQUE_ID); }
  int64_t size(int axis) const { return Get(CUDNN_ATTR_TENSOR_DIMENSIONS, axis); }
  int64_t stride(int axis) const { return Get(CUDNN_ATTR_TENSOR_STRIDES, axis); }
  int64_t element() const { return Get(CUDNN_ATTR_TENSOR_DATA_TYPE); }

  cudnnBackendDescriptorType_t type;
  std::map<int, std::vector<int64_t>> values;
  std::map<int, std::vector<std::shared_ptr<const CudnnNode>>> children;
};

// What a run of an operation graph computes, on the memory of a variant pack. It interprets the
// products, pointwise ops and reductions that cuDNN's front end makes of attention, a sequence at a
// time. Both this and its result throw if the graph and the memory disagree.
std::function<void()> InterpretCudnn(std::shared_ptr<const CudnnNode> graph, const CudnnNode& pack);

// That run's arithmetic, over the pairs that its mask lets through. A window is not counted.
double CudnnFlops(const CudnnNode& graph, const CudnnNode& pack);

}  // namespace sim_gpu
