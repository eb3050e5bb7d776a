#include "model/weights/safetensors.h"

#include <ATen/ops/empty.h>
#include <fcntl.h>

#include <algorithm>
#include <bit>

#include "absl/strings/str_join.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

struct StoredType {
  const char* name;
  at::ScalarType type;
};
constexpr StoredType kTypes[] = {
    {"F64", at::kDouble}, {"F32", at::kFloat}, {"F16", at::kHalf}, {"BF16", at::kBFloat16},
    {"I64", at::kLong},   {"I32", at::kInt},   {"U8", at::kByte},  {"F8_E4M3", at::kFloat8_e4m3fn}};

}  // namespace

absl::StatusOr<SafetensorsFile> SafetensorsFile::Open(const fs::path& path) {
  ASSIGN_OR_RETURN(File file, File::Open(path, O_RDONLY | O_NONBLOCK));
  ASSIGN_OR_RETURN(const int64_t size, file.Size());
  char start[8];
  RETURN_IF_ERROR(file.ReadAt(0, start));
  const auto length = std::bit_cast<uint64_t>(start);
  if (absl::string_view(start, 8) == "version ") {
    return InputError(path.string(), " is a Git LFS pointer, not the weights. Run git lfs pull.");
  }
  if (length > kMaxHeaderBytes || length + 8 > static_cast<uint64_t>(size)) {
    return InputError(path.string(), " is not a safetensors file, or is incomplete");
  }
  std::string json(length, '\0');
  RETURN_IF_ERROR(file.ReadAt(8, json));
  const auto data_begin = static_cast<int64_t>(length) + 8;
  absl::StatusOr<SafetensorsHeader> header = ParseSafetensorsHeader(json, size - data_begin);
  RETURN_IF_ERROR(WithContext(header.status(), path.string()));
  return SafetensorsFile(std::move(file), *std::move(header), data_begin);
}

absl::StatusOr<at::ScalarType> SafetensorsFile::TypeOf(const std::string& name) const {
  const auto found = header_.find(name);
  if (found == header_.end()) return InputError(path().string(), " lacks the tensor ", name);
  const auto* const stored = std::ranges::find(kTypes, found->second.dtype, &StoredType::name);
  if (stored != std::end(kTypes)) return stored->type;
  return InputError(path().string(), ": tensor ", name, " has the type ", found->second.dtype,
                    ", which is not supported");
}

absl::StatusOr<at::Tensor> SafetensorsFile::Read(const std::string& name) const {
  ASSIGN_OR_RETURN(const at::ScalarType type, TypeOf(name));
  const TensorEntry& entry = header_.at(name);
  at::Tensor tensor = at::empty(entry.shape, type);
  RETURN_IF_ERROR(file_.ReadAt(data_begin_ + entry.begin,
                               {static_cast<char*>(tensor.data_ptr()), tensor.nbytes()}));
  return tensor;
}

absl::StatusOr<at::Tensor> SafetensorsFile::ReadBytes(const std::string& name,
                                                      const Cut& cut) const {
  const TensorEntry& entry = header_.at(name);
  if (entry.end - entry.begin != cut.whole_rows * cut.whole_columns)
    return InputError(path().string(), ": tensor ", name, " has the wrong size");
  at::Tensor bytes = at::empty({cut.own_rows(), cut.columns.size}, at::kByte);
  char* next = static_cast<char*>(bytes.data_ptr());
  for (const Interval& run : cut.rows) {
    const int64_t at_once = cut.columns.size == cut.whole_columns ? run.size : 1;
    const auto size = static_cast<size_t>(at_once * cut.columns.size);
    for (int64_t row = run.begin; row < run.begin + run.size; row += at_once, next += size) {
      RETURN_IF_ERROR(file_.ReadAt(
          data_begin_ + entry.begin + row * cut.whole_columns + cut.columns.begin, {next, size}));
    }
  }
  return bytes;
}

absl::StatusOr<at::Tensor> SafetensorsFile::Read(const std::string& name, at::IntArrayRef shape,
                                                 const Cut& cut) const {
  ASSIGN_OR_RETURN(const at::ScalarType type, TypeOf(name));
  const TensorEntry& entry = header_.at(name);
  if (!shape.equals(entry.shape)) {
    return InputError(path().string(), ": tensor ", name, " has the shape [",
                      absl::StrJoin(entry.shape, ", "), "], but the config implies [",
                      absl::StrJoin(shape, ", "), "]");
  }
  const auto each = static_cast<int64_t>(c10::elementSize(type));
  if (!c10::isFloatingType(type) || each == 1) {
    return InputError(path().string(), ": tensor ", name, " has the type ", entry.dtype,
                      ", but is in no quantised format that Cohort reads");
  }
  const Interval columns = {cut.columns.begin * each, cut.columns.size * each};
  ASSIGN_OR_RETURN(const at::Tensor bytes,
                   ReadBytes(name, {cut.whole_rows, cut.whole_columns * each, cut.rows, columns}));
  return bytes.numel() > 0 ? bytes.view(type) : bytes.to(type);
}

absl::StatusOr<at::Tensor> SafetensorsFile::Read(const std::string& name,
                                                 at::IntArrayRef shape) const {
  ASSIGN_OR_RETURN(const at::Tensor values,
                   Read(name, shape, Cut::All(1, c10::multiply_integers(shape))));
  return values.view(shape);
}

absl::Status WriteSafetensors(const fs::path& path,
                              const std::map<std::string, at::Tensor>& tensors) {
  std::map<std::string, TensorForm> forms;
  for (const auto& [name, tensor] : tensors)
    forms[name] = {tensor.scalar_type(), tensor.sizes().vec()};
  return WriteSafetensors(path, forms, [&](const std::string& name) { return tensors.at(name); });
}

absl::Status WriteSafetensors(
    const fs::path& path, const std::map<std::string, TensorForm>& forms,
    const std::function<absl::StatusOr<at::Tensor>(const std::string&)>& make) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  size_t offset = 0;
  for (const auto& [name, form] : forms) {
    const auto* const stored = std::ranges::find(kTypes, form.type, &StoredType::type);
    COHORT_CHECK(stored != std::end(kTypes));
    header[name] = {{"dtype", stored->name},
                    {"shape", form.shape},
                    {"data_offsets", {offset, offset + form.bytes()}}};
    offset += form.bytes();
  }
  std::string json = DumpJson(header);
  json.resize((json.size() + 7) / 8 * 8, ' ');
  const uint64_t length = json.size();

  return FillFileAtomically(path, [&](File& file) {
    RETURN_IF_ERROR(file.Write({reinterpret_cast<const char*>(&length), sizeof(length)}));
    RETURN_IF_ERROR(file.Write(json));
    for (const auto& [name, form] : forms) {
      ASSIGN_OR_RETURN(const at::Tensor tensor, make(name));
      COHORT_CHECK(tensor.scalar_type() == form.type && tensor.sizes().equals(form.shape));
      const at::Tensor host = tensor.cpu().contiguous();
      RETURN_IF_ERROR(file.Write({static_cast<const char*>(host.const_data_ptr()), host.nbytes()}));
    }
    return absl::OkStatus();
  });
}

}  // namespace cohort
