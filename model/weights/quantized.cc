#include "model/weights/quantized.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <numeric>

#include "absl/strings/match.h"
#include "kernels/scratch.h"
#include "model/config/fields.h"
#include "model/config/quantization.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

using kernels::QuantizedMatrix;

// Quantiles of the normal distribution, from QLoRA (arXiv 2305.14314).
constexpr float kNf4Values[] = {-1.0,
                                -0.6961928009986877,
                                -0.5250730514526367,
                                -0.39491748809814453,
                                -0.28444138169288635,
                                -0.18477343022823334,
                                -0.09105003625154495,
                                0.0,
                                0.07958029955625534,
                                0.16093020141124725,
                                0.24611230194568634,
                                0.33791524171829224,
                                0.44070982933044434,
                                0.5626170039176941,
                                0.7229568362236023,
                                1.0};

int64_t Blocks(int64_t values, int64_t block) { return (values + block - 1) / block; }

Cut InBytes(Cut cut, int per_byte) {
  cut.whole_columns /= per_byte;
  cut.columns = {cut.columns.begin / per_byte, cut.columns.size / per_byte};
  return cut;
}

// Takes a matrix whose codes are cut already. Groups are halved where the cut runs through them.
QuantizedMatrix CutScales(QuantizedMatrix matrix, const Cut& cut) {
  matrix.scales = CutRows(matrix.scales, cut);
  if (cut.columns.size == cut.whole_columns) return matrix;
  const int64_t group = std::gcd(matrix.group, cut.columns.size);
  matrix.scales = matrix.scales.repeat_interleave(matrix.group / group, 1)
                      .narrow(1, cut.columns.begin / group, cut.columns.size / group)
                      .contiguous();
  matrix.group = static_cast<int>(group);
  return matrix;
}

// The tensors of one matrix. Throws ConfigError where they do not fit together.
class Parts {
 public:
  Parts(WeightSource& weights, std::string name, std::optional<Cut> cut)
      : weights_(weights), name_(std::move(name)), cut_(std::move(cut)) {}

  const absl::Status& read_status() const { return read_status_; }
  // Known once the codes are read.
  const Cut& cut() const { return *cut_; }

  at::Tensor Any(const char* suffix) { return OrThrow(weights_.GetStored(name_ + suffix)); }
  TensorEntry Describe(const char* suffix) { return OrThrow(weights_.Describe(name_ + suffix)); }

  // The cut's bytes of a matrix with these sizes.
  at::Tensor Codes(const char* suffix, int64_t rows, int64_t columns, int per_byte) {
    if (!cut_) cut_ = Cut::All(rows, columns);
    if (cut_->whole_rows != rows || cut_->whole_columns != columns)
      throw ConfigError("its shape is not the one that the config implies");
    if (const TensorEntry entry = Describe(suffix);
        rows < 1 || columns < 1 || (entry.end - entry.begin) * per_byte != rows * columns)
      throw ConfigError("its codes do not fit its shape");
    if (cut_->columns.size % per_byte != 0) throw ConfigError("its part has an odd width");
    return OrThrow(weights_.GetBytes(name_ + suffix, InBytes(*cut_, per_byte)));
  }

  at::Tensor Shaped(const char* suffix, at::IntArrayRef shape) {
    at::Tensor tensor = Any(suffix);
    if (tensor.sizes() != shape) throw ConfigError(name_, suffix, " has the wrong shape");
    return tensor;
  }

  at::Tensor Floats(const char* suffix, at::IntArrayRef shape) {
    const at::Tensor tensor = Shaped(suffix, shape);
    if (!tensor.is_floating_point()) throw ConfigError(name_, suffix, " has the wrong type");
    return tensor.to(at::kFloat);
  }

 private:
  template <typename T>
  T OrThrow(absl::StatusOr<T> read) {
    if (read.ok()) return *std::move(read);
    read_status_ = read.status();
    throw ConfigError("it cannot be read");
  }

  WeightSource& weights_;
  std::string name_;
  std::optional<Cut> cut_;
  absl::Status read_status_;
};

// The blocks of bitsandbytes run on from row to row, so they are cut where rows need that.
QuantizedMatrix FromBlocks(const at::Tensor& codes, const at::Tensor& scales, at::Tensor table,
                           int64_t rows, int64_t columns, int64_t block) {
  const int64_t group = std::gcd(columns, block);
  return {
      codes,
      scales.repeat_interleave(block / group).narrow(0, 0, rows * columns / group).view({rows, -1}),
      std::move(table), static_cast<int>(group)};
}

constexpr const char* kNf4State = ".quant_state.bitsandbytes__nf4";

QuantizedMatrix ReadNf4(Parts& parts) {
  const at::Tensor text = parts.Any(kNf4State);
  const Fields state(
      ParseJson({static_cast<const char*>(text.const_data_ptr()), text.nbytes()}).value_or(Json()));
  const auto shape = state.Get<std::vector<int32_t>>("shape");
  if (shape.size() != 2) throw ConfigError("its codes do not fit its shape");
  const at::Tensor codes = parts.Codes("", shape[0], shape[1], /*per_byte=*/2);
  const int block = state.Size("blocksize", /*most=*/4096);
  const int64_t blocks = Blocks(int64_t{shape[0]} * shape[1], block);
  at::Tensor scales;
  if (state.Has("nested_blocksize")) {
    const int nested = state.Size("nested_blocksize", /*most=*/4096);
    const at::Tensor outer = parts.Floats(".nested_absmax", {Blocks(blocks, nested)});
    const at::Tensor indexes = parts.Shaped(".absmax", {blocks}).to(at::kByte).to(at::kInt);
    scales = parts.Floats(".nested_quant_map", {256})
                 .index_select(0, indexes)
                 .mul_(outer.repeat_interleave(nested).narrow(0, 0, blocks))
                 .add_(state.Get<double>("nested_offset"));
  } else {
    scales = parts.Floats(".absmax", {blocks});
  }
  return FromBlocks(codes, scales, parts.Floats(".quant_map", {16}), shape[0], shape[1], block);
}

