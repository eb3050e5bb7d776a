// A gated MLP, as a layer's feed-forward part.

#include "model/decoder/part.h"

namespace cohort {
namespace {

class Mlp : public Part {
 public:
  explicit Mlp(const Source& source)
      : Part(source),
        activation_(source.config.gelu ? kernels::Activation::kGeluTanh
                                       : kernels::Activation::kSilu) {}

  at::Tensor Forward(const at::Tensor& x, const PartPass& pass, std::any& kept) const override {
    Saved& saved = kept.emplace<Saved>();
    saved.gate_up = first().Forward(x, pass.lora, saved.first);
    // The kernel that does both has a block for 16 rows, so a decode step would not fill a card.
    if (pass.input.decode != nullptr) {
      const at::Tensor gated =
          kernels::GatedActivation(saved.gate_up, activation_, last().InputMargins(pass.lora));
      return last().Forward(gated, pass.lora, saved.last);
    }
    return last().Forward({saved.gate_up, activation_}, pass.lora, saved.last,
                          pass.until == PartPass::Until::kOutput);
  }

  at::Tensor Backward(const at::Tensor& grad, const PartPass& pass, const std::any& kept,
                      const at::Tensor& gradient, bool result) const override {
    const auto& saved = std::any_cast<const Saved&>(kept);
    const at::Tensor flow = last().Backward(grad, pass.lora, saved.last, gradient);
    return first().Backward(flow, {saved.gate_up, activation_}, pass.lora, saved.first, gradient,
                            result);
  }

 private:
  struct Saved {
    Linear::Saved first, last;
    at::Tensor gate_up;
  };

  const kernels::Activation activation_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<const Part>> LoadMlp(const Part::Source& source) {
  return std::make_unique<Mlp>(source);
}

}  // namespace cohort
