#pragma once

#include "kernels/experts.h"
#include "kernels/routing.h"
#include "model/decoder/part.h"

namespace cohort {

// A layer's router and its frozen experts.
class RoutedExperts {
 public:
  // What Backward needs from Forward.
  struct Saved {
    at::Tensor logits;  // [tokens, experts] float32
    kernels::Routing routing;
    at::Tensor gate_up;  // By place.
  };

  // router: [experts, hidden]. scales: [experts] float32 for their results, or undefined.
  static absl::StatusOr<RoutedExperts> Load(const Part::Source& source, at::Tensor router,
                                            at::Tensor scales = {});

  // The router reads `seen` and the experts x. The result is undefined unless the pass asks for it.
  at::Tensor Forward(const at::Tensor& seen, const at::Tensor& x, const PartPass& pass,
                     Saved& saved) const;
  // The gradients of `seen` and of x.
  std::pair<at::Tensor, at::Tensor> Backward(const at::Tensor& grad, const Saved& saved) const;

 private:
  // Applies `scales_` to a value for each pair.
  at::Tensor Scaled(const at::Tensor& values, const kernels::Routing& routing) const;

  int layer_ = 0;
  MixtureConfig config_;
  kernels::Activation activation_ = kernels::Activation::kSilu;
  at::Tensor router_, scales_;
  kernels::Experts gate_up_, down_;
};

}  // namespace cohort
