#include "model/vision/tower_layers.h"

#include <ATen/ops/_addmm_activation.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/rms_norm.h>

#include <algorithm>

#include "kernels/full_attention.h"
#include "kernels/ops.h"
#include "model/lora/base_weights.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// Every patch of a window sees every other. Takes and returns the rows from `first` on.
at::Tensor AttendInWindows(const kernels::Qkv& qkv, int64_t first, TowerPass::Windows windows) {
  const auto by_head = [&](const at::Tensor& x) {
    return x.narrow(0, first, windows.count * windows.patches)
        .unflatten(0, {windows.count, -1})
        .transpose(1, 2);
  };
  const at::Tensor out = kernels::FullAttention(by_head(qkv.q), by_head(qkv.k), by_head(qkv.v));
  return out.transpose(1, 2).flatten(2).flatten(0, 1);
}

}  // namespace

absl::StatusOr<at::Tensor> TowerSource::Get(const std::string& name, at::IntArrayRef sizes) const {
  return weights.Get(StoredName(config, weights, name), sizes);
}

absl::Status TowerLinear::Load(const TowerSource& source, int index) {
  const LinearSite& site = source.sites[index];
  std::vector<at::Tensor> weights, biases;
  for (const LinearSite::Module& module : site.modules) {
    const std::string name = site.parent + module.name;
    const int outputs = module.outputs;
    ASSIGN_OR_RETURN(weights.emplace_back(), source.Get(name + ".weight", {outputs, site.inputs}));
    ASSIGN_OR_RETURN(biases.emplace_back(), source.Get(name + ".bias", {outputs}));
  }
  site_ = source.first_site + index;
  weight_ = at::cat(weights);
  bias_ = at::cat(biases);
  return absl::OkStatus();
}

at::Tensor TowerLinear::operator()(const at::Tensor& x, const TowerPass& pass) const {
  const Linear linear(site_, BaseMatrix(weight_), bias_);
  Linear::Saved saved;
  at::Tensor out = linear.Forward(x, pass.lora, saved);
  if (!pass.gradient.defined()) return out;
  out.register_hook([=, lora = pass.lora, gradient = pass.gradient](const at::Tensor& grad) {
    linear.Backward(grad, lora, saved, gradient, /*result=*/false);
  });
  return out;
}

at::Tensor TowerLinear::WithTanhGelu(const at::Tensor& x, const TowerPass& pass) const {
  // On a GPU the product's epilogue can apply the activation. Only there is it the tanh form.
  return x.is_cuda() && pass.lora.weights == nullptr
             ? at::_addmm_activation(bias_, x, weight_.t(), 1, 1, /*use_gelu=*/true)
             : at::gelu((*this)(x, pass), "tanh");
}

absl::Status TowerNorm::Load(const TowerSource& source, const std::string& name, int width,
                             Kind kind, float offset) {
  epsilon_ = source.shape.norm_epsilon;
  ASSIGN_OR_RETURN(weight_, source.Get(name + ".weight", {width}));
  weight_.add_(offset);
  if (kind == kRmsNorm) return absl::OkStatus();
  ASSIGN_OR_RETURN(bias_, source.Get(name + ".bias", {width}));
  return absl::OkStatus();
}

at::Tensor TowerNorm::operator()(const at::Tensor& x) const {
  const at::Tensor rows = x.view({-1, weight_.size(0)});
  return bias_.defined() ? at::layer_norm(rows, weight_.sizes(), weight_, bias_, epsilon_)
                         : at::rms_norm(rows, weight_.sizes(), weight_, epsilon_);
}

absl::Status TowerBlock::Load(const TowerSource& source, int index) {
  const TowerShape& shape = source.shape;
  heads_ = {shape.num_heads, shape.num_heads, shape.head_dim()};
  windowed_ = shape.window > 0 && std::ranges::count(shape.full_blocks, index) == 0;
  gated_ = shape.kind == TowerShape::Kind::kQwen25;
  int site = index * VisionFamily::kBlockSites;
  for (TowerLinear* linear : {&qkv_, &output_, &up_, &down_})
    RETURN_IF_ERROR(linear->Load(source, site++));
  const std::string& mlp = source.sites[site - 1].parent;
  const std::string norm = mlp.substr(0, mlp.rfind("mlp.")) +
                           (shape.kind == TowerShape::Kind::kSiglip ? "layer_norm" : "norm");
  const auto kind = gated_ ? TowerNorm::kRmsNorm : TowerNorm::kLayerNorm;
  RETURN_IF_ERROR(first_norm_.Load(source, norm + "1", shape.hidden_size, kind));
  return second_norm_.Load(source, norm + "2", shape.hidden_size, kind);
}

at::Tensor TowerBlock::Attend(const at::Tensor& joined, const TowerPass& pass) const {
  kernels::Qkv qkv;
  if (!pass.rotary.cos.defined()) {
    const auto parts = joined.unflatten(1, {3, heads_.heads, -1}).unbind(1);
    qkv = {parts[0], parts[1], parts[2]};
  } else if (joined.requires_grad()) {
    qkv = kernels::ReferenceOps().SplitAndRotate(joined, heads_, pass.rotary, nullptr, {});
  } else {
    qkv = kernels::SplitAndRotate(joined, heads_, pass.rotary);
  }
  if (!windowed_) return AttendInWindows(qkv, 0, {1, joined.size(0)});
  std::vector<at::Tensor> parts;
  int64_t first = 0;
  for (const TowerPass::Windows& windows : pass.windows)
    first += parts.emplace_back(AttendInWindows(qkv, first, windows)).size(0);
  return at::cat(parts);
}

at::Tensor TowerBlock::operator()(const at::Tensor& x, const TowerPass& pass) const {
  const at::Tensor sum = x.add(output_(Attend(qkv_(first_norm_(x), pass), pass), pass));
  if (!gated_) return sum.add(down_(up_.WithTanhGelu(second_norm_(sum), pass), pass));
  constexpr auto kSilu = kernels::Activation::kSilu;
  const at::Tensor gate_up = up_(second_norm_(sum), pass);
  return sum.add(down_(x.requires_grad() ? kernels::ReferenceOps().GatedActivation(gate_up, kSilu)
                                         : kernels::GatedActivation(gate_up, kSilu),
                       pass));
}

}  // namespace cohort
