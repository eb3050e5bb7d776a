// Qwen3-VL's image encoder.

#include <ATen/ops/_addmm_activation.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/upsample_bilinear2d.h>

#include <algorithm>
#include <cmath>

#include "kernels/layer_ops.h"
#include "model/config/fields.h"
#include "model/config/image_processor.h"
#include "model/config/qwen3_vl.h"
#include "model/vision/vision_tower.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr const char* kPrefix = "model.visual.";
constexpr double kNormEpsilon = 1e-6;
constexpr double kRopeBase = 10000;

// The parameters of a linear layer or of a LayerNorm.
struct Affine {
  absl::Status Load(WeightSource& weights, const std::string& name, at::IntArrayRef shape) {
    ASSIGN_OR_RETURN(weight, weights.Get(kPrefix + name + ".weight", shape));
    ASSIGN_OR_RETURN(bias, weights.Get(kPrefix + name + ".bias", shape[0]));
    return absl::OkStatus();
  }

  at::Tensor Project(const at::Tensor& x) const { return at::linear(x, weight, bias); }

  // On a GPU the product's epilogue applies the activation. Only there is it the tanh form.
  at::Tensor ProjectWithTanhGelu(const at::Tensor& x) const {
    return x.is_cuda() ? at::_addmm_activation(bias, x, weight.t(), 1, 1, /*use_gelu=*/true)
                       : at::gelu(Project(x), "tanh");
  }

  // Each run of weight.size(0) values is normalised.
  at::Tensor Normalize(const at::Tensor& x) const {
    return at::layer_norm(x.view({-1, weight.size(0)}), weight.sizes(), weight, bias, kNormEpsilon);
  }

  at::Tensor weight, bias;
};

// Every patch sees every other. Returns [patches, heads * head_dim].
at::Tensor Attend(const kernels::Qkv& qkv) {
  const auto by_head = [](const at::Tensor& x) { return x.transpose(0, 1).unsqueeze(0); };
  const at::Tensor q = by_head(qkv.q), k = by_head(qkv.k), v = by_head(qkv.v);
  // Left to choose, ATen may take cuDNN, which builds a new plan for every new image size.
  const bool flash = q.is_cuda() && q.scalar_type() == at::kBFloat16 && q.size(3) % 8 == 0;
  const at::Tensor out = flash ? std::get<0>(at::_scaled_dot_product_flash_attention(q, k, v))
                               : at::scaled_dot_product_attention(q, k, v);
  return out.squeeze(0).transpose(0, 1).flatten(1);
}

struct Block {
  absl::Status Load(WeightSource& weights, const std::string& name, const Qwen3Vl::Tower& config) {
    const int64_t width = config.hidden_size, inner = config.intermediate_size;
    heads = {config.num_heads, config.num_heads, config.hidden_size / config.num_heads};
    RETURN_IF_ERROR(norm1.Load(weights, name + ".norm1", width));
    RETURN_IF_ERROR(qkv.Load(weights, name + ".attn.qkv", {3 * width, width}));
    RETURN_IF_ERROR(output.Load(weights, name + ".attn.proj", {width, width}));
    RETURN_IF_ERROR(norm2.Load(weights, name + ".norm2", width));
    RETURN_IF_ERROR(up.Load(weights, name + ".mlp.linear_fc1", {inner, width}));
    return down.Load(weights, name + ".mlp.linear_fc2", {width, inner});
  }

  // Updates x: [patches, width] in place.
  void Apply(const at::Tensor& x, const kernels::Rotary& rotary) const {
    const at::Tensor joined = qkv.Project(norm1.Normalize(x));
    x.add_(output.Project(Attend(kernels::SplitAndRotate(joined, heads, rotary))));
    x.add_(down.Project(up.ProjectWithTanhGelu(norm2.Normalize(x))));
  }

  kernels::HeadLayout heads;
  Affine norm1, qkv, output, norm2, up, down;
};

