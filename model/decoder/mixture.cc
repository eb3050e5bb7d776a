// Mixtures of experts, as a layer's feed-forward part.

#include <ATen/ops/sigmoid_backward.h>

#include <cmath>

#include "model/decoder/experts.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// Qwen's: routed experts, and in Qwen3.5 a shared one behind a sigmoid gate.
class Mixture : public Part {
 public:
  Mixture(const Source& source, RoutedExperts experts, std::unique_ptr<const Part> shared,
          at::Tensor gate)
      : Part(source),
        experts_(std::move(experts)),
        shared_(std::move(shared)),
        gate_(std::move(gate)) {}

  at::Tensor Forward(const at::Tensor& x, const PartPass& pass, std::any& kept) const override {
    Saved& saved = kept.emplace<Saved>();
    at::Tensor out = experts_.Forward(x, x, pass, saved.experts);
    if (shared_ == nullptr) return out;
    PartPass whole = pass;
    whole.until = PartPass::Until::kOutput;  // The gate's gradient needs it.
    saved.output = shared_->Forward(x, whole, saved.shared);
    saved.gate = kernels::Project(x, gate_).sigmoid_();
    return out.defined() ? out.addcmul_(saved.output, saved.gate) : out;
  }

  at::Tensor Backward(const at::Tensor& grad, const PartPass& pass, const std::any& kept,
                      const at::Tensor& gradient, bool /*result*/) const override {
    const auto& saved = std::any_cast<const Saved&>(kept);
    const auto [by_router, by_experts] = experts_.Backward(grad, saved.experts);
    by_experts.add_(by_router);
    if (shared_ == nullptr) return by_experts;
    const at::Tensor along = grad.mul(saved.output).sum(1, /*keepdim=*/true);
    return by_experts.addcmul_(at::sigmoid_backward(along, saved.gate), gate_)
        .add_(shared_->Backward(grad.mul(saved.gate), pass, saved.shared, gradient, true));
  }

 private:
  struct Saved {
    RoutedExperts::Saved experts;
    std::any shared;
    at::Tensor output, gate;  // The shared expert's.
  };

  const RoutedExperts experts_;
  const std::unique_ptr<const Part> shared_;
  const at::Tensor gate_;  // [1, hidden]
};

// Gemma 4's: an MLP beside routed experts, each between norms of its own.
class MlpAndMixture : public Part {
 public:
  struct Branch {
    kernels::Norm before, after;  // The input is normalised already, and needs only the weight.
  };

  MlpAndMixture(const Source& source, std::unique_ptr<const Part> mlp, RoutedExperts experts,
                Branch dense, Branch routed)
      : Part(source),
        mlp_(std::move(mlp)),
        experts_(std::move(experts)),
        dense_(std::move(dense)),
        routed_(std::move(routed)),
        shards_(source.shards) {}

  bool gives_whole() const override { return true; }

  at::Tensor Forward(const at::Tensor& x, const PartPass& pass, std::any& kept) const override {
    Saved& saved = kept.emplace<Saved>();
    saved.dense = shards_.Sum(mlp_->Forward(x.mul(dense_.before.weight), pass, saved.mlp));
    saved.routed =
        shards_.Sum(experts_.Forward(x, x.mul(routed_.before.weight), pass, saved.experts));
    return kernels::AddRmsNorm(saved.dense, {}, dense_.after)
        .normed.add_(kernels::AddRmsNorm(saved.routed, {}, routed_.after).normed);
  }

  at::Tensor Backward(const at::Tensor& grad, const PartPass& pass, const std::any& kept,
                      const at::Tensor& gradient, bool /*result*/) const override {
    const auto& saved = std::any_cast<const Saved&>(kept);
    const auto [by_router, by_experts] = experts_.Backward(
        kernels::AddRmsNormBackward(grad, {}, saved.routed, routed_.after), saved.experts);
    const at::Tensor grad_dense = kernels::AddRmsNormBackward(grad, {}, saved.dense, dense_.after,
                                                              GradientMargins(pass.lora));
    return by_router.addcmul_(by_experts, routed_.before.weight)
        .addcmul_(mlp_->Backward(grad_dense, pass, saved.mlp, gradient, true),
                  dense_.before.weight);
  }

 private:
  struct Saved {
    std::any mlp;
    RoutedExperts::Saved experts;
    at::Tensor dense, routed;
  };

  const std::unique_ptr<const Part> mlp_;
  const RoutedExperts experts_;
  const Branch dense_, routed_;
  const ShardGroup& shards_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<const Part>> LoadMixture(const Part::Source& source) {
  const int experts = source.config.mixture.experts, hidden = source.config.hidden_size;
  ASSIGN_OR_RETURN(const at::Tensor router,
                   source.weights.Get(source.Name("mlp.gate.weight"), {experts, hidden}));
  ASSIGN_OR_RETURN(RoutedExperts routed, RoutedExperts::Load(source, router));
  if (source.linears.empty())
    return std::make_unique<Mixture>(source, std::move(routed), nullptr, at::Tensor());
  ASSIGN_OR_RETURN(auto shared, LoadMlp(source));
  ASSIGN_OR_RETURN(const at::Tensor gate,
                   source.weights.Get(source.Name("mlp.shared_expert_gate.weight"), {1, hidden}));
  return std::make_unique<Mixture>(source, std::move(routed), std::move(shared), gate);
}

absl::StatusOr<std::unique_ptr<const Part>> LoadMlpAndMixture(const Part::Source& source) {
  const int experts = source.config.mixture.experts, hidden = source.config.hidden_size;
  const auto get = [&](const std::string& name, at::IntArrayRef sizes) {
    return source.weights.Get(source.Name("router." + name), sizes);
  };
  ASSIGN_OR_RETURN(const at::Tensor router, get("proj.weight", {experts, hidden}));
  ASSIGN_OR_RETURN(const at::Tensor scale, get("scale", {hidden}));
  ASSIGN_OR_RETURN(const at::Tensor scales, get("per_expert_scale", {experts}));
  router.mul_(scale.to(at::kFloat).div(std::sqrt(hidden)));
  ASSIGN_OR_RETURN(RoutedExperts mixture,
                   RoutedExperts::Load(source, router, scales.to(at::kFloat)));
  ASSIGN_OR_RETURN(auto mlp, LoadMlp(source));
  MlpAndMixture::Branch dense, routed;
  ASSIGN_OR_RETURN(dense.before, source.LoadNorm("pre_feedforward_layernorm", hidden));
  ASSIGN_OR_RETURN(dense.after, source.LoadNorm("post_feedforward_layernorm_1", hidden));
  ASSIGN_OR_RETURN(routed.before, source.LoadNorm("pre_feedforward_layernorm_2", hidden));
  ASSIGN_OR_RETURN(routed.after, source.LoadNorm("post_feedforward_layernorm_2", hidden));
  return std::make_unique<MlpAndMixture>(source, std::move(mlp), std::move(mixture), dense, routed);
}

}  // namespace cohort
