#include "tests/sim_gpu/libraries/cudnn_graph.h"

#include <array>
#include <cmath>
#include <stdexcept>

#include "tests/sim_gpu/cuda/memory.h"
#include "tests/sim_gpu/effort/effort.h"
#include "tests/sim_gpu/libraries/numbers.h"

namespace sim_gpu {
namespace {

using Node = CudnnNode;

void Require(bool condition, const char* otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}

// One sequence's part of a tensor.
struct Block {
  explicit Block(int64_t heads = 0, int64_t rows = 0, int64_t columns = 0)
      : heads(heads), rows(rows), columns(columns), values(heads * rows * columns) {}

  template <typename Visit>
  void ForEach(Visit visit) {
    float* value = values.data();
    for (int64_t h = 0; h < heads; ++h) {
      for (int64_t r = 0; r < rows; ++r) {
        for (int64_t c = 0; c < columns; ++c) visit(*value++, h, r, c);
      }
    }
  }
  // An axis of size 1 is broadcast.
  float At(int64_t h, int64_t r, int64_t c) const {
    return values[((heads > 1) * h * rows + (rows > 1) * r) * columns + (columns > 1) * c];
  }

  int64_t heads, rows, columns;
  std::vector<float> values;
};

const Node& ResultOf(const Node& op) {
  for (const int name :
       {CUDNN_ATTR_OPERATION_MATMUL_CDESC, CUDNN_ATTR_OPERATION_POINTWISE_YDESC,
        CUDNN_ATTR_OPERATION_REDUCTION_YDESC, CUDNN_ATTR_OPERATION_RESHAPE_YDESC}) {
    if (const Node* const result = op.Child(name)) return *result;
  }
  throw std::runtime_error("not simulated: this kind of operation");
}

class Interpreter {
 public:
  Interpreter(const Node& graph, const Node& pack) {
    for (int i = 0; i < std::ssize(pack.values.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS)); ++i) {
      memory_[pack.Get(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, i)] =
          reinterpret_cast<char*>(pack.Get(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, i));
    }
    for (const auto& op : graph.children.at(CUDNN_ATTR_OPERATIONGRAPH_OPS)) {
      const Node& result = ResultOf(*op);
      makers_[result.id()] = {op.get(), &result};
      for (const auto& [name, children] : op->children) NoteTensor(children[0].get());
      if (const Node* const kind = op->Child(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR))
        is_causal_ |= kind->Get(CUDNN_ATTR_POINTWISE_MODE) == CUDNN_POINTWISE_CMP_GE;
      const Node* const left = op->Child(CUDNN_ATTR_OPERATION_MATMUL_ADESC);
      if (left == nullptr || ++products_ > 1) continue;
      // The first product is that of the scores.
      width_ = left->size(1) * left->size(3);
      query_lengths_ = op->Child(CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC);
      key_lengths_ = op->Child(CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC);
      Require(query_lengths_ && key_lengths_, "not simulated: sequences without lengths");
    }
  }

  // A sequence without queries is a gap between the others.
  void Run() {
    for (batch_ = 0; batch_ < batches_; ++batch_) {
      if (Read(*query_lengths_, batch_) == 0) continue;
      known_.clear();
      for (const auto& [id, maker] : makers_) Value(maker.second);
    }
  }

  double Flops() const {
    const auto lengths = [&](const Node* tensor) {
      return static_cast<const int*>(UploadedBytes(memory_.at(tensor->id())));
    };
    const int *queries = lengths(query_lengths_), *keys = lengths(key_lengths_);
    double pairs = 0;
    for (int64_t i = 0; i < batches_; ++i)
      pairs += is_causal_ ? CausalPairs(queries[i], keys[i], 0) : 1.0 * queries[i] * keys[i];
    return AttentionFlops(pairs, width_, /*backward=*/products_ > 2);
  }

 private:
  // Scalars come from the host, and are read at the call.
  void NoteTensor(const Node* tensor) {
    if (tensor == nullptr || tensor->type != CUDNN_BACKEND_TENSOR_DESCRIPTOR) return;
    NoteTensor(tensor->Child(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC));
    if (tensor->Get(CUDNN_ATTR_TENSOR_IS_VIRTUAL)) return;
    Require(memory_.contains(tensor->id()), "a tensor without memory");
    if (tensor->Get(CUDNN_ATTR_TENSOR_IS_BY_VALUE)) {
      scalars_[tensor->id()] = Read(*tensor, 0);
      return;
    }
    if (tensor->size(1) * tensor->size(2) > 1) batches_ = tensor->size(0);
    RequireOnDevice(memory_[tensor->id()], "cuDNN");
    Require(reinterpret_cast<uintptr_t>(memory_[tensor->id()]) %
                    tensor->Get(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT) ==
                0,
            "a tensor is not aligned as its descriptor says");
  }