// Joins each square of patches into one token of the decoder.
struct Merger {
  absl::Status Load(WeightSource& weights, const std::string& name, const Qwen3Vl::Tower& config,
                    bool joins_before_norm) {
    const int64_t width = config.hidden_size;
    const int64_t joined = width * config.merge_size * config.merge_size;
    RETURN_IF_ERROR(norm.Load(weights, name + ".norm", joins_before_norm ? joined : width));
    RETURN_IF_ERROR(up.Load(weights, name + ".linear_fc1", {joined, joined}));
    return down.Load(weights, name + ".linear_fc2", {config.output_size, joined});
  }

  at::Tensor Apply(const at::Tensor& x) const {
    return down.Project(at::gelu(up.Project(norm.Normalize(x).view({-1, up.weight.size(1)}))));
  }

  Affine norm, up, down;
};

// One of the processor's values for each channel, on the scale of bytes. Returns [3, 1, 1].
absl::StatusOr<at::Tensor> ChannelValues(const Json& processor, const char* name) {
  try {
    const auto values = Fields(processor).Get(name, std::vector<float>(3, 0.5));
    if (values.size() != 3) throw ConfigError("the field '", name, "' needs three numbers");
    return at::tensor(values).view({3, 1, 1}).mul(255);
  } catch (const ConfigError& error) {
    return InputError("the image processor's config: ", error.what());
  }
}

struct Qwen3VlTower : VisionTower {
  absl::Status LoadInput(const fs::path& folder, WeightSource& weights);
  // From [rows, columns, ...] to [patches, ...], with the patches of each token side by side.
  at::Tensor InTokenOrder(const at::Tensor& grid) const;
  at::Tensor Patches(const ImageView& image) const;
  at::Tensor Positions(int64_t rows, int64_t columns) const;
  kernels::Rotary Rotation(int64_t rows, int64_t columns) const;
  // The embeddings, and then the DeepStack features.
  std::vector<at::Tensor> Encode(const ImageView& image) const override;

  Qwen3Vl::Tower config;
  at::Tensor mean, deviation;  // [3, 1, 1] float32
  Affine patch_embedding;
  at::Tensor position_table;  // [1, width, side, side] float32
  at::Tensor frequencies;     // [head_dim / 4] float32
  std::vector<Block> blocks;
  std::vector<Merger> deepstack;
  Merger merger;
};

absl::Status Qwen3VlTower::LoadInput(const fs::path& folder, WeightSource& weights) {
  const at::Device device = weights.options().device();
  ASSIGN_OR_RETURN(const Json processor, ReadImageProcessor(folder));
  ASSIGN_OR_RETURN(mean, ChannelValues(processor, "image_mean"));
  ASSIGN_OR_RETURN(deviation, ChannelValues(processor, "image_std"));
  mean = mean.to(device);
  deviation = deviation.to(device);

  const int64_t width = config.hidden_size, patch = config.patch_size;
  RETURN_IF_ERROR(patch_embedding.Load(weights, "patch_embed.proj",
                                       {width, 3, config.temporal_patch_size, patch, patch}));
  patch_embedding.weight = patch_embedding.weight.flatten(1);

  const int64_t side = std::lround(std::sqrt(config.num_position_embeddings));
  ASSIGN_OR_RETURN(const at::Tensor table,
                   weights.Get(absl::StrCat(kPrefix, "pos_embed.weight"), {side * side, width}));
  position_table = table.to(at::kFloat).view({1, side, side, width}).permute({0, 3, 1, 2});

  const int64_t count = width / config.num_heads / 4;
  frequencies =
      at::pow(kRopeBase, at::arange(count, at::kFloat).div(count)).reciprocal().to(device);
  return absl::OkStatus();
}

at::Tensor Qwen3VlTower::InTokenOrder(const at::Tensor& grid) const {
  const int64_t merge = config.merge_size;
  return grid.unflatten(1, {-1, merge}).unflatten(0, {-1, merge}).transpose(1, 2).flatten(0, 3);
}

