#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "kernels/margins.h"
#include "model/config/adapter_room.h"
#include "model/lora/adapter.h"

namespace cohort {

// The right to write into one part of an AdapterRoom.
struct AdapterSlot {
  std::vector<at::Tensor> matrices;  // With their room, by site. Empty for no slot.
  AdapterRoom room;
  bool before = false;          // It is the part on the left.
  bool backward = false;        // It includes the rows below.
  bool follows = false;         // Another adapter writes there, and this one only reads.
  std::shared_ptr<void> lease;  // Frees the slot.
};

// An adapter in the type and the shapes that the decoder multiplies with. It is never merged into
// the base weights, where bfloat16 would round most updates away.
class AdapterWeights {
 public:
  // A product that includes the adapter: [x, x @ down] @ matrix, for an x that has `margins`.
  // Quantised weights have no `matrix`: each product writes them out, with `up` beside them.
  struct Folded {
    kernels::Margins margins;
    at::Tensor down, matrix, up;
  };

  struct Factors {
    at::Tensor a;              // [modules * rank, inputs]. Undefined where no module is targeted.
    at::Tensor b;              // [all outputs, modules * rank]: block-diagonal, and already scaled.
    Folded forward, backward;  // Without margins where nothing is folded.
  };

  // Without a slot, the factors have memory and products of their own.
  AdapterWeights(const ModelConfig& model, const LoraConfig& lora, at::TensorOptions options,
                 AdapterSlot slot = {});

  // Copies in place, so that captured CUDA graphs see the new weights. Leaves a slot alone that
  // follows another adapter.
  void Load(const at::Tensor& flat);

  const AdapterLayout& layout() const { return layout_; }
  const Factors& factors(int site) const { return factors_[site]; }

 private:
  AdapterLayout layout_;
  std::shared_ptr<void> lease_;
  std::vector<Factors> factors_;
  std::vector<int> own_sites_;  // Those that Load writes.
};

}  // namespace cohort
