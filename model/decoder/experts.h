#pragma once

#include "kernels/experts.h"
#include "model/decoder/part.h"

namespace cohort {

// A layer's router and its frozen experts. A *pair* is a token with one of the experts that it
// took.
class RoutedExperts {
 public:
  // What Backward needs from Forward.
  struct Saved {
    at::Tensor logits;         // [tokens, experts] float32
    at::Tensor chosen;         // [tokens, chosen] int64
    at::Tensor order, places;  // The pairs by expert, and each pair's place in that.
    at::Tensor ends;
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
  void Route(const at::Tensor& seen, const PartPass& pass, Saved& saved) const;
  // [tokens, chosen] float32, before `scales_`.
  at::Tensor Shares(const Saved& saved) const;
  at::Tensor Scaled(const at::Tensor& shares, const Saved& saved) const;
  // From [tokens, width] to a row for each place, and back by adding up.
  at::Tensor Spread(const at::Tensor& x, const Saved& saved) const;
  at::Tensor Collect(const at::Tensor& x, const Saved& saved) const;

  int layer_ = 0;
  MixtureConfig config_;
  kernels::Activation activation_ = kernels::Activation::kSilu;
  at::Tensor router_, scales_, ids_;
  kernels::Experts gate_up_, down_;
};

}  // namespace cohort