QuantizedMatrix ReadFp8(Parts& parts) {
  const TensorEntry stored = parts.Describe("");
  if (stored.shape.size() != 2 || stored.dtype != "F8_E4M3")
    throw ConfigError("it has FP8's scales, but is no matrix of e4m3");
  const int64_t rows = stored.shape[0], columns = stored.shape[1];
  const at::Tensor codes = parts.Codes("", rows, columns, /*per_byte=*/1);
  const at::Tensor scales =
      parts.Floats("_scale_inv", {Blocks(rows, kFp8Block), Blocks(columns, kFp8Block)});
  return {codes, scales.repeat_interleave(kFp8Block, 0).narrow(0, 0, rows),
          at::arange(256).to(at::kByte).view(at::kFloat8_e4m3fn).to(at::kFloat), kFp8Block};
}

QuantizedMatrix ReadInt4(Parts& parts) {
  const at::Tensor shape = parts.Shaped("_shape", {2});
  const auto rows = shape[0].item<int64_t>(), columns = shape[1].item<int64_t>();
  const TensorEntry packed = parts.Describe("_packed");
  const at::Tensor scales = parts.Any("_scale");
  if (packed.dtype != "I32" || packed.shape != std::vector{rows, columns / 8} || columns % 8 != 0 ||
      scales.dim() != 2 || scales.size(0) != rows || scales.numel() == 0 ||
      columns % scales.size(1) != 0)
    throw ConfigError("its codes and scales do not fit its shape");
  // Here the low nibble comes first.
  const at::Tensor bytes = parts.Codes("_packed", rows, columns, /*per_byte=*/2);
  return {bytes.bitwise_left_shift(4).bitwise_or_(bytes.bitwise_right_shift(4)),
          scales.to(at::kFloat), at::arange(-8, 8, at::kFloat),
          static_cast<int>(columns / scales.size(1))};
}

// Each is known by a tensor that has this after the matrix's name.
constexpr std::pair<const char*, QuantizedMatrix (*)(Parts&)> kFormats[] = {
    {kNf4State, ReadNf4}, {"_scale_inv", ReadFp8}, {"_packed", ReadInt4}};

auto FormatOf(const WeightSource& weights, const std::string& name) {
  return std::ranges::find_if(kFormats,
                              [&](const auto& format) { return weights.Has(name + format.first); });
}

}  // namespace

bool IsQuantized(const WeightSource& weights, const std::string& name) {
  return FormatOf(weights, name) != std::end(kFormats);
}

absl::StatusOr<QuantizedMatrix> ReadQuantized(WeightSource& weights, const std::string& name,
                                              const std::optional<Cut>& cut) {
  Parts parts(weights, name, cut);
  try {
    QuantizedMatrix matrix = FormatOf(weights, name)->second(parts);
    return CutScales(std::move(matrix), parts.cut());
  } catch (const ConfigError& error) {
    RETURN_IF_ERROR(parts.read_status());
    return InputError(weights.folder().string(), ": the quantised tensor ", name, ": ",
                      error.what());
  }
}

QuantizedMatrix CutQuantized(const QuantizedMatrix& matrix, const Cut& cut) {
  QuantizedMatrix part = matrix;
  part.codes = CutMatrix(matrix.codes, InBytes(cut, matrix.has_nibbles() ? 2 : 1));
  return CutScales(std::move(part), cut);
}

std::optional<std::string> PlainName(const std::string& tensor) {
  if (tensor.ends_with(".weight_packed")) return tensor.substr(0, tensor.rfind('_'));
  if (absl::StrContains(tensor, ".weight.") || absl::StrContains(tensor, ".weight_")) return {};
  return tensor;
}

QuantizedMatrix QuantizeNf4(const at::Tensor& matrix, at::Device device) {
  const at::Tensor table = at::tensor(at::ArrayRef<float>(kNf4Values)).to(device);
  const at::Tensor bounds = table.slice(0, 1).add(table.slice(0, 0, -1)).div_(2);
  const int64_t blocks = Blocks(matrix.numel(), kNf4Block);
  const at::Tensor codes = table.new_empty({blocks, kNf4Block / 2}, at::kByte);
  const at::Tensor scales = table.new_empty({blocks});
  constexpr int64_t kChunk = kernels::kQuantizedChunkValues / kNf4Block;
  for (int64_t block = 0; block < blocks; block += kChunk) {
    at::Tensor values = matrix.flatten().slice(0, block * kNf4Block, (block + kChunk) * kNf4Block);
    values = at::constant_pad_nd(values.to(device).to(at::kFloat),
                                 {0, -values.numel() & (kNf4Block - 1)});
    values = values.view({-1, kNf4Block});
    const at::Tensor largest = scales.slice(0, block, block + kChunk).copy_(values.abs().amax(1));
    const at::Tensor scaled = values.mul(largest.clamp_min(1e-38).reciprocal_().unsqueeze(1));
    const at::Tensor nearest =
        at::bucketize(scaled, bounds, /*out_int32=*/true).view({-1, kNf4Block / 2, 2});
    codes.slice(0, block, block + kChunk).copy_(nearest.select(2, 1).add(nearest.select(2, 0), 16));
  }
  return FromBlocks(codes.flatten().narrow(0, 0, matrix.numel() / 2).view({matrix.size(0), -1}),
                    scales, table, matrix.size(0), matrix.size(1), kNf4Block);
}

}  // namespace cohort