at::Tensor Qwen3VlTower::Patches(const ImageView& image) const {
  const at::TensorOptions options = patch_embedding.weight.options();
  const int64_t patch = config.patch_size;
  const at::Tensor host = at::empty({image.height / patch, patch, image.width / patch, patch, 3},
                                    at::dtype(at::kByte).pinned_memory(options.device().is_cuda()));
  std::copy_n(image.rgb, host.numel(), host.data_ptr<uint8_t>());
  const at::Tensor bytes = host.to(options.device(), at::kByte, /*non_blocking=*/true);
  // [patches, channel, y, x]. A still image fills every time slot.
  const at::Tensor pixels = InTokenOrder(bytes.permute({0, 2, 4, 1, 3})).sub(mean).div(deviation);
  return pixels.to(options)
      .unsqueeze(2)
      .repeat({1, 1, config.temporal_patch_size, 1, 1})
      .flatten(1);
}

at::Tensor Qwen3VlTower::Positions(int64_t rows, int64_t columns) const {
  const at::Tensor grid =
      at::upsample_bilinear2d(position_table, {rows, columns}, /*align_corners=*/true);
  return InTokenOrder(grid.squeeze(0).permute({1, 2, 0}));
}

kernels::Rotary Qwen3VlTower::Rotation(int64_t rows, int64_t columns) const {
  const at::Tensor steps =
      at::arange(std::max(rows, columns), frequencies.options()).outer(frequencies);
  const at::Tensor angles =
      InTokenOrder(at::cat({steps.narrow(0, 0, rows).unsqueeze(1).expand({rows, columns, -1}),
                            steps.narrow(0, 0, columns).expand({rows, columns, -1})},
                           2));
  return {angles.cos(), angles.sin()};
}

std::vector<at::Tensor> Qwen3VlTower::Encode(const ImageView& image) const {
  const int cell = config.patch_size * config.merge_size;
  TORCH_CHECK(std::min(image.width, image.height) > 0 && image.width % cell == 0 &&
                  image.height % cell == 0,
              "the sides of an image must be multiples of ", cell, ", not ", image.width, "x",
              image.height);
  const int64_t rows = image.height / config.patch_size, columns = image.width / config.patch_size;
  const at::Tensor x = patch_embedding.Project(Patches(image)).add_(Positions(rows, columns));
  const kernels::Rotary rotary = Rotation(rows, columns);
  std::vector<at::Tensor> features;
  for (int index = 0; index < config.depth; ++index) {
    blocks[index].Apply(x, rotary);
    if (std::ranges::binary_search(config.deepstack_blocks, index)) {
      features.push_back(deepstack[features.size()].Apply(x));
    }
  }
  features.insert(features.begin(), merger.Apply(x));
  return features;
}

}  // namespace

// Qwen3-VL's is the only tower.
absl::StatusOr<std::unique_ptr<VisionTower>> VisionTower::Load(const ModelConfig& config,
                                                               const fs::path& folder,
                                                               WeightSource& weights) {
  auto tower = std::make_unique<Qwen3VlTower>();
  const Qwen3Vl::Tower& sizes = tower->config =
      dynamic_cast<const Qwen3Vl&>(*config.vision).tower();
  RETURN_IF_ERROR(tower->LoadInput(folder, weights));
  for (int i = 0; i < sizes.depth; ++i) {
    RETURN_IF_ERROR(tower->blocks.emplace_back().Load(weights, absl::StrCat("blocks.", i), sizes));
  }
  for (size_t i = 0; i < sizes.deepstack_blocks.size(); ++i) {
    RETURN_IF_ERROR(tower->deepstack.emplace_back().Load(
        weights, absl::StrCat("deepstack_merger_list.", i), sizes,
        /*joins_before_norm=*/true));
  }
  RETURN_IF_ERROR(tower->merger.Load(weights, "merger", sizes, /*joins_before_norm=*/false));
  return tower;
}

}  // namespace cohort