  double Read(const Node& tensor, int64_t at) const {
    const void* const data = memory_.at(tensor.id());
    switch (tensor.element()) {
      case CUDNN_DATA_FLOAT:
        return static_cast<const float*>(data)[at];
      case CUDNN_DATA_BFLOAT16:
        return FromBf16(static_cast<const uint16_t*>(data)[at]);
      case CUDNN_DATA_INT32:
        return static_cast<const int32_t*>(data)[at];
      case CUDNN_DATA_INT64:
        return static_cast<const int64_t*>(data)[at];
      default:
        throw std::runtime_error("not simulated: a tensor of this type");
    }
  }

  // The sequence's first element, rows and columns.
  std::array<int64_t, 3> Extent(const Node& tensor) const {
    std::array<int64_t, 3> extent = {tensor.size(0) > 1 ? batch_ * tensor.stride(0) : 0,
                                     tensor.size(2), tensor.size(3)};
    const Node* const offsets = tensor.Child(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC);
    if (offsets == nullptr) return extent;
    const int axis = tensor.stride(2) >= tensor.stride(3) ? 2 : 3;
    extent[0] = Read(*offsets, batch_);
    extent[axis - 1] = (Read(*offsets, batch_ + 1) - extent[0]) / tensor.stride(axis);
    Require(extent[axis - 1] >= 0 && extent[axis - 1] <= tensor.size(axis),
            "ragged offsets out of range");
    return extent;
  }

  const Block& Value(const Node* tensor) {
    if (known_.contains(tensor->id())) return known_[tensor->id()];
    Block block = makers_.contains(tensor->id()) ? Compute(*makers_[tensor->id()].first, *tensor)
                                                 : Load(*tensor);
    if (tensor->element() == CUDNN_DATA_BFLOAT16) {
      for (float& x : block.values) x = FromBf16(ToBf16(x));
    }
    if (makers_.contains(tensor->id()) && !tensor->Get(CUDNN_ATTR_TENSOR_IS_VIRTUAL))
      Store(block, *tensor);
    return known_[tensor->id()] = std::move(block);
  }

  Block Load(const Node& tensor) const {
    if (scalars_.contains(tensor.id())) {
      Block block(1, 1, 1);
      block.values[0] = scalars_.at(tensor.id());
      return block;
    }
    const auto [first, rows, columns] = Extent(tensor);
    const int64_t strides[] = {tensor.stride(1), tensor.stride(2), tensor.stride(3)};
    Block block(tensor.size(1), rows, columns);
    block.ForEach([&](float& x, auto h, auto r, auto c) {
      x = Read(tensor, first + h * strides[0] + r * strides[1] + c * strides[2]);
    });
    return block;
  }

  void Store(Block& block, const Node& tensor) const {
    const Rows rows = {memory_.at(tensor.id()), tensor.element() == CUDNN_DATA_BFLOAT16,
                       tensor.stride(2), tensor.stride(1)};
    const int64_t first = Extent(tensor)[0], step = tensor.stride(3);
    block.ForEach([&](float x, auto h, auto r, auto c) { rows.Set(r, h, first + c * step, x); });
  }

  Block Compute(const Node& op, const Node& result) {
    if (const Node* const x = op.Child(CUDNN_ATTR_OPERATION_RESHAPE_XDESC)) {
      Require(result.stride(2) == x->stride(3) && result.stride(3) == x->stride(2),
              "not simulated: a reshape that is no transpose");
      const Block& from = Value(x);
      Block block(from.heads, from.columns, from.rows);
      block.ForEach([&](float& y, auto h, auto r, auto c) { y = from.At(h, c, r); });
      return block;
    }
    if (op.Child(CUDNN_ATTR_OPERATION_MATMUL_ADESC)) return Product(op);
    return op.Child(CUDNN_ATTR_OPERATION_REDUCTION_XDESC) ? Reduce(op, result) : Pointwise(op);
  }

  // Consecutive heads of A share a head of B.
  Block Product(const Node& op) {
    const Block &a = Value(op.Child(CUDNN_ATTR_OPERATION_MATMUL_ADESC)),
                &b = Value(op.Child(CUDNN_ATTR_OPERATION_MATMUL_BDESC));
    const auto check = [&](int name, int64_t size) {
      Require(!op.Child(name) || Value(op.Child(name)).values[0] == size,
              "a sequence's length disagrees with its offsets");
    };
    check(CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, a.rows);
    check(CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, b.columns);
    check(CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, a.columns);
    Require(a.columns == b.rows, "the factors of a product do not fit");
    Block block(a.heads, a.rows, b.columns);
    for (int64_t row = 0; row < a.heads * a.rows; ++row) {
      const float* const right =
          b.values.data() + row / a.rows / (a.heads / b.heads) * b.rows * b.columns;
      for (int64_t k = 0; k < a.columns; ++k) {
        AddScaled(block.values.data() + row * b.columns, a.values[row * a.columns + k],
                  right + k * b.columns, b.columns);
      }
    }
    return block;
  }

