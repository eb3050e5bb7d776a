#pragma once

#include <string>
#include <vector>

#include "kernels/layer_ops.h"
#include "model/decoder/linear.h"

// The layers that the vision towers are made of. Autograd can go through each.
namespace cohort {

// One image's way through a tower.
struct TowerPass {
  // Equal windows, whose patches are adjacent.
  struct Windows {
    int64_t count = 0;
    int64_t patches = 0;
  };

  LoraPass lora;
  at::Tensor gradient;     // If defined, autograd's backward pass adds the adapter's to it.
  kernels::Rotary rotary;  // Undefined for none.
  std::vector<Windows> windows;
  at::Tensor places;  // Of each token among the patches, if they are not in its order.
};

// What a tower is loaded from. Names are PEFT's.
class TowerSource {
 public:
  TowerSource(const ModelConfig& config, WeightSource& weights)
      : config(config),
        shape(config.vision->tower()),
        sites(config.vision->Sites()),
        first_site(static_cast<int>(LinearSites(config).size())),
        weights(weights) {}

  absl::StatusOr<at::Tensor> Get(const std::string& name, at::IntArrayRef sizes) const;

  const ModelConfig& config;
  const TowerShape& shape;
  const std::vector<LinearSite> sites;
  const int first_site;  // The index of sites[0] in an adapter.
  WeightSource& weights;
};

class TowerLinear {
 public:
  absl::Status Load(const TowerSource& source, int site);

  int64_t inputs() const { return weight_.size(1); }
  at::Tensor operator()(const at::Tensor& x, const TowerPass& pass) const;
  at::Tensor WithTanhGelu(const at::Tensor& x, const TowerPass& pass) const;

 private:
  int site_ = 0;
  at::Tensor weight_, bias_;
};

class TowerNorm {
 public:
  enum Kind { kLayerNorm, kRmsNorm };
  absl::Status Load(const TowerSource& source, const std::string& name, int width, Kind kind,
                    float offset = 0);

  // Each run of `width` values is normalised.
  at::Tensor operator()(const at::Tensor& x) const;

 private:
  at::Tensor weight_, bias_;
  double epsilon_ = 0;
};

class TowerBlock {
 public:
  absl::Status Load(const TowerSource& source, int index);
  // x: [patches, width]
  at::Tensor operator()(const at::Tensor& x, const TowerPass& pass) const;

 private:
  at::Tensor Attend(const at::Tensor& joined, const TowerPass& pass) const;

  kernels::HeadLayout heads_;
  bool windowed_ = false;
  bool gated_ = false;
  TowerNorm first_norm_, second_norm_;
  TowerLinear qkv_, output_, up_, down_;
};

}  // namespace cohort
