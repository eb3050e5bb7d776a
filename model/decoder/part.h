#pragma once

#include <any>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "model/decoder/decoder_input.h"
#include "runtime/comm/shard_group.h"

namespace cohort {

// What the layers of one pass share.
struct PassState {
  std::map<int, kernels::Rotary> rotaries;  // By rope.
  at::Tensor embeddings;                    // Only where each layer has an input of its own.
  // By the layer that computes them: keys and values that later layers read, and the sum of those
  // layers' gradients of them.
  std::map<int, kernels::Qkv> shared, shared_gradients;
};

// What a part is asked for in one pass over a batch.
struct PartPass {
  enum class Until {
    kCache,        // Only what later tokens need of these.
    kActivations,  // Only what Backward needs.
    kOutput,
  };

  // Leaves only the rows that the result has, and spreads those back out among zeros.
  at::Tensor Narrow(const at::Tensor& x) const {
    return output_rows.defined() ? x.index_select(0, output_rows) : x;
  }
  at::Tensor Widen(const at::Tensor& x) const {
    if (!output_rows.defined()) return x;
    return x.new_zeros({input.tokens.size(0), x.size(1)}).index_copy_(0, output_rows, x);
  }
  // From a tensor with all the batch's rows, those of the part's input.
  at::Tensor Select(const at::Tensor& all) const {
    return input_rows.defined() ? all.index_select(0, input_rows) : all;
  }

  const DecoderInput& input;
  PassState& state;
  Until until = Until::kOutput;
  // Undefined for all. The last mixer has the second, and the parts after it the first.
  at::Tensor input_rows, output_rows;
  // The adapter for the part's input rows, and for those of its result.
  LoraPass lora, output_lora;
};

// One part of a layer. The norms and the residual stream around it are the
// decoder's. Tensors are [rows, hidden]. In a shard, the result and the input's gradient are terms
// that the decoder adds up.
class Part {
 public:
  // What a part is loaded from. Its linear sites are loaded already.
  struct Source {
    absl::StatusOr<kernels::Norm> LoadNorm(const std::string& name, int width) const;
    // A tensor outside the layers, which is loaded once for all the parts that ask for it.
    absl::StatusOr<at::Tensor> LoadShared(const std::string& name, at::IntArrayRef sizes) const;
    // A tensor's name, from what follows the layer's number in it.
    std::string Name(const std::string& rest) const;

    const ModelConfig& config;
    const PartShape& shape;
    int layer;
    WeightSource& weights;
    std::map<std::string, at::Tensor>& shared;
    const ShardGroup& shards;  // It outlives the part.
    std::vector<Linear> linears;
  };

  virtual ~Part() = default;

  // For the part's input, and for the gradient of its result.
  kernels::Margins InputMargins(const LoraPass& lora) const {
    return linears_.empty() ? kernels::Margins() : first().InputMargins(lora);
  }
  kernels::Margins GradientMargins(const LoraPass& lora) const {
    return linears_.empty() ? kernels::Margins() : last().GradientMargins(lora);
  }

  // Whether the result is the whole sum, in a shard too.
  virtual bool gives_whole() const { return false; }

  // Fills `saved` for Backward. The result is undefined unless the pass asks for it.
  virtual at::Tensor Forward(const at::Tensor& x, const PartPass& pass, std::any& saved) const = 0;
  // Adds the adapter's gradient to the flat buffer `gradient`. With `result` it returns that of x.
  virtual at::Tensor Backward(const at::Tensor& grad, const PartPass& pass, const std::any& saved,
                              const at::Tensor& gradient, bool result) const = 0;

 protected:
  explicit Part(const Source& source) : linears_(source.linears) {}

  // The products that read the part's input, and that give its result.
  const Linear& first() const { return linears_.front(); }
  const Linear& last() const { return linears_.back(); }

 private:
  const std::vector<Linear> linears_;
};

absl::StatusOr<std::unique_ptr<const Part>> LoadAttention(const Part::Source& source);
absl::StatusOr<std::unique_ptr<const Part>> LoadDeltaNet(const Part::Source& source);
absl::StatusOr<std::unique_ptr<const Part>> LoadMlp(const Part::Source& source);
absl::StatusOr<std::unique_ptr<const Part>> LoadMixture(const Part::Source& source);
absl::StatusOr<std::unique_ptr<const Part>> LoadMlpAndMixture(const Part::Source& source);
absl::StatusOr<std::unique_ptr<const Part>> LoadLayerInput(const Part::Source& source);

}  // namespace cohort