  // Over a row, or over the heads that share a KV head.
  Block Reduce(const Node& op, const Node& result) {
    const int64_t kind =
        op.Child(CUDNN_ATTR_OPERATION_REDUCTION_DESC)->Get(CUDNN_ATTR_REDUCTION_OPERATOR);
    Require(kind == CUDNN_REDUCE_TENSOR_ADD || kind == CUDNN_REDUCE_TENSOR_MAX,
            "not simulated: this reduction");
    Block from = Value(op.Child(CUDNN_ATTR_OPERATION_REDUCTION_XDESC));
    Block block(result.size(1), from.rows, result.size(3));
    if (kind == CUDNN_REDUCE_TENSOR_MAX) block.values.assign(block.values.size(), -INFINITY);
    const int64_t group = from.heads / block.heads;
    from.ForEach([&](float x, auto h, auto r, auto c) {
      float& y =
          block.values[(h / group * block.rows + r) * block.columns + (block.columns > 1) * c];
      y = kind == CUDNN_REDUCE_TENSOR_ADD ? y + x : std::max(y, x);
    });
    return block;
  }

  Block Pointwise(const Node& op) {
    const Node& kind = *op.Child(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
    const Node* const first = op.Child(CUDNN_ATTR_OPERATION_POINTWISE_XDESC);
    const auto input = [&](int name) -> const Block& {
      return Value(op.Child(name) != nullptr ? op.Child(name) : first);
    };
    const Block& xs = Value(first);
    const Block& bs = input(CUDNN_ATTR_OPERATION_POINTWISE_BDESC);
    const Block& ts = input(CUDNN_ATTR_OPERATION_POINTWISE_TDESC);
    if (kind.Get(CUDNN_ATTR_POINTWISE_MODE) == CUDNN_POINTWISE_GEN_INDEX) {
      const bool of_rows = kind.Get(CUDNN_ATTR_POINTWISE_AXIS) == 2;
      Block block(1, of_rows ? xs.rows : 1, of_rows ? 1 : xs.columns);
      block.ForEach([](float& y, auto, auto r, auto c) { y = r + c; });
      return block;
    }
    const auto joint = [&](int64_t Block::* axis) {
      return xs.*axis != 1 ? xs.*axis : bs.*axis != 1 ? bs.*axis : ts.*axis;
    };
    Block block(joint(&Block::heads), joint(&Block::rows), joint(&Block::columns));
    const auto apply = [&](auto function) {
      block.ForEach([&](float& y, auto h, auto r, auto c) {
        y = function(xs.At(h, r, c), bs.At(h, r, c), ts.At(h, r, c));
      });
      return std::move(block);
    };
#define SIM_GPU_MODE(name, formula)                                                         \
  case CUDNN_POINTWISE_##name:                                                              \
    return apply([](float x, [[maybe_unused]] float b, [[maybe_unused]] float t) -> float { \
      return formula;                                                                       \
    })
    switch (kind.Get(CUDNN_ATTR_POINTWISE_MODE)) {
      SIM_GPU_MODE(IDENTITY, x);
      SIM_GPU_MODE(EXP, std::exp(x));
      SIM_GPU_MODE(LOG, std::log(x));
      SIM_GPU_MODE(ADD, x + b);
      SIM_GPU_MODE(SUB, x - b);
      SIM_GPU_MODE(MUL, x * b);
      SIM_GPU_MODE(DIV, x / b);
      SIM_GPU_MODE(CMP_LT, x < b);
      SIM_GPU_MODE(CMP_LE, x <= b);
      SIM_GPU_MODE(CMP_GT, x > b);
      SIM_GPU_MODE(CMP_GE, x >= b);
      SIM_GPU_MODE(LOGICAL_AND, x && b);
      SIM_GPU_MODE(BINARY_SELECT, t ? x : b);
      default:
        throw std::runtime_error("not simulated: this pointwise op");
    }
#undef SIM_GPU_MODE
  }

  std::map<int64_t, char*> memory_;
  std::map<int64_t, float> scalars_;
  std::map<int64_t, std::pair<const Node*, const Node*>> makers_;  // Each result's op and tensor.
  std::map<int64_t, Block> known_;
  int64_t batches_ = 0, batch_ = 0;
  const Node *query_lengths_ = nullptr, *key_lengths_ = nullptr;
  int64_t products_ = 0, width_ = 0;
  bool is_causal_ = false;
};

}  // namespace

std::function<void()> InterpretCudnn(std::shared_ptr<const CudnnNode> graph,
                                     const CudnnNode& pack) {
  Interpreter interpreter(*graph, pack);
  return [graph = std::move(graph), interpreter = std::move(interpreter)] {
    Interpreter(interpreter).Run();
  };
}

double CudnnFlops(const CudnnNode& graph, const CudnnNode& pack) {
  return Interpreter(graph, pack).Flops();
}

}  // namespace sim_gpu
