#pragma once

#include <span>
#include <vector>

#include "model/policy/model.h"

namespace cohort {

struct ModelPrompt {
  struct Image {
    int first_token = 0;
    int width = 0;
    int height = 0;
    std::vector<uint8_t> rgb;  // [height, width, 3]
    uint64_t key = 0;          // Tells its pixels from any others.
  };

  // All tokens but the last form a prefix that a group's samples share. The last is each sample's
  // own first row, so that every completion token has a row of its own that predicts it.
  int prefix_length() const { return static_cast<int>(tokens.size()) - 1; }

  std::vector<int32_t> tokens;
  std::vector<Image> images;  // In order. None holds the last token.
};

// The position of the prompt's last token. An image advances positions by less than its tokens.
int64_t LastPosition(const ModelConfig& config, const ModelPrompt& prompt);

// The position of a completion's token `index`, where the prompt's last has `last_position`.
int64_t PositionInCompletion(const ModelConfig& config, int64_t last_position,
                             std::span<const ModelPrompt::Image> images, int index);

// Lays prompts and their samples end to end, without padding and with each prompt once.
class RowPacker {
 public:
  struct Prefix {
    const ModelPrompt* prompt = nullptr;
    int first_row = 0;
  };

  // The images, which must outlive the packer, are encoded under `adapter`. That may be null.
  RowPacker(const Model& model, const AdapterWeights* adapter) : model_(model), adapter_(adapter) {}

  // A `state` is a slot of the cache for DeltaNet, which keeps that of the last row. Without a
  // cache it is 0.

  // Adds prompt.prefix_length() rows.
  Prefix AddPrefix(const ModelPrompt& prompt, int state = 0);
  // Adds no rows, as the cache holds this prefix. The input then needs `packed_slots`.
  void AddCachedPrefix(const ModelPrompt& prompt, int state);
  // Adds the rows that predict `completion` after the last prefix, one for each of its tokens.
  // `images` lie among its tokens. The cache holds the first `cached` rows, which are left out.
  void AddSample(std::span<const int32_t> completion,
                 std::span<const ModelPrompt::Image> images = {}, int cached = 0, int state = 0);
  // The experts that the next rows must take, as a Sample has them. All rows need them, or none.
  void AddRouting(std::string_view routing) { routing_ += routing; }

  int rows() const { return static_cast<int>(tokens_.size()); }
  // Once only.
  DecoderInput Finish(bool training);

  // Takes what Decoder::Backward returned, and adds the tower's part to `gradient`.
  void TowerBackward(const std::vector<at::Tensor>& grad_features,
                     const at::Tensor& gradient) const;

 private:
  void BeginPrefix(const ModelPrompt& prompt, int state);
  void AddSegment(kernels::Segment segment, int cached);
  void AddImage(const ModelPrompt::Image& image, int first_row);
  at::Tensor UploadRouting() const;

  const Model& model_;
  const AdapterWeights* const adapter_;
  std::vector<int64_t> tokens_, positions_, image_rows_;
  // Attention's rows include those of cached prefixes. These are the places of the others.
  int packed_size_ = 0;
  int cached_rows_ = 0;
  std::vector<ImageView> images_;
  std::vector<std::vector<at::Tensor>> features_;
  std::vector<kernels::Segment> segments_;
  std::vector<kernels::Span> spans_;
  std::vector<kernels::DeltaRun> runs_;
  std::string routing_;
  kernels::Segment prefix_;
  int prefix_state_ = 0;
  int states_ = 0;  // The slots given out, without a cache.
  int32_t last_token_ = 0;
  int64_t last_position_ = 0;
};

// Copies to the device without waiting for it.
at::Tensor Upload(std::span<const int64_t> values, at::Device device);
at::Tensor Upload(std::span<const float> values, at::Device device);
at::Tensor Upload(std::span<const double> values, at::Device device);

}  // namespace cohort
