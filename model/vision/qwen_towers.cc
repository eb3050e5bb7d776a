// The image encoders of Qwen3-VL, which is also Qwen3.5's, and of Qwen2.5-VL.

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/upsample_bilinear2d.h>

#include <algorithm>
#include <cmath>

#include "model/vision/vision_tower.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr double kRopeBase = 10000;

// Joins each square of patches into one token of the decoder.
struct Merger {
  absl::Status Load(const TowerSource& source, int feature) {
    const TowerShape& shape = source.shape;
    const int site = shape.depth * VisionFamily::kBlockSites + 2 * feature;
    const bool is_qwen3 = shape.kind == TowerShape::Kind::kQwen3;
    // DeepStack's mergers join before their norm.
    RETURN_IF_ERROR(norm.Load(source, source.sites[site].parent + (is_qwen3 ? "norm" : "ln_q"),
                              feature > 0 ? source.sites[site].inputs : shape.hidden_size,
                              is_qwen3 ? TowerNorm::kLayerNorm : TowerNorm::kRmsNorm));
    RETURN_IF_ERROR(up.Load(source, site));
    return down.Load(source, site + 1);
  }

  TowerNorm norm;
  TowerLinear up, down;
};

class QwenTower : public VisionTower {
 protected:
  absl::Status LoadEnds(const TowerSource& source) override {
    const int64_t patch = shape().patch_size;
    ASSIGN_OR_RETURN(patch_weight_, source.Get("model.visual.patch_embed.proj.weight",
                                               {shape().hidden_size, 3, shape().temporal_patch_size,
                                                patch, patch}));
    const int64_t count = shape().head_dim() / 4;
    frequencies_ = at::pow(kRopeBase, at::arange(count, at::kFloat).div(count))
                       .reciprocal()
                       .to(patch_weight_.device());
    for (int i = 0; i < source.config.vision->features(); ++i)
      RETURN_IF_ERROR(mergers_.emplace_back().Load(source, i));
    return absl::OkStatus();
  }

  at::Tensor Merge(int feature, const at::Tensor& x, const TowerPass& pass) const override {
    const auto& [norm, up, down] = mergers_[feature];
    const at::Tensor tokens = down(at::gelu(up(norm(x).view({-1, up.inputs()}), pass)), pass);
    return pass.places.defined() ? tokens.index_select(0, pass.places) : tokens;
  }

  // A still image fills every time slot.
  at::Tensor Project(const at::Tensor& patches, const at::Tensor& bias = {}) const {
    const at::Tensor frames =
        patches.unsqueeze(2).repeat({1, 1, shape().temporal_patch_size, 1, 1});
    return at::linear(frames.flatten(1), patch_weight_.flatten(1), bias);
  }

  at::Tensor Angles(int64_t rows, int64_t columns) const {
    const at::Tensor steps =
        at::arange(std::max(rows, columns), frequencies_.options()).outer(frequencies_);
    return InTokenOrder(at::cat({steps.narrow(0, 0, rows).unsqueeze(1).expand({rows, columns, -1}),
                                 steps.narrow(0, 0, columns).expand({rows, columns, -1})},
                                2));
  }

 private:
  at::Tensor patch_weight_;
  at::Tensor frequencies_;  // [head_dim / 4] float32
  std::vector<Merger> mergers_;
};

class Qwen3Tower final : public QwenTower {
  absl::Status LoadEnds(const TowerSource& source) override {
    const int64_t width = shape().hidden_size;
    const int64_t side = std::lround(std::sqrt(shape().num_position_embeddings));
    ASSIGN_OR_RETURN(patch_bias_, source.Get("model.visual.patch_embed.proj.bias", {width}));
    ASSIGN_OR_RETURN(const at::Tensor table,
                     source.Get("model.visual.pos_embed.weight", {side * side, width}));
    positions_ = table.to(at::kFloat).view({1, side, side, width}).permute({0, 3, 1, 2});
    return QwenTower::LoadEnds(source);
  }

  at::Tensor Embed(const at::Tensor& patches, int64_t rows, int64_t columns,
                   TowerPass& pass) const override {
    const at::Tensor angles = Angles(rows, columns);
    pass.rotary = {angles.cos(), angles.sin()};
    const at::Tensor x = Project(patches, patch_bias_);
    const at::Tensor grid =
        at::upsample_bilinear2d(positions_, {rows, columns}, /*align_corners=*/true);
    return x.add_(InTokenOrder(grid.squeeze(0).permute({1, 2, 0})));
  }

  at::Tensor patch_bias_;
  at::Tensor positions_;  // [1, width, side, side] float32
};

class Qwen25Tower final : public QwenTower {
  // Puts the patches window by window. Those at the right and the lower edge are smaller, so
  // windows come in up to four sizes.
  at::Tensor Embed(const at::Tensor& patches, int64_t rows, int64_t columns,
                   TowerPass& pass) const override {
    const int64_t merge = shape().merge_size, side = shape().window;
    const at::Tensor tokens =
        at::arange(rows * columns / (merge * merge), patches.options().dtype(at::kLong));
    const auto whole_and_rest = [&](const at::Tensor& x, int dim) {
      return x.tensor_split(std::vector{x.size(dim) / side * side}, dim);
    };
    std::vector<at::Tensor> order;
    for (const at::Tensor& band : whole_and_rest(tokens.view({rows / merge, -1}), 0)) {
      for (const at::Tensor& area : whole_and_rest(band, 1)) {
        if (area.numel() == 0) continue;
        const int64_t high = std::min(side, area.size(0)), wide = std::min(side, area.size(1));
        order.push_back(
            area.unflatten(1, {-1, wide}).unflatten(0, {-1, high}).transpose(1, 2).flatten());
        pass.windows.push_back({area.numel() / (high * wide), high * wide * merge * merge});
      }
    }
    const at::Tensor all = at::cat(order);
    pass.places = all.scatter(0, all, tokens);
    const auto by_window = [&](const at::Tensor& x) {
      return x.unflatten(0, {tokens.size(0), -1}).index_select(0, all).flatten(0, 1);
    };
    const at::Tensor angles = by_window(Angles(rows, columns));
    pass.rotary = {angles.cos(), angles.sin()};
    return by_window(Project(patches));
  }
};

}  // namespace

std::unique_ptr<VisionTower> NewQwen3Tower() { return std::make_unique<Qwen3Tower>(); }
std::unique_ptr<VisionTower> NewQwen25Tower() { return std::make_unique<Qwen25Tower>(); }

}  // namespace cohort
