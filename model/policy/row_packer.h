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
  explicit RowPacker(const Model& model) : model_(model) {}

  // Adds prompt.prefix_length() rows.
  void AddPrefix(const ModelPrompt& prompt);
  // Adds no rows, as the cache holds this prefix. The input then needs `packed_slots`.
  void AddCachedPrefix(const ModelPrompt& prompt);
  // Adds the rows that predict `completion` after the last prefix, one for each of its tokens.
  // `images` lie among its tokens. The cache holds the first `cached` rows, which are left out.
  void AddSample(std::span<const int32_t> completion,
                 std::span<const ModelPrompt::Image> images = {}, int cached = 0);

  int rows() const { return static_cast<int>(tokens_.size()); }
  DecoderInput Finish(bool training) const;

 private:
  void BeginPrefix(const ModelPrompt& prompt);
  void AddSegment(kernels::Segment segment, int cached);
  void AddImage(const ModelPrompt::Image& image, int first_row);

  const Model& model_;
  std::vector<int64_t> tokens_, positions_, image_rows_;
  // Attention's rows include those of cached prefixes. These are the places of the others.
  int packed_size_ = 0;
  std::vector<int64_t> packed_rows_;
  std::vector<std::vector<at::Tensor>> features_;
  std::vector<kernels::Segment> segments_;
  kernels::Segment prefix_;
  int32_t last_token_ = 0;
  int64_t last_position_ = 0;
};

// Copies to the device without waiting for it.
at::Tensor Upload(std::span<const int64_t> values, at::Device device);
at::Tensor Upload(std::span<const float> values, at::Device device);
at::Tensor Upload(std::span<const double> values, at::Device device);

}  // namespace cohort
