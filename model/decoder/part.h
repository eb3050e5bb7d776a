#pragma once

#include <any>
#include <memory>
#include <string>
#include <vector>

#include "model/decoder/decoder_input.h"

namespace cohort {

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

  const DecoderInput& input;
  const kernels::Rotary& rotary;
  Until until = Until::kOutput;
  at::Tensor output_rows;  // Only a mixer gets them. Undefined for all.
  // The adapter for the part's input rows, and for those of its result.
  LoraPass lora, output_lora;
};

// A layer's mixer or feed-forward part. The norms and the residual stream around it are the
// decoder's. Tensors are [rows, hidden].
class Part {
 public:
  // What a part is loaded from. Its linear sites are loaded already.
  struct Source {
    absl::StatusOr<kernels::Norm> LoadNorm(const std::string& name, int width) const;

    const ModelConfig& config;
    int layer;
    WeightSource& weights;
    std::vector<Linear> linears;
  };

  virtual ~Part() = default;

  // The products that read the part's input, and that give its result.
  const Linear& first() const { return linears_.front(); }
  const Linear& last() const { return linears_.back(); }

  // Fills `saved` for Backward. The result is undefined unless the pass asks for it.
  virtual at::Tensor Forward(const at::Tensor& x, const PartPass& pass, std::any& saved) const = 0;
  // Adds the adapter's gradient to the flat buffer `gradient`. With `result` it returns that of x.
  virtual at::Tensor Backward(const at::Tensor& grad, const PartPass& pass, const std::any& saved,
                              const at::Tensor& gradient, bool result) const = 0;

 protected:
  explicit Part(const Source& source) : linears_(source.linears) {}

 private:
  const std::vector<Linear> linears_;
};

absl::StatusOr<std::unique_ptr<const Part>> LoadAttention(const Part::Source& source);
absl::StatusOr<std::unique_ptr<const Part>> LoadMlp(const Part::Source& source);

}  // namespace cohort
