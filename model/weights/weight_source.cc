#include "model/weights/weight_source.h"

#include <ATen/Context.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <set>

#include "kernels/matrix.h"
#include "model/weights/quantized.h"
#include "runtime/base/hash.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {

absl::StatusOr<std::vector<fs::path>> WeightFiles(const fs::path& folder) {
  if (const fs::path single = folder / "model.safetensors"; IsFile(single)) {
    return std::vector{single};
  }
  const fs::path index_path = folder / "model.safetensors.index.json";
  if (!IsFile(index_path)) {
    return InputError(folder.string(),
                      " has no model.safetensors and no model.safetensors.index.json. If its "
                      "weights are in another format, save them again with transformers.");
  }
  ASSIGN_OR_RETURN(const Json index, ReadJsonFile(index_path));
  if (!index.contains("weight_map") || index["weight_map"].empty()) {
    return InputError(index_path.string(), " has no weight_map");
  }
  std::set<fs::path> shards;
  for (const Json& shard : index["weight_map"]) {
    const fs::path name = shard.is_string() ? shard.get<std::string>() : "";
    if (name.empty() || name != name.filename()) {
      return InputError(index_path.string(), ": ", DumpJson(shard), " is not a plain file name");
    }
    shards.insert(folder / name);
  }
  return std::vector(shards.begin(), shards.end());
}

at::Tensor CutRows(const at::Tensor& tensor, const Cut& cut) {
  if (cut.own_rows() == cut.whole_rows) return tensor;
  std::vector<at::Tensor> runs;
  for (const Interval& run : cut.rows) runs.push_back(tensor.narrow(0, run.begin, run.size));
  return at::cat(runs);
}

at::Tensor CutMatrix(const at::Tensor& matrix, const Cut& cut) {
  return CutRows(matrix.narrow(1, cut.columns.begin, cut.columns.size), cut).contiguous();
}

absl::StatusOr<WeightSource> WeightSource::Open(const fs::path& folder, at::TensorOptions options) {
  ASSIGN_OR_RETURN(const std::vector<fs::path> paths, WeightFiles(folder));
  std::vector<SafetensorsFile> files;
  for (const fs::path& path : paths) {
    ASSIGN_OR_RETURN(SafetensorsFile file, SafetensorsFile::Open(path));
    files.push_back(std::move(file));
  }
  return WeightSource(folder, std::move(files), options);
}

const SafetensorsFile* WeightSource::FileOf(const std::string& name) const {
  for (const SafetensorsFile& file : files_) {
    if (file.header().contains(name)) return &file;
  }
  return nullptr;
}

bool WeightSource::Has(const std::string& name) const { return FileOf(name) != nullptr; }

bool WeightSource::HasAnyUnder(const std::string& prefix) const {
  return std::ranges::any_of(files_, [&](const SafetensorsFile& file) {
    const auto next = file.header().lower_bound(prefix);
    return next != file.header().end() && next->first.starts_with(prefix);
  });
}

at::Tensor WeightSource::Draw(const std::string& name, at::IntArrayRef shape) const {
  at::Tensor tensor = at::empty(shape, options_);
  if (shape.size() == 1) return tensor.fill_(name.ends_with("weight") ? 1 : 0);
  at::Generator generator = at::globalContext().defaultGenerator(options_.device()).clone();
  generator.set_current_seed(Checksum(name));
  return tensor.normal_(0, 0.02, generator);
}

// In blocks of rows, so that a shard gets the whole matrix's values and never holds all of them.
at::Tensor WeightSource::DrawPart(const std::string& name, const Cut& cut) const {
  constexpr int64_t kBlockValues = 1 << 22;
  const int64_t block_rows =
      std::min(std::max<int64_t>(kBlockValues / cut.whole_columns, 1), cut.whole_rows);
  at::Tensor part = at::empty({cut.own_rows(), cut.columns.size}, options_);
  at::Tensor block;
  int64_t filled = 0, drawn = -1;
  for (const Interval& run : cut.rows) {
    for (int64_t row = run.begin, end = run.begin + run.size; row < end;) {
      if (row / block_rows != drawn) {
        drawn = row / block_rows;
        block = Draw(absl::StrCat(name, " ", drawn), {block_rows, cut.whole_columns});
      }
      const int64_t count = std::min(end - row, block_rows - row % block_rows);
      part.narrow(0, filled, count)
          .copy_(block.narrow(0, row % block_rows, count)
                     .narrow(1, cut.columns.begin, cut.columns.size));
      filled += count;
      row += count;
    }
  }
  return part;
}

