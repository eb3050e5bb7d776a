#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "model/config/cut.h"
#include "model/weights/safetensors_header.h"
#include "runtime/base/files.h"

namespace cohort {

// Reads tensors one at a time, so that memory holds only those in use.
class SafetensorsFile {
 public:
  static absl::StatusOr<SafetensorsFile> Open(const fs::path& path);

  const SafetensorsHeader& header() const { return header_; }
  const fs::path& path() const { return file_.path(); }

  // A CPU tensor of the stored type.
  absl::StatusOr<at::Tensor> Read(const std::string& name) const;
  // Also checks the shape, and that it holds plain floating-point values.
  absl::StatusOr<at::Tensor> Read(const std::string& name, at::IntArrayRef shape) const;
  // Reads only a part of the tensor, whose values count as a matrix of that shape.
  absl::StatusOr<at::Tensor> Read(const std::string& name, at::IntArrayRef shape,
                                  const Cut& cut) const;
  // The same for a tensor of any shape and type, as a matrix of bytes.
  absl::StatusOr<at::Tensor> ReadBytes(const std::string& name, const Cut& cut) const;
  absl::StatusOr<at::ScalarType> TypeOf(const std::string& name) const;

 private:
  SafetensorsFile(File file, SafetensorsHeader header, int64_t data_begin)
      : file_(std::move(file)), header_(std::move(header)), data_begin_(data_begin) {}

  File file_;
  SafetensorsHeader header_;
  int64_t data_begin_;
};

// The tensors may be on any device. The file appears whole or not at all.
absl::Status WriteSafetensors(const fs::path& path,
                              const std::map<std::string, at::Tensor>& tensors);

struct TensorForm {
  size_t bytes() const { return c10::multiply_integers(shape) * c10::elementSize(type); }

  at::ScalarType type;
  std::vector<int64_t> shape;
};

// The same for tensors that `make` gives one at a time, so that memory need not hold them all.
absl::Status WriteSafetensors(
    const fs::path& path, const std::map<std::string, TensorForm>& forms,
    const std::function<absl::StatusOr<at::Tensor>(const std::string&)>& make);

}  // namespace cohort
