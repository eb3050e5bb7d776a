#include "model/vision/vision_tower.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/core/AutogradState.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "model/config/fields.h"
#include "model/config/image_processor.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// By TowerShape::Kind.
constexpr std::array kTowers = {NewQwen3Tower, NewQwen25Tower, NewSiglipTower};

// One of the processor's values for each channel, on the scale of bytes. Returns [3, 1, 1].
absl::StatusOr<at::Tensor> ChannelValues(const Json& processor, const char* name,
                                         std::vector<float> published) {
  try {
    const auto values = Fields(processor).Get(name, std::move(published));
    if (values.size() != 3) throw ConfigError("the field '", name, "' needs three numbers");
    return at::tensor(values).view({3, 1, 1}).mul(255);
  } catch (const ConfigError& error) {
    return InputError("the image processor's config: ", error.what());
  }
}

// The gradient of x, from that of layer(x).
template <typename Layer>
at::Tensor Through(const Layer& layer, const at::Tensor& x, const at::Tensor& grad) {
  // Autograd's own threads would each take a workspace of cuBLAS.
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const absl::Cleanup restore = [&, before = state.get_multithreading_enabled()] {
    state.set_multithreading_enabled(before);
  };
  state.set_multithreading_enabled(false);
  const at::Tensor leaf = x.detach().requires_grad_();
  layer(leaf).backward(grad);
  return leaf.grad();
}

}  // namespace

absl::StatusOr<std::unique_ptr<VisionTower>> VisionTower::Load(const ModelConfig& config,
                                                               const fs::path& folder,
                                                               WeightSource& weights) {
  const TowerSource source(config, weights);
  std::unique_ptr<VisionTower> tower = kTowers[static_cast<int>(source.shape.kind)]();
  tower->shape_ = source.shape;
  tower->type_ = weights.options().dtype().toScalarType();
  std::vector<float> mean(3, 0.5), deviation(3, 0.5);
  if (source.shape.kind == TowerShape::Kind::kQwen25) {
    mean = {0.48145466, 0.4578275, 0.40821073};
    deviation = {0.26862954, 0.26130258, 0.27577711};
  }
  ASSIGN_OR_RETURN(const Json processor, ReadImageProcessor(folder));
  ASSIGN_OR_RETURN(tower->mean_, ChannelValues(processor, "image_mean", mean));
  ASSIGN_OR_RETURN(tower->deviation_, ChannelValues(processor, "image_std", deviation));
  tower->mean_ = tower->mean_.to(weights.options().device());
  tower->deviation_ = tower->deviation_.to(weights.options().device());
  for (int i = 0; i < source.shape.depth; ++i)
    RETURN_IF_ERROR(tower->blocks_.emplace_back().Load(source, i));
  RETURN_IF_ERROR(tower->LoadEnds(source));
  return tower;
}

at::Tensor VisionTower::InTokenOrder(const at::Tensor& grid) const {
  const int64_t merge = shape_.merge_size;
  return grid.unflatten(1, {-1, merge}).unflatten(0, {-1, merge}).transpose(1, 2).flatten(0, 3);
}

at::Tensor VisionTower::EmbedImage(const ImageView& image, TowerPass& pass) const {
  const int cell = shape_.cell(), patch = shape_.patch_size;
  TORCH_CHECK(std::min(image.width, image.height) > 0 && image.width % cell == 0 &&
                  image.height % cell == 0,
              "the sides of an image must be multiples of ", cell, ", not ", image.width, "x",
              image.height);
  const int64_t rows = image.height / patch, columns = image.width / patch;
  const at::Tensor host = at::empty({rows, patch, columns, patch, 3},
                                    at::dtype(at::kByte).pinned_memory(mean_.is_cuda()));
  std::copy_n(image.rgb, host.numel(), host.data_ptr<uint8_t>());
  const at::Tensor bytes = host.to(mean_.device(), at::kByte, /*non_blocking=*/true);
  const at::Tensor patches =
      InTokenOrder(bytes.permute({0, 2, 4, 1, 3})).sub(mean_).div_(deviation_).to(type_);
  return Embed(patches, rows, columns, pass);
}

int VisionTower::BlockOf(int feature) const {
  return feature == 0 ? shape_.depth - 1 : shape_.deepstack_blocks[feature - 1];
}

std::vector<at::Tensor> VisionTower::Encode(const ImageView& image,
                                            const AdapterWeights* adapter) const {
  TowerPass pass = {{adapter}};
  at::Tensor x = EmbedImage(image, pass);
  std::vector<at::Tensor> features(1 + shape_.deepstack_blocks.size());
  for (int block = 0; block < shape_.depth; ++block) {
    x = blocks_[block](x, pass);
    for (int i = 0; i < std::ssize(features); ++i) {
      if (BlockOf(i) == block) features[i] = Merge(i, x, pass);
    }
  }
  return features;
}

void VisionTower::Backward(const ImageView& image, const AdapterWeights& adapter,
                           std::span<const at::Tensor> grad_features,
                           const at::Tensor& gradient) const {
  TowerPass pass = {{&adapter}};
  std::vector<at::Tensor> stream = {EmbedImage(image, pass)};
  for (const TowerBlock& block : blocks_) stream.push_back(block(stream.back(), pass));
  pass.gradient = gradient;
  const bool has_blocks =
      std::ranges::any_of(adapter.layout().config().targets,
                          [](const auto& name) { return name.starts_with("vision."); });
  at::Tensor grad = stream.back().new_zeros(stream.back().sizes());
  for (int block = shape_.depth - 1; block >= 0; --block) {
    for (int i = 0; i < std::ssize(grad_features); ++i) {
      if (BlockOf(i) != block || !grad_features[i].defined()) continue;
      const auto merge = [&](const at::Tensor& x) { return Merge(i, x, pass); };
      grad.add_(Through(merge, stream.back(), grad_features[i]));
    }
    stream.pop_back();
    const auto layer = [&](const at::Tensor& x) { return blocks_[block](x, pass); };
    if (has_blocks) grad = Through(layer, stream.back(), grad);
  }
}

}  // namespace cohort