absl::StatusOr<const SafetensorsFile*> WeightSource::Find(const std::string& name) const {
  if (cancelled_ && cancelled_()) return absl::CancelledError("stopped while loading the model");
  const SafetensorsFile* const file = FileOf(name);
  if (file == nullptr && !files_.empty())
    return InputError(folder_.string(), " lacks the tensor ", name);
  return file;
}

absl::StatusOr<at::Tensor> WeightSource::GetPlain(const std::string& name, at::IntArrayRef shape) {
  ASSIGN_OR_RETURN(const SafetensorsFile* const file, Find(name));
  if (file == nullptr) return Draw(name, shape);
  ASSIGN_OR_RETURN(at::Tensor stored, file->Read(name, shape));
  RETURN_IF_ERROR(Count(name, stored));
  return stored;
}

absl::StatusOr<at::Tensor> WeightSource::GetPlain(const std::string& name, at::IntArrayRef shape,
                                                  const Cut& cut) {
  ASSIGN_OR_RETURN(const SafetensorsFile* const file, Find(name));
  if (file == nullptr) return DrawPart(name, cut);
  ASSIGN_OR_RETURN(at::Tensor part, file->Read(name, shape, cut));
  RETURN_IF_ERROR(Count(name, part));
  return part;
}

absl::StatusOr<at::Tensor> WeightSource::GetPart(const std::string& name, const Cut& cut) {
  if (IsQuantized(*this, name)) {
    ASSIGN_OR_RETURN(const kernels::QuantizedMatrix matrix, ReadQuantized(*this, name, cut));
    return kernels::ValuesOf(matrix, at::kFloat).to(options_);
  }
  ASSIGN_OR_RETURN(const at::Tensor part, GetPlain(name, {cut.whole_rows, cut.whole_columns}, cut));
  return part.to(options_);
}

absl::StatusOr<at::Tensor> WeightSource::Get(const std::string& name, at::IntArrayRef shape) {
  if (shape.size() == 2) return GetPart(name, Cut::All(shape[0], shape[1]));
  ASSIGN_OR_RETURN(const at::Tensor stored, GetPlain(name, shape));
  return stored.to(options_);
}

absl::StatusOr<TensorEntry> WeightSource::Describe(const std::string& name) const {
  ASSIGN_OR_RETURN(const SafetensorsFile* const file, Find(name));
  return file->header().at(name);
}

absl::StatusOr<at::Tensor> WeightSource::GetBytes(const std::string& name, const Cut& cut) {
  ASSIGN_OR_RETURN(const SafetensorsFile* const file, Find(name));
  ASSIGN_OR_RETURN(at::Tensor bytes, file->ReadBytes(name, cut));
  RETURN_IF_ERROR(Count(name, bytes));
  return bytes;
}

absl::StatusOr<at::Tensor> WeightSource::GetStored(const std::string& name) {
  ASSIGN_OR_RETURN(const SafetensorsFile* const file, Find(name));
  ASSIGN_OR_RETURN(at::Tensor stored, file->Read(name));
  RETURN_IF_ERROR(Count(name, stored));
  return stored;
}

absl::Status WeightSource::Count(const std::string& name, at::Tensor read) {
  checksums_[name] = 0;
  if (Checksum(name) % shard_.count != shard_.index) return absl::OkStatus();
  if (const TensorEntry& entry = FileOf(name)->header().at(name);
      read.nbytes() != entry.end - entry.begin) {
    ASSIGN_OR_RETURN(read, FileOf(name)->Read(name));
  }
  checksums_[name] = Checksum(read.const_data_ptr(), read.nbytes(), Checksum(name));
  return absl::OkStatus();
}

absl::StatusOr<bool> WeightSource::Differs(const std::string& name,
                                           const std::string& other) const {
  if (!Has(name) || !Has(other)) return Has(name);
  ASSIGN_OR_RETURN(const at::Tensor first, FileOf(name)->Read(name));
  ASSIGN_OR_RETURN(const at::Tensor second, FileOf(other)->Read(other));
  return !first.equal(second);
}

std::vector<std::string> WeightSource::Unread() const {
  std::vector<std::string> names;
  for (const SafetensorsFile& file : files_) {
    for (const auto& [name, entry] : file.header()) {
      if (!checksums_.contains(name)) names.push_back(name);
    }
  }
  return names;
}

}  // namespace cohort
