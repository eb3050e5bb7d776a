#include "model/policy/row_packer.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "kernels/backend.h"

namespace cohort {
namespace {

// Appends three axes for each of `count` tokens, of which the first is at `position`. Returns the
// position of the next.
int64_t AddPositions(const ModelConfig& config, std::span<const ModelPrompt::Image> images,
                     int count, int64_t position, std::vector<int64_t>& positions) {
  int64_t token = 0;
  const auto add_text_until = [&](int end) {
    for (; token < end; ++token) positions.insert(positions.end(), 3, position++);
  };
  for (const ModelPrompt::Image& image : images) {
    add_text_until(image.first_token);
    position = config.vision->AddPositions({image.width, image.height}, position, positions);
    token += config.vision->Tokens({image.width, image.height});
  }
  add_text_until(count);
  return position;
}

template <typename T>
at::Tensor UploadAs(std::span<const T> values, at::Device device) {
  const at::Tensor host =
      at::empty({std::ssize(values)},
                at::dtype(c10::CppTypeToScalarType<T>()).pinned_memory(device.is_cuda()));
  std::ranges::copy(values, host.data_ptr<T>());
  return host.to(device, host.scalar_type(), /*non_blocking=*/true);
}

}  // namespace

at::Tensor Upload(std::span<const int64_t> values, at::Device device) {
  return UploadAs(values, device);
}

at::Tensor Upload(std::span<const float> values, at::Device device) {
  return UploadAs(values, device);
}

at::Tensor Upload(std::span<const double> values, at::Device device) {
  return UploadAs(values, device);
}

int64_t LastPosition(const ModelConfig& config, const ModelPrompt& prompt) {
  return PositionInCompletion(config, -1, prompt.images, prompt.prefix_length());
}

int64_t PositionInCompletion(const ModelConfig& config, int64_t last_position,
                             std::span<const ModelPrompt::Image> images, int index) {
  std::vector<int64_t> unused;
  return images.empty() ? last_position + 1 + index
                        : AddPositions(config, images, index, last_position + 1, unused);
}

void RowPacker::AddSegment(kernels::Segment segment, int cached) {
  segment.cached = cached;
  if (segment.length > 0) segments_.push_back(segment);
  cached_rows_ += cached;
  packed_size_ += segment.length;
}

void RowPacker::AddImage(const ModelPrompt::Image& image, int first_row) {
  TORCH_CHECK(model_.images != nullptr, model_.folder.string(), " has no vision tower");
  images_.push_back({image.rgb.data(), image.width, image.height});
  const std::vector<at::Tensor> features =
      model_.images->Encode(image.key, images_.back(), adapter_);
  const auto tokens = static_cast<int>(features.front().size(0));
  for (int i = 0; i < tokens; ++i) image_rows_.push_back(first_row + i);
  if (model_.config.vision->is_gemma()) spans_.push_back({cached_rows_ + first_row, tokens});
  features_.resize(features.size());
  for (size_t i = 0; i < features.size(); ++i) features_[i].push_back(features[i]);
}

void RowPacker::BeginPrefix(const ModelPrompt& prompt, int state) {
  prefix_ = {.begin = packed_size_, .length = prompt.prefix_length()};
  prefix_state_ = state;
  last_token_ = prompt.tokens.back();
  last_position_ = LastPosition(model_.config, prompt);
}

void RowPacker::AddCachedPrefix(const ModelPrompt& prompt, int state) {
  BeginPrefix(prompt, state);
  AddSegment(prefix_, /*cached=*/prefix_.length);
}

RowPacker::Prefix RowPacker::AddPrefix(const ModelPrompt& prompt, int state) {
  BeginPrefix(prompt, state);
  AddSegment(prefix_, /*cached=*/0);
  if (prefix_.length > 0) runs_.push_back({rows(), prefix_.length, 0, state});
  const int first_row = rows();
  tokens_.insert(tokens_.end(), prompt.tokens.begin(), prompt.tokens.end() - 1);
  AddPositions(model_.config, prompt.images, prefix_.length, 0, positions_);
  for (const ModelPrompt::Image& image : prompt.images)
    AddImage(image, first_row + image.first_token);
  return {&prompt, first_row};
}

void RowPacker::AddSample(std::span<const int32_t> completion,
                          std::span<const ModelPrompt::Image> images, int cached, int state) {
  const auto length = static_cast<int>(completion.size());
  if (length == 0) return;
  AddSegment({packed_size_, length, prefix_.begin, prefix_.length}, cached);
  if (model_.config.is_recurrent()) {
    if (prefix_state_ == 0 && prefix_.length > 0) runs_.back().target = prefix_state_ = ++states_;
    runs_.push_back({rows(), length - cached, cached > 0 ? state : prefix_state_, state});
  }
  // Row 0 holds the prompt's last token, and row i + 1 the completion's token i.
  const int row_zero = rows() - cached;
  for (int row = cached; row < length; ++row)
    tokens_.push_back(row == 0 ? last_token_ : completion[row - 1]);
  std::vector<int64_t> positions(3, last_position_);
  AddPositions(model_.config, images, length - 1, last_position_ + 1, positions);
  positions_.insert(positions_.end(), positions.begin() + int64_t{3} * cached, positions.end());
  for (const ModelPrompt::Image& image : images) {
    if (image.first_token + 1 >= cached) AddImage(image, row_zero + image.first_token + 1);
  }
}

at::Tensor RowPacker::UploadRouting() const {
  const ModelConfig& config = model_.config;
  TORCH_CHECK(std::ssize(routing_) == int64_t{rows()} * config.RoutingBytes(),
              "the samples' routing does not fit their tokens");
  const std::span bytes(reinterpret_cast<const uint8_t*>(routing_.data()), routing_.size());
  return UploadAs(bytes, model_.device())
      .view(RoutingType(config))
      .view({rows(), -1, config.mixture.chosen})
      .clamp_(0, config.mixture.experts - 1);
}

DecoderInput RowPacker::Finish(bool training) {
  const at::Device device = model_.device();
  DecoderInput input{.tokens = Upload(tokens_, device),
                     .positions = Upload(positions_, device).view({-1, 3}),
                     .packed = kernels::PlanPackedAttention(segments_, device, training, spans_),
                     .lora = {adapter_}};
  if (model_.config.is_recurrent()) {
    const DeltaNetConfig& delta = model_.config.delta_net;
    const bool fused =
        device.is_cuda() && model_.options.dtype() == at::kBFloat16 &&
        kernels::GetBackend() == kernels::Backend::kFused &&
        kernels::FitsDeltaKernels(delta.value_heads, delta.key_dim, delta.value_dim, delta.history);
    input.runs = kernels::PlanDeltaNet(runs_, delta.history, device, fused);
  }
  if (!routing_.empty()) input.given_routing = UploadRouting();
  if (!image_rows_.empty()) input.image_rows = Upload(image_rows_, device);
  for (const std::vector<at::Tensor>& parts : std::exchange(features_, {}))
    input.image_features.push_back(at::cat(parts));
  return input;
}

void RowPacker::TowerBackward(const std::vector<at::Tensor>& grad_features,
                              const at::Tensor& gradient) const {
  if (grad_features.empty()) return;
  const Shard shard = model_.config.shard;
  int64_t first = 0;
  for (int index = 0; index < std::ssize(images_); ++index) {
    const ImageView& image = images_[index];
    const int64_t tokens = model_.config.vision->Tokens({image.width, image.height});
    std::vector<at::Tensor> own = grad_features;
    for (at::Tensor& grad : own) grad = grad.defined() ? grad.narrow(0, first, tokens) : grad;
    // Each shard has the whole tower, and they share the images out.
    if (index % shard.count == shard.index)
      model_.images->tower().Backward(image, *adapter_, own, gradient);
    first += tokens;
  }
}

}  // namespace cohort
