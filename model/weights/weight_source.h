#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "model/weights/safetensors.h"

namespace cohort {

// The safetensors files of a checkpoint: one, or the shards that its index lists.
absl::StatusOr<std::vector<fs::path>> WeightFiles(const fs::path& folder);

// Takes the cut from a tensor with the whole matrix's rows, and with its columns.
at::Tensor CutRows(const at::Tensor& tensor, const Cut& cut);
at::Tensor CutMatrix(const at::Tensor& matrix, const Cut& cut);

// Hands out a checkpoint's tensors on one device and in one type.
class WeightSource {
 public:
  static absl::StatusOr<WeightSource> Open(const fs::path& folder, at::TensorOptions options);
  // Draws each tensor from its name, for benchmarks. Vectors named "weight" are ones.
  static WeightSource Random(at::TensorOptions options) { return {{}, {}, options}; }

  bool Has(const std::string& name) const;
  bool HasAnyUnder(const std::string& prefix) const;
  // Dequantises a matrix that is stored quantised.
  absl::StatusOr<at::Tensor> Get(const std::string& name, at::IntArrayRef shape);
  // For a tensor that is not quantised: as it is stored, on the CPU. Random ones are on the device.
  absl::StatusOr<at::Tensor> GetPlain(const std::string& name, at::IntArrayRef shape);
  // The same with any shape and type, for a tensor that the checkpoint has.
  absl::StatusOr<at::Tensor> GetStored(const std::string& name);

  // Get and GetPlain for a part, which is all that they read. The values count as a matrix.
  absl::StatusOr<at::Tensor> GetPart(const std::string& name, const Cut& cut);
  absl::StatusOr<at::Tensor> GetPlain(const std::string& name, at::IntArrayRef shape,
                                      const Cut& cut);
  // A part of the bytes of a tensor that the checkpoint has.
  absl::StatusOr<at::Tensor> GetBytes(const std::string& name, const Cut& cut);
  absl::StatusOr<TensorEntry> Describe(const std::string& name) const;

  // Whether the checkpoint has a tensor of this name that differs from the other.
  absl::StatusOr<bool> Differs(const std::string& name, const std::string& other) const;
  // The tensors that have not been handed out.
  std::vector<std::string> Unread() const;

  const fs::path& folder() const { return folder_; }
  const at::TensorOptions& options() const { return options_; }
  // Of each tensor that was handed out, as it is stored. Shards divide this work, so a tensor's
  // checksum is 0 in all but one.
  const std::map<std::string, uint64_t>& checksums() const { return checksums_; }
  void set_shard(Shard shard) { shard_ = shard; }
  // Once this returns true, Get fails with kCancelled.
  void set_cancelled(std::function<bool()> cancelled) { cancelled_ = std::move(cancelled); }

 private:
  WeightSource(fs::path folder, std::vector<SafetensorsFile> files, at::TensorOptions options)
      : folder_(std::move(folder)), files_(std::move(files)), options_(options) {}

  const SafetensorsFile* FileOf(const std::string& name) const;
  absl::StatusOr<const SafetensorsFile*> Find(const std::string& name) const;
  // `read` is the tensor, or a part of it.
  absl::Status Count(const std::string& name, at::Tensor read);
  at::Tensor Draw(const std::string& name, at::IntArrayRef shape) const;
  at::Tensor DrawPart(const std::string& name, const Cut& cut) const;

  fs::path folder_;
  std::vector<SafetensorsFile> files_;  // Empty for random weights.
  at::TensorOptions options_;
  Shard shard_;
  std::function<bool()> cancelled_;
  std::map<std::string, uint64_t> checksums_;
};

}  // namespace cohort
