#include "model/weights/safetensors_header.h"

#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

absl::Status CheckEntry(const TensorEntry& entry, int64_t data_bytes) {
  if (entry.begin < 0 || entry.end < entry.begin) return InputError("its offsets are invalid");
  if (entry.end > data_bytes) {
    return InputError("it ends after the file does, so the file is incomplete. Fetch it again");
  }
  const std::map<std::string, int64_t> sizes = {{"F64", 8}, {"I64", 8},    {"F32", 4},
                                                {"I32", 4}, {"F16", 2},    {"BF16", 2},
                                                {"U8", 1},  {"F8_E4M3", 1}};
  if (!sizes.contains(entry.dtype)) return absl::OkStatus();
  int64_t bytes = sizes.at(entry.dtype);
  for (const int64_t size : entry.shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) {
      return InputError("its shape is invalid");
    }
  }
  if (bytes != entry.end - entry.begin) return InputError("its shape does not match its bytes");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<SafetensorsHeader> ParseSafetensorsHeader(absl::string_view json,
                                                         int64_t data_bytes) {
  ASSIGN_OR_RETURN(const Json parsed, ParseJson(json));
  if (!parsed.is_object()) return InputError("the header is not a JSON object");
  SafetensorsHeader header;
  for (const auto& [name, value] : parsed.items()) {
    if (name == "__metadata__") continue;
    TensorEntry entry;
    try {
      value.at("dtype").get_to(entry.dtype);
      value.at("shape").get_to(entry.shape);
      value.at("data_offsets").at(0).get_to(entry.begin);
      value.at("data_offsets").at(1).get_to(entry.end);
    } catch (const Json::exception&) {
      return InputError("tensor ", name, " lacks a valid dtype, shape or data_offsets");
    }
    RETURN_IF_ERROR(WithContext(CheckEntry(entry, data_bytes), "tensor " + name));
    header.emplace(name, std::move(entry));
  }
  return header;
}

}  // namespace cohort
